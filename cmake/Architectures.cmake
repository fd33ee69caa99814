# Reads TORCH_CUDA_ARCH_LIST into the GPU architectures to compile for.

# What the user or this machine asks for, such as "75;90+PTX". `known` lists those that nvcc has.
function(sdpa_memeff_wanted_architectures result origin known)
  string(STRIP "${TORCH_CUDA_ARCH_LIST}" wanted)
  if(wanted STREQUAL "")
    string(STRIP "$ENV{TORCH_CUDA_ARCH_LIST}" wanted)
  endif()
  if(NOT wanted MATCHES "^(native|Auto)?$")
    set(${origin} "from TORCH_CUDA_ARCH_LIST" PARENT_SCOPE)
  elseif(NOT TORCH_LOCAL_GPUS STREQUAL "none")
    set(wanted "${TORCH_LOCAL_GPUS}")
    set(${origin} "this machine's GPUs; set TORCH_CUDA_ARCH_LIST for others" PARENT_SCOPE)
  else()
    set(wanted "8.0 9.0")
    set(${origin} "the default without a GPU; set TORCH_CUDA_ARCH_LIST for others" PARENT_SCOPE)
  endif()

  # PyTorch's names. Machine code also runs on later minor versions, so 10.0 and 12.0 serve Blackwell's 10.3 and 12.1.
  list(FILTER known INCLUDE REGEX "^([89]|[1-9][0-9])0$")
  list(JOIN known " " every_major)
  string(REGEX REPLACE "0( |$)" ".0\\1" every_major "${every_major}")
  foreach(entry
      Kepler+Tesla=3.7 Kepler=3.5 Maxwell+Tegra=5.3 Maxwell=5.0 Pascal=6.0 Volta+Tegra=7.2 Volta=7.0 Turing=7.5
      Ampere+Tegra=8.7 "Ampere=8.0 8.6" Ada=8.9 Hopper=9.0 Blackwell+Tegra=11.0 "Blackwell=10.0 12.0" Rubin=10.7
      "All=${every_major}" "Common=${every_major}")
    string(REGEX MATCH "(.*)=(.*)" entry "${entry}")
    string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" wanted "${wanted}")
  endforeach()

  set(numbers "")
  string(REGEX MATCHALL "[^ ,;]+" wanted "${wanted}")
  foreach(entry IN LISTS wanted)
    if(NOT entry MATCHES "^([0-9]+)\\.?([0-9])[af]?(\\([0-9.]+\\))?(\\+PTX)?$")
      message(FATAL_ERROR "sdpa_memeff: cannot read '${entry}' in TORCH_CUDA_ARCH_LIST; write it like '8.0;9.0'")
    endif()
    list(APPEND numbers "${CMAKE_MATCH_1}${CMAKE_MATCH_2}${CMAKE_MATCH_4}")
  endforeach()
  set(${result} "${numbers}" PARENT_SCOPE)
endfunction()

# Sets `result` to a list such as "80;90". Stops if a GPU that the kernels support would be left without them.
function(sdpa_memeff_choose_architectures result nvcc)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  sdpa_memeff_wanted_architectures(wanted origin "${known}")
  if(wanted MATCHES "PTX")
    message(STATUS "sdpa_memeff: +PTX adds nothing: a GPU of a later major version keeps PyTorch's kernels")
    string(REPLACE "+PTX" "" wanted "${wanted}")
  endif()

  set(chosen "")
  foreach(architecture IN LISTS wanted)
    math(EXPR first_of_major "${architecture} / 10 * 10")
    if(architecture LESS 80)
      message(STATUS "sdpa_memeff: leaving out sm${architecture}: the kernels need sm80, so it keeps PyTorch's own")
    elseif(architecture IN_LIST known)
      list(APPEND chosen ${architecture})
    elseif(first_of_major IN_LIST known)
      message(STATUS "sdpa_memeff: this nvcc has no sm${architecture}, which will run the code for sm${first_of_major}")
      list(APPEND chosen ${first_of_major})
    else()
      message(FATAL_ERROR "sdpa_memeff: ${nvcc} cannot compile for sm${architecture} (${origin}). "
                          "Set CUDA_HOME to a later toolkit, or TORCH_CUDA_ARCH_LIST to a list without that GPU.")
    endif()
  endforeach()
  if(NOT chosen)
    list(JOIN wanted ", sm" names)
    message(FATAL_ERROR "sdpa_memeff: the CUDA kernels need sm80 or later, but this build is for sm${names} "
                        "(${origin}). To build only the CPU kernels, set SDPA_MEMEFF_CUDA=OFF.")
  endif()

  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  list(JOIN chosen ", sm" names)
  message(STATUS "sdpa_memeff: CUDA kernels for sm${names} (${origin})")
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()
