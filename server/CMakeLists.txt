add_library(recurd_options STATIC
  observe/log.c config/option_pages.c config/option_table.c config/options.c config/tokens.c)
target_link_libraries(recurd_options PUBLIC recurd_settings)

add_library(recurd_server STATIC
  sched/batch.c request/buffers.c commands/advance.c commands/attach.c commands/buffer.c commands/lease.c
  commands/list.c commands/model.c commands/sequence.c commands/state.c commands/status.c sched/submission.c
  request/input_fence.c request/intake.c commands/layer_op.c sched/lane.c request/parcels.c commands/commit.c commands/draft.c sched/task.c request/request.c sched/scheduler.c server.c net/socket_path.c
  commands/sequence_status.c commands/task_shared.c net/tethers.c net/transport.c sched/worker.c)
target_link_libraries(recurd_server PUBLIC recurd_cache recurd_options deps::uv
                      PRIVATE deps::nng deps::xxhash)
target_compile_definitions(recurd_server PUBLIC RECURD_VERSION="${PROJECT_VERSION}")

# The cache's threads, disk and commands.
target_sources(recurd_server PRIVATE
  commands/branch.c commands/checkpoint.c commands/export.c commands/import.c commands/tier.c commands/cache_request.c
  io/disk_queue.c io/lookahead.c io/reclaimer.c io/local_disk.c io/tiers.c)

# The store.
target_sources(recurd_server PRIVATE
  store/arrival.c store/delete.c store/jobs.c store/lookup.c store/open.c store/save.c store/tier.c
  store/maintenance.c)
target_link_libraries(recurd_server PUBLIC recurd_store)

# Access, limits, supervision and metrics.
target_sources(recurd_server PRIVATE net/access.c request/admission.c observe/health.c request/heap.c net/listener.c observe/supervisor.c net/tls.c)
target_sources(recurd_server PRIVATE observe/prometheus.c observe/metrics.c observe/monitor.c observe/request_stats.c)
target_link_libraries(recurd_server PRIVATE deps::event)
if(TARGET deps::ssl AND TARGET deps::crypto)
  target_link_libraries(recurd_server PRIVATE deps::ssl deps::crypto)
  target_compile_definitions(recurd_server PUBLIC RECURD_WITH_OPENSSL)
endif()

add_executable(recurd main.c preflight.c)
target_link_libraries(recurd PRIVATE recurd_server)
install(TARGETS recurd)
