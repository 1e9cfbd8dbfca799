add_library(recurd_cache STATIC cache.c extents.c model.c pool.c receipt.c sequence.c transfer.c)
target_link_libraries(recurd_cache PUBLIC recurd_kernels recurd_protocol PRIVATE deps::xxhash)
