target_sources(roton_core PRIVATE
  answer.c
  cached.c
  drafted.c
  ledger.c
  rig.c
  steps.c
)
