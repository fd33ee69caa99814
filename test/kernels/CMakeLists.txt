# kernel_check and instruction_check for a real GPU, as part of the package's build or on their own, without torch:
#
#   cmake -S test/kernels -B build/kernels -G Ninja -DSDPA_MEMEFF_ARCHITECTURES=90 && cmake --build build/kernels
cmake_minimum_required(VERSION 3.25)
project(sdpa_memeff_kernel_checks CXX CUDA)

find_package(CUDAToolkit REQUIRED)
if(NOT TARGET sdpa_memeff_cuda)
  set(SDPA_MEMEFF_ARCHITECTURES 90 CACHE STRING "GPU architectures, such as 80;90")
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  add_subdirectory(../../aten_ext/cuda cuda)
endif()

file(GLOB driver CONFIGURE_DEPENDS driver/*.cpp)
add_executable(kernel_check ${driver})
target_link_libraries(kernel_check PRIVATE sdpa_memeff_cuda)

# Hopper has every instruction that the wrappers use.
file(GLOB instructions CONFIGURE_DEPENDS instructions/*.cu)
add_executable(instruction_check ${instructions})
set_target_properties(instruction_check PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(instruction_check PRIVATE -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr)

foreach(target kernel_check instruction_check)
  target_compile_features(${target} PRIVATE cxx_std_20 cuda_std_20)
  target_include_directories(${target} PRIVATE . .. ../../aten_ext)
endforeach()
