add_library(recurd_cache STATIC
  ops/import_file.c disk/stored.c
  memory/budget.c memory/buffer.c cache.c ops/capture.c objects/checkpoint.c ops/scheduled_checkpoint.c disk/disk_read.c disk/disk_write.c ops/epochs.c
  engine/cache_op.c memory/extents.c disk/state_dir.c memory/host.c objects/snapshot.c ops/lease.c objects/model.c disk/model_file.c engine/io_request.c memory/pool.c objects/prefix.c
  ops/reading.c objects/receipt.c disk/recovery.c objects/registry.c engine/residency.c memory/rings.c engine/evict.c engine/evict_copy.c ops/saving.c
  objects/sequence.c stats.c ops/stop.c objects/table.c ops/tiering.c memory/transfer.c engine/maintenance.c)
target_link_libraries(recurd_cache
  PUBLIC recurd_kernels recurd_protocol recurd_state_file PRIVATE deps::xxhash)
