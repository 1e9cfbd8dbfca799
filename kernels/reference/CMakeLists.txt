# For tests and benchmarks: neither the daemon nor librecurd links it.
add_library(recurd_reference STATIC accuracy.c gradients.c lengths.c parallel.c reference.c synth.c token.c)
target_link_libraries(recurd_reference PUBLIC recurd_descriptors Threads::Threads m)
if(RECURD_SANITIZE MATCHES thread)
  # Arithmetic on what one thread owns, which would take most of the time of the tests of threads.
  # The sanitizer would also crash in the loader, where an INNER_LOOP chooses its instruction set.
  set_source_files_properties(gradients.c reference.c synth.c token.c PROPERTIES
                              COMPILE_OPTIONS -fno-sanitize=thread)
endif()
