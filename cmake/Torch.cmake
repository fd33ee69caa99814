# Finds the torch of the Python in use, and defines the interface target sdpa_memeff_torch.
#
# find_package(Torch) wants cuBLAS and NVRTC, which a compiler-only toolkit lacks, so the libraries are linked directly.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c [[
import os, torch
gpus = {"%d.%d" % torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count() * torch.cuda.is_available())}
print(os.path.dirname(torch.__file__), torch.__version__, torch.version.cuda or "none", " ".join(sorted(gpus)) or "none",
      int(torch.compiled_with_cxx11_abi()), sep=";")
]]
  RESULT_VARIABLE failed OUTPUT_VARIABLE answer ERROR_VARIABLE complaint OUTPUT_STRIP_TRAILING_WHITESPACE)
if(failed)
  message(FATAL_ERROR "sdpa_memeff: ${Python_EXECUTABLE} cannot import torch. Install torch there, or choose another "
                      "interpreter with -DPython_EXECUTABLE.\n${complaint}")
endif()
string(REGEX MATCH "[^\n]*$" answer "${answer}")
list(POP_FRONT answer TORCH_ROOT TORCH_VERSION TORCH_CUDA_VERSION TORCH_LOCAL_GPUS TORCH_CXX11_ABI)

if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "sdpa_memeff needs torch 2.11 or later, but ${Python_EXECUTABLE} has ${TORCH_VERSION}")
elseif(TORCH_VERSION VERSION_GREATER_EQUAL 2.15)
  message(WARNING "sdpa_memeff is tested with torch 2.11 to 2.14, but ${Python_EXECUTABLE} has ${TORCH_VERSION}")
endif()
message(STATUS "sdpa_memeff: building for torch ${TORCH_VERSION} in ${TORCH_ROOT}")

add_library(sdpa_memeff_torch INTERFACE)
target_include_directories(sdpa_memeff_torch SYSTEM INTERFACE ${TORCH_ROOT}/include)
target_compile_definitions(sdpa_memeff_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI} AT_PER_OPERATOR_HEADERS)
target_link_libraries(sdpa_memeff_torch INTERFACE ${TORCH_ROOT}/lib/libc10.so ${TORCH_ROOT}/lib/libtorch_cpu.so)
