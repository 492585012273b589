target_sources(roton_core PRIVATE
  cache.c
  disk.c
  disk_folder.c
  lane.c
  lease.c
  persist.c
  restore.c
  store.c
  tree.c
)
