# The CPU kernels. Only runtime.cpp and simd.cpp include ATen.
add_library(sdpa_memeff_cpu STATIC
  backward.cpp bias_gradient.cpp dropout.cpp forward.cpp gradient_tile.cpp pack_mask.cpp runtime.cpp score_tile.cpp)
set_target_properties(sdpa_memeff_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(sdpa_memeff_cpu PUBLIC ..)
target_link_libraries(sdpa_memeff_cpu PRIVATE sdpa_memeff_torch)

# at::parallel_for is inline code, and runs serially unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(sdpa_memeff_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "sdpa_memeff: the compiler has no OpenMP, so the CPU kernels will use one thread")
endif()

# Compiles simd.cpp for one of ATen's CPU capabilities, with the flags that follow. runtime.cpp picks among them.
function(sdpa_memeff_add_simd capability)
  set(name sdpa_memeff_simd_${capability})
  add_library(${name} OBJECT simd.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${name} PRIVATE ..)
  target_link_libraries(${name} PRIVATE sdpa_memeff_torch)
  target_compile_definitions(${name} PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  # Always optimised: a shared inline function left out of line could be linked into code for an older processor.
  target_compile_options(${name} PRIVATE -O3 -fno-trapping-math ${ARGN})
  # GCC reports these from ATen's vector headers and from its own AVX-512 intrinsics.
  target_compile_options(${name} PRIVATE -Wno-psabi -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_sources(sdpa_memeff_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

sdpa_memeff_add_simd(DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  sdpa_memeff_add_simd(AVX2 -mavx2 -mfma -mf16c)
  sdpa_memeff_add_simd(AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
endif()
