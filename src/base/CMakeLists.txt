target_sources(roton_core PRIVATE
  alloc.c
  sandbox.c
  buffer.c
  clock.c
  error.c
  file.c
  hash.c
  json.c
  log.c
  pool.c
  system.c
  utf8.c
)
