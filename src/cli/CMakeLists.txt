file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.c)
add_executable(roton ${cli_sources})
target_link_libraries(roton PRIVATE roton_core)
