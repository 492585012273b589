# test_cuda once more, with the kernels built by the host compiler and run by an emulator. Its objects come first on
# the link line, so they take the place of the real kernels and of the CUDA runtime.
enable_language(CXX)
get_target_property(kernel_folder roton_kernels SOURCE_DIR)
get_target_property(kernel_sources roton_kernels SOURCES)
list(TRANSFORM kernel_sources PREPEND ${kernel_folder}/)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

add_executable(test_cuda_emulated ../unit/test_cuda.c runtime.c threads.c ${kernel_sources})
target_include_directories(test_cuda_emulated BEFORE PRIVATE .)
target_compile_definitions(test_cuda_emulated PRIVATE EMULATED)
target_compile_features(test_cuda_emulated PRIVATE cxx_std_17)
target_compile_options(test_cuda_emulated PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-xc++;-O1;-mavx;-mf16c;-ffp-contract=off;-fno-strict-aliasing>")
target_link_libraries(test_cuda_emulated PRIVATE test_support ${cmocka_LIBRARY})
add_test(NAME test_cuda_emulated COMMAND test_cuda_emulated)
