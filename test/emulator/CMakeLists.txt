# Compiles the unchanged CUDA sources for the host. Needs neither torch nor the CUDA toolkit.
#
#   cmake -S test/emulator -B build/emulator -G Ninja && cmake --build build/emulator
cmake_minimum_required(VERSION 3.22)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()
project(sdpa_memeff_emulator CXX)

option(EMULATOR_SANITIZE "Check the kernels' every access for bounds and alignment" OFF)
set(EMULATOR_SKIP "" CACHE STRING "Regular expression for kernel sources to leave out. A case that needs one crashes.")

set(CMAKE_CXX_STANDARD 20)
get_filename_component(root "${CMAKE_CURRENT_SOURCE_DIR}/../.." ABSOLUTE)

file(GLOB runtime CONFIGURE_DEPENDS runtime/*.cpp)
add_library(emulator OBJECT ${runtime})
set_target_properties(emulator PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)  # Compiles in a third of the time.
# include/ comes first, so that its twins hide aten_ext/cuda/ptx.
target_include_directories(emulator PUBLIC include "${root}/aten_ext" "${root}/test" "${root}/test/kernels" PRIVATE .)
target_compile_definitions(emulator PUBLIC SDPA_EMULATED)
target_compile_options(emulator PUBLIC -fno-strict-aliasing -Wall -Wno-unknown-pragmas -Wno-psabi PRIVATE -O2)
target_link_libraries(emulator PUBLIC ${CMAKE_DL_LIBS})

# An executable whose .cu files are compiled as C++.
function(emulated_executable name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)  # For the kernels' names in reports.
  target_link_libraries(${name} PRIVATE emulator)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_compile_options(${name} PRIVATE -Og -Wno-maybe-uninitialized)
  target_precompile_headers(${name} PRIVATE <cuda_runtime.h> <algorithm> <atomic> <cmath> <functional> <stdexcept> <string>)
  if(EMULATOR_SANITIZE)
    target_compile_options(${name} PRIVATE -g1 -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=address,alignment,bounds)
  endif()
endfunction()

file(GLOB instructions CONFIGURE_DEPENDS "${root}/test/kernels/instructions/*.cu")
emulated_executable(instruction_check ${instructions})

file(GLOB driver CONFIGURE_DEPENDS "${root}/test/kernels/driver/*.cpp")
list(FILTER driver EXCLUDE REGEX "measure\\.cpp$")
add_library(driver OBJECT ${driver})
set_target_properties(driver PROPERTIES UNITY_BUILD ON)
target_link_libraries(driver PRIVATE emulator)
target_compile_options(driver PRIVATE -O2 -ftree-vectorize -fvect-cost-model=dynamic)

include("${root}/aten_ext/cuda/sources.cmake")
sdpa_memeff_cuda_sources(hopper portable common)
set(kernels ${common} ${hopper} ${portable})
if(EMULATOR_SKIP)
  list(FILTER kernels EXCLUDE REGEX "${EMULATOR_SKIP}")
endif()
emulated_executable(kernel_check ${kernels})
target_link_libraries(kernel_check PRIVATE driver)
target_compile_definitions(kernel_check PRIVATE "SDPA_MEMEFF_ARCHITECTURES=80,86,90,120")
if(EMULATOR_SKIP)
  target_link_options(kernel_check PRIVATE -no-pie -Wl,--warn-unresolved-symbols)
endif()
