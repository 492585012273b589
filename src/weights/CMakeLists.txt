target_sources(roton_core PRIVATE
  checkpoint.c
  encoding.c
  gguf.c
  quantize.c
  safetensors.c
  scaled_codes.c
  stored_matrix.c
  tensor.c
  tensor_types.c
)
