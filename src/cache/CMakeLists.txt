target_sources(roton_core PRIVATE
  cache.c
  disk.c
  disk_folder.c
  host_slots.c
  io_queue.c
  page_table.c
  persist.c
  restore.c
  store.c
  tree.c
)
if(ROTON_TESTS)
  target_sources(roton_core PRIVATE invariants.c)
endif()
