# The library sdpa_memeff_cuda: every CUDA kernel, for SDPA_MEMEFF_ARCHITECTURES (such as "80;90"). It includes no
# torch header. It holds machine code only: the kernels' launch rules depend on the architecture compiled for.
include(sources.cmake)
find_package(CUDAToolkit REQUIRED)
sdpa_memeff_cuda_sources(hopper portable common)

set(all_architectures "")
foreach(architecture IN LISTS SDPA_MEMEFF_ARCHITECTURES)
  list(APPEND all_architectures "-gencode=arch=compute_${architecture},code=sm_${architecture}")
endforeach()

# An object library of these sources, with `gencode` for the .cu files among them.
function(sdpa_memeff_kernels name gencode)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET ${visibility} CUDA_VISIBILITY_PRESET ${visibility})
  target_compile_features(${name} PRIVATE cxx_std_20 cuda_std_20)
  target_include_directories(${name} PRIVATE ..)
  target_link_libraries(${name} PRIVATE CUDA::toolkit)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${gencode};--expt-relaxed-constexpr>")
  target_sources(sdpa_memeff_cuda PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(SDPA_MEMEFF_SHARED_KERNELS)
  add_library(sdpa_memeff_cuda SHARED)
  target_link_libraries(sdpa_memeff_cuda PRIVATE CUDA::cudart)
  target_link_options(sdpa_memeff_cuda PRIVATE LINKER:--no-undefined)
  set(visibility protected)  # Exported to the bindings, yet called directly and inlined within the library.
else()
  add_library(sdpa_memeff_cuda STATIC)
  set(visibility hidden)
endif()
set_target_properties(sdpa_memeff_cuda PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(sdpa_memeff_cuda INTERFACE ..)
target_link_libraries(sdpa_memeff_cuda INTERFACE CUDA::cudart)

sdpa_memeff_kernels(sdpa_memeff_common "${all_architectures}" ${common})
sdpa_memeff_kernels(sdpa_memeff_portable "${all_architectures}" ${portable})
list(JOIN SDPA_MEMEFF_ARCHITECTURES "," architectures)
set_property(SOURCE run.cpp PROPERTY COMPILE_DEFINITIONS "SDPA_MEMEFF_ARCHITECTURES=${architectures}")
if(90 IN_LIST SDPA_MEMEFF_ARCHITECTURES)
  sdpa_memeff_kernels(sdpa_memeff_hopper "-gencode=arch=compute_90a,code=sm_90a" ${hopper})
endif()
