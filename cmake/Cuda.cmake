# Decides whether the CUDA kernels are built (SDPA_MEMEFF_WITH_CUDA) and for which GPUs (SDPA_MEMEFF_ARCHITECTURES,
# a list such as "80;90"). pip hides the messages of a build that succeeds, so a CUDA torch gets them or an error.
include(${CMAKE_CURRENT_LIST_DIR}/Architectures.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake)

set(SDPA_MEMEFF_WITH_CUDA OFF)
set(SDPA_MEMEFF_ARCHITECTURES "")
set(SDPA_MEMEFF_WHY_NO_CUDA "")
if(NOT SDPA_MEMEFF_CUDA)
  set(SDPA_MEMEFF_WHY_NO_CUDA "SDPA_MEMEFF_CUDA is off")
elseif(TORCH_CUDA_VERSION STREQUAL "none")
  set(SDPA_MEMEFF_WHY_NO_CUDA "torch ${TORCH_VERSION} was built without CUDA")
endif()
if(SDPA_MEMEFF_WHY_NO_CUDA)
  message(STATUS "sdpa_memeff: building the CPU kernels only, because ${SDPA_MEMEFF_WHY_NO_CUDA}")
  return()
endif()

set(SDPA_MEMEFF_WITH_CUDA ON)
sdpa_memeff_find_nvcc(suitable_nvcc)
sdpa_memeff_choose_architectures(SDPA_MEMEFF_ARCHITECTURES "${suitable_nvcc}")
if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  set(CMAKE_CUDA_COMPILER "${suitable_nvcc}")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # Each kernel family names its own.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)  # The one that torch has loaded.
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Such as Debian 12's, which has not heard that nvcc speaks C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()
set(CMAKE_CUDA_STANDARD 20)
find_package(CUDAToolkit REQUIRED)
