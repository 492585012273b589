target_sources(roton_core PRIVATE
  batch.c
  block_drafter.c
  checkpoint_plan.c
  controller.c
  edits.c
  embedder.c
  engine.c
  images.c
  lookup.c
  plan.c
  scheduler.c
  scores.c
  sequence.c
  speculation.c
  speed.c
  stepwise_drafter.c
  token_budget.c
  verify.c
)
if(ROTON_TESTS)
  target_sources(roton_core PRIVATE invariants.c)
  set_source_files_properties(engine.c TARGET_DIRECTORY roton_core PROPERTIES COMPILE_DEFINITIONS ROTON_INVARIANTS)
endif()
