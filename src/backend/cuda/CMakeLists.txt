if(NOT CMAKE_CUDA_COMPILER)
  target_sources(roton_core PRIVATE absent.c)
  return()
endif()

add_library(roton_kernels STATIC
  attention.cu
  attention_hopper.cu
  attention_portable.cu
  delta_scan.cu
  element_ops.cu
  encoder_ops.cu
  handoff.cu
  head_rows.cu
  key_selection.cu
  leaf_pages.cu
  links.cu
  matmul_hopper.cu
  matmul_portable.cu
  matmul_strips.cu
  panel_floats.cu
  panel_streams.cu
  panel_tiles.cu
  recode.cu
  recurrent.cu
  route.cu
  rows.cu
  sample.cu
  short_conv.cu
  span_attention.cu
  span_conv.cu
  streams.cu
  token_shift.cu
)
target_include_directories(roton_kernels PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_features(roton_kernels PRIVATE cuda_std_17)
# As on the CPU, the compiler may not fuse a multiply and an add of its own accord.
target_compile_options(roton_kernels PRIVATE -fmad=false -Xfatbin=-compress-all ${ROTON_CUDA_TARGETS})
set_target_properties(roton_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
if(ROTON_WERROR)
  target_compile_options(roton_kernels PRIVATE -Werror=all-warnings)
endif()

target_sources(roton_core PRIVATE
  batch.c
  cards.c
  compile.c
  cuda.c
  expert_cache.c
  gpu.c
  launch.c
  launch_encoder.c
  launch_guess.c
  launch_product.c
  launch_sparse.c
  matmul_plan.c
  memory.c
  offload.c
  pack.c
  panel_memory.c
  steps.c
  streaming.c
  upload.c
  upload_fragments.c
  upload_panels.c
)
target_compile_definitions(roton_core PRIVATE ROTON_HOPPER_KERNELS=${ROTON_HOPPER_KERNELS})
target_link_libraries(roton_core PUBLIC roton_kernels CUDA::cudart_static)
