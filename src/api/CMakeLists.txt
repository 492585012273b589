target_sources(roton_core PRIVATE
  anthropic.c
  anthropic_request.c
  catalog.c
  draft.c
  field.c
  job.c
  ollama.c
  openai.c
  openai_chat.c
  openai_completions.c
  reading.c
  response_store.c
  responses.c
  responses_request.c
  routes.c
)
