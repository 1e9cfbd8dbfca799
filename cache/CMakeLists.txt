add_library(recurd_cache STATIC
  buffer.c cache.c extents.c lease.c model.c pool.c receipt.c sequence.c transfer.c)
target_link_libraries(recurd_cache PUBLIC recurd_kernels recurd_protocol PRIVATE deps::xxhash)
