add_library(recurd_server STATIC
  batch.c command_advance.c command_model.c command_sequence.c command_state.c command_status.c
  intake.c job.c log.c options.c request.c scheduler.c server.c socket_path.c transport.c worker.c)
target_link_libraries(recurd_server PUBLIC recurd_cache deps::uv PRIVATE deps::nng deps::xxhash)
target_compile_definitions(recurd_server PUBLIC RECURD_VERSION="${PROJECT_VERSION}")

add_executable(recurd main.c)
target_link_libraries(recurd PRIVATE recurd_server)
install(TARGETS recurd)
