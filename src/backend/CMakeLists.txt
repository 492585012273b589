target_sources(roton_core PRIVATE
  backend.c
  layout.c
  split.c
)
add_subdirectory(cpu)
add_subdirectory(cuda)
