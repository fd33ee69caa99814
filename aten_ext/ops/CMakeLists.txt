# The library that Python loads. It has no Python symbols, so one build serves every Python with the same torch.
list(JOIN SDPA_MEMEFF_ARCHITECTURES " " architectures)
if(SDPA_MEMEFF_WITH_CUDA)
  set(cuda_version ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
endif()
configure_file(build_info.cpp.in build_info.cpp @ONLY)

set(sources
  aten_ops.cpp attend.cpp checks.cpp cpu_backend.cpp dropout.cpp explain.cpp folding.cpp launch.cpp masks.cpp
  output_layout.cpp private_layers.cpp private_ops.cpp recomputation.cpp routing.cpp saved_mask.cpp shim.cpp
  staging.cpp stock.cpp switch.cpp)
add_library(sdpa_memeff SHARED ${sources} ${CMAKE_CURRENT_BINARY_DIR}/build_info.cpp)
target_include_directories(sdpa_memeff PRIVATE ..)
target_link_libraries(sdpa_memeff PRIVATE sdpa_memeff_cpu sdpa_memeff_torch)
target_compile_options(sdpa_memeff PRIVATE -Wall $<$<CONFIG:Release>:-O2>)
target_compile_definitions(sdpa_memeff PRIVATE SDPA_MEMEFF_WITH_CUDA=$<BOOL:${SDPA_MEMEFF_WITH_CUDA}>)
target_link_options(sdpa_memeff PRIVATE LINKER:--no-undefined)

# Parsing torch's headers takes far longer than compiling these files, so they are compiled as one. The library needs
# no search path, because torch has loaded everything that it links to.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ops)
set_target_properties(sdpa_memeff PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_MODE GROUP SKIP_BUILD_RPATH ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(SDPA_MEMEFF_WITH_CUDA)
  target_sources(sdpa_memeff PRIVATE cuda_backend.cpp)
  target_link_libraries(sdpa_memeff PRIVATE
    sdpa_memeff_cuda CUDA::cudart ${TORCH_ROOT}/lib/libc10_cuda.so ${TORCH_ROOT}/lib/libtorch_cuda.so)
endif()

install(TARGETS sdpa_memeff LIBRARY DESTINATION sdpa_memeff)

if(SDPA_MEMEFF_INPLACE)
  # Renamed into place, so that a process that has the old library mapped keeps it.
  set(inplace ${PROJECT_SOURCE_DIR}/python/sdpa_memeff/libsdpa_memeff.so)
  add_custom_command(TARGET sdpa_memeff POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:sdpa_memeff> ${inplace}.new
    COMMAND ${CMAKE_COMMAND} -E rename ${inplace}.new ${inplace})
endif()
