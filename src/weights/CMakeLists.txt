target_sources(roton_core PRIVATE
  checkpoint.c
  gguf.c
  mlx.c
  quantize.c
  safetensors.c
  stored_matrix.c
  tensor.c
  tensor_types.c
)
