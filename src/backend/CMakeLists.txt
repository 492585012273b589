target_sources(roton_core PRIVATE
  compact.c
  graph.c
  grids.c
  layout.c
  scratch.c
)
add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(vulkan)
