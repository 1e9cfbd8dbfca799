add_library(recurd_options STATIC
  config_line.c log.c option_pages.c option_table.c option_value.c options.c tokens.c)
target_link_libraries(recurd_options PUBLIC recurd_descriptors)

add_library(recurd_server STATIC
  batch.c buffers.c command_advance.c command_attach.c command_buffer.c command_lease.c
  command_list.c command_model.c command_sequence.c command_state.c command_status.c flight.c
  gate.c intake.c job.c lane.c parcels.c command_commit.c draft.c task.c request.c scheduler.c server.c socket_path.c
  survey.c task_shared.c tethers.c transport.c worker.c)
target_link_libraries(recurd_server PUBLIC recurd_cache recurd_options deps::uv
                      PRIVATE deps::nng deps::xxhash)
target_compile_definitions(recurd_server PUBLIC RECURD_VERSION="${PROJECT_VERSION}")

# The cache's threads, disk and commands.
target_sources(recurd_server PRIVATE
  command_branch.c command_checkpoint.c command_export.c command_import.c command_tier.c orders.c
  disk_queue.c handover.c lookahead.c reclaimer.c state_dir.c tiers.c)

# The store.
target_sources(recurd_server PRIVATE
  store_arrival.c store_delete.c store_jobs.c store_lookup.c store_open.c store_save.c store_tier.c
  store_upkeep.c)
target_link_libraries(recurd_server PUBLIC recurd_store)

# Access, limits, supervision and metrics.
target_sources(recurd_server PRIVATE access.c admission.c health.c heap.c listener.c supervisor.c tls.c)
target_sources(recurd_server PRIVATE exposition.c metrics.c monitor.c tally.c)
target_link_libraries(recurd_server PRIVATE deps::event)
if(TARGET deps::ssl AND TARGET deps::crypto)
  target_link_libraries(recurd_server PRIVATE deps::ssl deps::crypto)
  target_compile_definitions(recurd_server PUBLIC RECURD_WITH_OPENSSL)
endif()

add_executable(recurd main.c)
target_link_libraries(recurd PRIVATE recurd_server)
install(TARGETS recurd)
