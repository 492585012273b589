target_sources(roton_core PRIVATE
  devices.c
  leaves.c
  load.c
  moves.c
  pipeline.c
  placement.c
  runtime.c
  slots.c
  windows.c
)
