add_library(recurd_cache STATIC
  adoption.c stored.c
  budget.c buffer.c cache.c capture.c checkpoint.c declaration.c disk_read.c disk_write.c epochs.c
  errand.c extents.c folder.c host.c image.c lease.c model.c model_file.c move.c pool.c prefix.c
  reading.c receipt.c recovery.c registry.c residence.c rings.c room.c room_moves.c saving.c
  sequence.c stats.c stop.c table.c tiering.c transfer.c upkeep.c)
target_link_libraries(recurd_cache
  PUBLIC recurd_kernels recurd_protocol recurd_state_file PRIVATE deps::xxhash)
