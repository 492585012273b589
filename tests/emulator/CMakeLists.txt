# The GPU's tests once more, with the kernels built by the host compiler and run by an emulator. Its objects come first
# on the link line, so they take the place of the real kernels and of the CUDA runtime.
enable_language(CXX)
get_target_property(kernel_folder roton_kernels SOURCE_DIR)
get_target_property(kernel_sources roton_kernels SOURCES)
list(TRANSFORM kernel_sources PREPEND ${kernel_folder}/)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

add_library(emulator OBJECT runtime.c threads.c ${kernel_sources})
target_include_directories(emulator BEFORE PRIVATE .)
target_compile_definitions(emulator PUBLIC EMULATED)
target_compile_features(emulator PRIVATE cxx_std_17)
target_compile_options(emulator PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-xc++;-O1;-mavx;-mf16c;-ffp-contract=off;-fno-strict-aliasing>")
target_link_libraries(emulator PUBLIC test_support ${cmocka_LIBRARY})

add_executable(test_cuda_emulated ../unit/test_cuda.c)
target_link_libraries(test_cuda_emulated PRIVATE emulator)
# In two parts, which run side by side and start first, since they take longer than all other unit tests.
add_test(NAME test_cuda_emulated COMMAND test_cuda_emulated * integer* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME test_cuda_emulated_integer COMMAND test_cuda_emulated integer* WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(test_cuda_emulated test_cuda_emulated_integer PROPERTIES COST 100)

add_executable(check_digests_emulated ../drivers/check_digests.c)
target_link_libraries(check_digests_emulated PRIVATE emulator)

add_executable(roton_emulated $<TARGET_OBJECTS:roton>)
target_link_libraries(roton_emulated PRIVATE emulator $<TARGET_PROPERTY:roton,LINK_LIBRARIES>)
