target_sources(roton_core PRIVATE
  blocks.c
  description.c
  families/llama.c
  families/qwen3.c
  families/qwen35.c
  model.c
  reader.c
  rope.c
  scoring.c
  settings.c
)
