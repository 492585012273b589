target_sources(roton_core PRIVATE
  batch.c
  edits.c
  engine.c
  pacer.c
  plan.c
  scheduler.c
  sequence.c
  speed.c
  wishes.c
)
