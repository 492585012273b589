target_sources(roton_core PRIVATE
  gguf.c
  tensor.c
  tensor_types.c
)
