# kernel_check and instruction_check for a real GPU. Needs the CUDA toolkit, but not torch.
#
#   cmake -S test/kernels -B build/kernels -G Ninja && cmake --build build/kernels
cmake_minimum_required(VERSION 3.25.2)  # The first that knows CUDA C++20.
project(sdpa_memeff_kernel_checks CXX CUDA)

set(SDPA_MEMEFF_ARCHITECTURES 90 CACHE STRING "GPU architectures, such as 80;90")
set(SDPA_MEMEFF_CUDA_LIBRARY "" CACHE FILEPATH "libsdpa_memeff_cuda.a from another build, to use instead of compiling")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(CUDAToolkit REQUIRED)
if(SDPA_MEMEFF_CUDA_LIBRARY)
  add_library(sdpa_memeff_cuda STATIC IMPORTED)
  set_target_properties(sdpa_memeff_cuda PROPERTIES IMPORTED_LOCATION "${SDPA_MEMEFF_CUDA_LIBRARY}")
else()
  add_subdirectory(../../aten_ext/cuda cuda)
endif()

file(GLOB driver CONFIGURE_DEPENDS driver/*.cpp)
add_executable(kernel_check ${driver})
set_target_properties(kernel_check PROPERTIES UNITY_BUILD ON)
target_link_libraries(kernel_check PRIVATE sdpa_memeff_cuda)

# Hopper has every instruction that the wrappers use.
file(GLOB instructions CONFIGURE_DEPENDS instructions/*.cu)
add_executable(instruction_check ${instructions} ../../aten_ext/cuda/launch.cpp)
set_target_properties(instruction_check PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
target_compile_options(instruction_check PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")

foreach(target kernel_check instruction_check)
  target_compile_features(${target} PRIVATE cxx_std_20 cuda_std_20)
  target_include_directories(${target} PRIVATE . .. ../../aten_ext)
  target_link_libraries(${target} PRIVATE CUDA::cudart)
endforeach()
