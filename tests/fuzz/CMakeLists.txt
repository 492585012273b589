# One libFuzzer program for each fuzz_*.c. They run no model, so they link a core that is built for them without the
# back ends' kernels, which take minutes to compile under sanitizers.
get_target_property(core_sources roton_core SOURCES)
list(FILTER core_sources EXCLUDE REGEX "/src/backend/cpu/")
add_library(fuzz_core STATIC ${core_sources} fuzz.c ../support/text_driver.c)
target_include_directories(fuzz_core PUBLIC .. $<TARGET_PROPERTY:roton_core,INCLUDE_DIRECTORIES>)
target_compile_definitions(fuzz_core PUBLIC $<TARGET_PROPERTY:roton_core,COMPILE_DEFINITIONS>)
target_compile_options(fuzz_core PUBLIC
  -O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
target_link_options(fuzz_core INTERFACE -fsanitize=fuzzer,address,undefined)
target_link_libraries(fuzz_core PUBLIC roton_dependencies)

add_custom_target(fuzzers)
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${fuzzers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE fuzz_core)
  add_dependencies(fuzzers ${name})
endforeach()
