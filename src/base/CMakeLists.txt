target_sources(roton_core PRIVATE
  alloc.c
  sandbox.c
  buffer.c
  chains.c
  clock.c
  entropy.c
  error.c
  file.c
  hash.c
  json.c
  json_write.c
  log.c
  pool.c
  statistics.c
  system.c
  utf8.c
)
