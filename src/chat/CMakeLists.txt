target_sources(roton_core PRIVATE
  conversation.c
  model_text.c
  prompt.c
  template.c
  template_probe.c
)
add_subdirectory(jinja)
