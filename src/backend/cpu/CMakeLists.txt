target_sources(roton_core PRIVATE cpu.c)
