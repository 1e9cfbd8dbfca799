# For tests and benchmarks: neither the daemon nor librecurd links it.
add_library(recurd_reference STATIC accuracy.c lengths.c parallel.c reference.c synth.c token.c)
target_link_libraries(recurd_reference PUBLIC recurd_descriptors Threads::Threads m)
