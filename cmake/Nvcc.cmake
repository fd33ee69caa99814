# Sets `result` to an nvcc that suits torch, or stops. tools/build_backend/toolkit.py looks in the same places first,
# and names NVIDIA's compiler wheels in CUDACXX if it finds none.
function(sdpa_memeff_find_nvcc result)
  set(oldest 12.6)
  if(CMAKE_CUDA_COMPILER)
    list(GET CMAKE_CUDA_COMPILER 0 nvcc)
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS options)
  else()
    find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS ENV PATH /usr/local/cuda PATH_SUFFIXES bin
                 NO_DEFAULT_PATH NO_CACHE)
  endif()

  string(REGEX MATCH "^[0-9]+" major "${TORCH_CUDA_VERSION}")
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
  if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
    set(cause "no working nvcc was found (by CUDACXX, under CUDA_HOME or on PATH)")
  elseif(NOT CMAKE_MATCH_2 EQUAL major)
    set(cause "${nvcc} is CUDA ${CMAKE_MATCH_1}")
  elseif(CMAKE_MATCH_1 VERSION_LESS oldest)
    set(cause "${nvcc} is CUDA ${CMAKE_MATCH_1}, and the kernels need ${oldest} or later")
  else()
    message(STATUS "sdpa_memeff: compiling with ${nvcc}, CUDA ${CMAKE_MATCH_1}")
    set(${result} "${nvcc}" PARENT_SCOPE)
    return()
  endif()

  if(major GREATER_EQUAL 13)
    set(cure "pip install 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==${TORCH_CUDA_VERSION}.*'")
  else()
    set(cure "conda install -c conda-forge cuda-nvcc=${TORCH_CUDA_VERSION}")
  endif()
  message(FATAL_ERROR
    " sdpa_memeff: torch ${TORCH_VERSION} uses CUDA ${TORCH_CUDA_VERSION}, but ${cause}.\n"
    " Set CUDA_HOME to a CUDA ${major} toolkit, or get a compiler and install sdpa_memeff again:\n"
    "     ${cure}\n"
    " To build only the CPU kernels, set SDPA_MEMEFF_CUDA=OFF.")
endfunction()
