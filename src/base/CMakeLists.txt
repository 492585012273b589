target_sources(roton_core PRIVATE
  alloc.c
  sandbox.c
  buffer.c
  chains.c
  clock.c
  doorbell.c
  duration.c
  entropy.c
  error.c
  file.c
  hash.c
  json.c
  json_write.c
  log.c
  numa.c
  pool.c
  read_ahead.c
  statistics.c
  system.c
  turns.c
  utf8.c
)

if(ROTON_POSIX OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_sources(roton_core PRIVATE os_posix.c)
else()
  target_sources(roton_core PRIVATE os_linux.c)
endif()
