target_sources(roton_core PRIVATE
  ledger.c
  rig.c
  steps.c
)
