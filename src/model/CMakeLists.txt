target_sources(roton_core PRIVATE
  blocks.c
  description.c
  drafter.c
  families/llama.c
  families/nemotron_h.c
  families/qwen3.c
  families/qwen35.c
  feed_forward.c
  model.c
  reader.c
  recurrent.c
  rope.c
  scoring.c
  settings.c
  take.c
)
