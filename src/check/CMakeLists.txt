target_sources(roton_core PRIVATE
  cached.c
  ledger.c
  reply.c
  rig.c
  steps.c
)
