# Compiles the unchanged CUDA sources for the host. Needs neither torch nor the CUDA toolkit.
#
#   cmake -S test/emulator -B build/emulator -G Ninja && cmake --build build/emulator
cmake_minimum_required(VERSION 3.22)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()
project(sdpa_memeff_emulator CXX)

option(EMULATOR_SANITIZE_ALL "Instrument every kernel in sanitized_kernel_check, not a sample" OFF)
set(EMULATOR_SKIP "" CACHE STRING "Regular expression for kernel sources to leave out. A case that needs one crashes.")

if(EMULATOR_SKIP)
  add_compile_options(-fno-pie)  # Or the loader would look for the kernels that are left out.
  add_link_options(-no-pie)
endif()

set(CMAKE_CXX_STANDARD 20)
get_filename_component(root "${CMAKE_CURRENT_SOURCE_DIR}/../.." ABSOLUTE)

file(GLOB runtime CONFIGURE_DEPENDS runtime/*.cpp)
add_library(emulator OBJECT ${runtime})
set_target_properties(emulator PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)  # Compiles in a third of the time.
# include/ comes first, so that its twins hide aten_ext/cuda/ptx.
target_include_directories(emulator PUBLIC include "${root}/aten_ext" "${root}/test" "${root}/test/kernels" PRIVATE .)
target_compile_definitions(emulator PUBLIC SDPA_EMULATED)
target_compile_options(emulator PUBLIC -fno-strict-aliasing -Wall -Wno-unknown-pragmas -Wno-psabi PRIVATE -O3)
target_link_libraries(emulator PUBLIC ${CMAKE_DL_LIBS})

set(sanitizers -fsanitize=address,alignment,bounds)
# Calls runtime/access.cpp at each load and store. ThreadSanitizer itself is not linked.
set(access_hooks -fsanitize=thread -fno-threadsafe-statics --param=tsan-instrument-func-entry-exit=0)

# An object library of CUDA sources, compiled as C++.
function(emulated_objects name sanitize)
  add_library(${name} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE emulator)
  target_compile_options(${name} PRIVATE -Og -Wno-maybe-uninitialized)
  target_precompile_headers(${name} PRIVATE <cuda_runtime.h> <algorithm> <atomic> <cmath> <functional> <stdexcept> <string>)
  if(sanitize)
    target_compile_options(${name} PRIVATE -g1 ${sanitizers} -fno-sanitize-recover=all)
  else()
    target_compile_options(${name} PRIVATE ${access_hooks})
  endif()
endfunction()

# Where two object libraries hold the same inline function, the linker keeps the first one's.
function(emulated_program name sanitize)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${ARGN} emulator)
  target_link_options(${name} PRIVATE -no-pie -rdynamic)  # For the kernels' addresses and names.
  if(sanitize)
    target_link_options(${name} PRIVATE ${sanitizers})
  endif()
  if(EMULATOR_SKIP)
    target_link_options(${name} PRIVATE -Wl,--warn-unresolved-symbols)
  endif()
endfunction()

file(GLOB instructions CONFIGURE_DEPENDS "${root}/test/kernels/instructions/*.cu")
emulated_objects(instructions OFF ${instructions})
emulated_program(instruction_check OFF instructions)
target_sources(instruction_check PRIVATE "${root}/aten_ext/cuda/launch.cpp")

file(GLOB driver CONFIGURE_DEPENDS "${root}/test/kernels/driver/*.cpp")
list(FILTER driver EXCLUDE REGEX "measure\\.cpp$")
add_library(driver OBJECT ${driver})
set_target_properties(driver PROPERTIES UNITY_BUILD ON)
target_link_libraries(driver PRIVATE emulator)
target_compile_options(driver PRIVATE -O2 -ftree-vectorize -fvect-cost-model=dynamic)

file(GLOB planners CONFIGURE_DEPENDS "${root}/aten_ext/plan/*.cpp")
add_executable(print_plans "${root}/test/kernels/print_plans.cpp" "${root}/test/kernels/driver/case.cpp" ${planners})
set_target_properties(print_plans PROPERTIES UNITY_BUILD ON)
target_include_directories(print_plans PRIVATE "${root}/aten_ext" "${root}/test/kernels")
target_compile_options(print_plans PRIVATE -ftrapv)

include("${root}/aten_ext/cuda/sources.cmake")
sdpa_memeff_cuda_sources(hopper portable common)
set(kernels ${common} ${hopper} ${portable})
if(EMULATOR_SKIP)
  list(FILTER kernels EXCLUDE REGEX "${EMULATOR_SKIP}")
endif()

set(host ${kernels})
list(FILTER host INCLUDE REGEX "\\.cpp$")
list(REMOVE_ITEM kernels ${host})
add_library(host OBJECT ${host})
target_link_libraries(host PRIVATE emulator)
target_compile_definitions(host PRIVATE "SDPA_MEMEFF_ARCHITECTURES=80,86,90,120")
target_compile_options(host PRIVATE -Og -Wno-maybe-uninitialized)

# Sanitizing triples the time to compile, so by default it covers the first and last row of each table of variants, and
# the sources that are in no table.
set(sampled "")
foreach(source IN LISTS kernels)
  if(source MATCHES "^(.*_)([1-9][0-9]*)\\.cu$" AND NOT EMULATOR_SANITIZE_ALL)
    math(EXPR next "${CMAKE_MATCH_2} + 1")
    if("${CMAKE_MATCH_1}${next}.cu" IN_LIST kernels)
      continue()
    endif()
  endif()
  list(APPEND sampled "${source}")
endforeach()
list(REMOVE_ITEM kernels ${sampled})

emulated_objects(sample OFF ${sampled})
emulated_objects(sanitized_sample ON ${sampled})
emulated_objects(rest OFF ${kernels})
emulated_program(kernel_check OFF sample rest host driver)
emulated_program(sanitized_kernel_check ON sanitized_sample rest host driver)
