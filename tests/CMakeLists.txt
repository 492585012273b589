find_library(cmocka_LIBRARY cmocka REQUIRED)

# Fixtures that several tests share.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support INTERFACE)
target_include_directories(test_support INTERFACE .)
target_link_libraries(test_support INTERFACE roton_core)
if(support_sources)
  add_library(test_fixtures STATIC ${support_sources})
  target_include_directories(test_fixtures PUBLIC .)
  target_link_libraries(test_fixtures PUBLIC roton_core ${cmocka_LIBRARY})
  target_link_libraries(test_support INTERFACE test_fixtures)
endif()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Each file in unit/ is a cmocka program. Exit code 77 means skipped.
file(GLOB unit_tests CONFIGURE_DEPENDS unit/*.c)
if(NOT ROTON_HAS_VULKAN)
  list(FILTER unit_tests EXCLUDE REGEX "test_vulkan.c$")
endif()
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support ${cmocka_LIBRARY})
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
if(ROTON_HAS_VULKAN)
  target_include_directories(test_vulkan SYSTEM PRIVATE ${ROTON_VULKAN_INCLUDE_DIR})
endif()

# Once more with the calls that macOS gets. Their object hides the archive's.
foreach(name test_pool test_system test_turns)
  add_executable(${name}_posix unit/${name}.c ${PROJECT_SOURCE_DIR}/src/base/os_posix.c)
  target_link_libraries(${name}_posix PRIVATE test_support ${cmocka_LIBRARY})
  target_compile_definitions(${name}_posix PRIVATE ROTON_POSIX)
  add_test(NAME ${name}_posix COMMAND ${name}_posix)
endforeach()
if(ROTON_POSIX)
  target_compile_definitions(test_system PRIVATE ROTON_POSIX)
endif()

# Each file in drivers/ lets a Python test reach one module and compare it with an outside reference.
file(GLOB drivers CONFIGURE_DEPENDS drivers/*.c)
foreach(source ${drivers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
endforeach()
target_link_options(dump_drafts PRIVATE LINKER:--wrap=model_run,--wrap=model_run_drafter)

# The whole program, but with replies that a prompt can dictate.
add_executable(roton_scripted scripted/script.c scripted/steering.c $<TARGET_OBJECTS:roton>)
target_include_directories(roton_scripted PRIVATE .)
target_link_libraries(roton_scripted PRIVATE $<TARGET_PROPERTY:roton,LINK_LIBRARIES>)
target_link_options(roton_scripted PRIVATE LINKER:--wrap=engine_submit,--wrap=engine_failed,--wrap=tokenizer_open)

if(CMAKE_CUDA_COMPILER AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND NOT ROTON_SANITIZE)
  add_subdirectory(emulator)
endif()
