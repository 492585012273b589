target_sources(roton_core PRIVATE
  batch.c
  block_drafter.c
  controller.c
  edits.c
  engine.c
  lookup.c
  mtp.c
  pacer.c
  plan.c
  scheduler.c
  sequence.c
  speculation.c
  speed.c
  verify.c
  wishes.c
)
