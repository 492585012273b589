target_sources(roton_core PRIVATE
  access.c
  exchange.c
  listener.c
  metrics.c
  server.c
)
