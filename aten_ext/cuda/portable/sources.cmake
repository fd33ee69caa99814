file(GLOB portable CONFIGURE_DEPENDS "${dir}/portable/*.cpp" "${dir}/portable/*.cu")
