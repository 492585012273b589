target_sources(roton_core PRIVATE
  arena.c
  attention.c
  compact_panel.c
  cpu.c
  encoder_ops.c
  experts.c
  fp8_panel.c
  history.c
  kernels.c
  kernels/scalar.c
  key_groups.c
  key_selection.c
  kv_nibbles.c
  loop_plan.c
  maths.c
  ngrams.c
  offload.c
  packed.c
  pager.c
  panel_packing.c
  panel_stack.c
  product.c
  product_op.c
  rope.c
  row_ops.c
  sampler.c
  scan.c
  scan_rules.c
  shares.c
  short_conv.c
  span_attention.c
  sparse_attention.c
  streams.c
  vocabulary.c
)

# One file and one set of flags for each instruction set. kernels.c picks among them at run time.
function(add_kernel_set name)
  target_sources(roton_core PRIVATE kernels/${name}.c)
  set_source_files_properties(kernels/${name}.c TARGET_DIRECTORY roton_core PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw) # where prefetchw is unknown, it does nothing
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avx_vnni ${avx2} -mavxvnni)
  add_kernel_set(avx512 ${avx512})
  add_kernel_set(avx512_vnni ${avx512} -mavx512vnni)
  add_kernel_set(avx512_vbmi ${avx512} -mavx512vbmi -mgfni)
  add_kernel_set(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernel_set(neon -march=armv8.2-a+dotprod)
  add_kernel_set(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
