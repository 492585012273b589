target_sources(roton_core PRIVATE
  conversation.c
  model_text.c
)
