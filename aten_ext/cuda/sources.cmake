# The CUDA back end's source files, for the real build and for the emulator.
set(SDPA_MEMEFF_CUDA_DIR "${CMAKE_CURRENT_LIST_DIR}")

# Appends to the list `out` one generated file for each row of a table of kernel variants.
#
# The table is the initialiser of `table` in the header `table_file`, with one row a line, each starting with "{.". File
# number N defines SDPA_VARIANT as N and includes `kernel_file`, which instantiates that row.
function(sdpa_memeff_variants out table_file table kernel_file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${table_file}")
  file(READ "${table_file}" text)
  string(REGEX MATCH "${table}\\[\\] = {[^;]*" text "${text}")
  string(REGEX MATCHALL "\n +{\\." rows "${text}")
  list(LENGTH rows count)
  math(EXPR last "${count} - 1")
  string(MAKE_C_IDENTIFIER "${kernel_file}" stem)
  foreach(row RANGE ${last})
    set(file "${CMAKE_CURRENT_BINARY_DIR}/variants/${stem}_${row}.cu")
    file(CONFIGURE OUTPUT "${file}" CONTENT "#define SDPA_VARIANT ${row}\n#include \"${kernel_file}\"\n")
    list(APPEND ${out} "${file}")
  endforeach()
  set(${out} "${${out}}" PARENT_SCOPE)
endfunction()

# Sets three lists: the sources for sm90a alone, those of the portable family, and those that both families use.
function(sdpa_memeff_cuda_sources hopper_out portable_out common_out)
  set(dir "${SDPA_MEMEFF_CUDA_DIR}")
  file(GLOB common CONFIGURE_DEPENDS "${dir}/*.cpp" "${dir}/passes/*.cu" "${dir}/../plan/*.cpp")
  file(GLOB hopper CONFIGURE_DEPENDS "${dir}/hopper/*.cpp" "${dir}/hopper/*.cu")
  sdpa_memeff_variants(hopper "${dir}/../plan/hopper_variants.h" kForwardVariants cuda/hopper/forward.cuh)
  sdpa_memeff_variants(hopper "${dir}/../plan/hopper_variants.h" kBackwardVariants cuda/hopper/backward.cuh)
  include("${dir}/portable/sources.cmake")  # Fills `portable`.
  set(${hopper_out} "${hopper}" PARENT_SCOPE)
  set(${portable_out} "${portable}" PARENT_SCOPE)
  set(${common_out} "${common}" PARENT_SCOPE)
endfunction()
