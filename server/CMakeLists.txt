add_library(recurd_options STATIC
  observe/log.c config/option_pages.c config/option_table.c config/options.c config/tokens.c)
target_link_libraries(recurd_options PUBLIC recurd_settings)

file(GLOB sources CONFIGURE_DEPENDS
  commands/*.c io/*.c net/*.c observe/*.c request/*.c sched/*.c)
list(FILTER sources EXCLUDE REGEX "/observe/log\\.c$")
add_library(recurd_server STATIC server.c ${sources})
target_link_libraries(recurd_server PUBLIC recurd_cache recurd_options recurd_store deps::nng deps::uv
                      PRIVATE deps::event deps::xxhash deps::ssl deps::crypto)
target_compile_definitions(recurd_server PUBLIC RECURD_VERSION="${PROJECT_VERSION}")

add_executable(recurd main.c preflight.c)
target_link_libraries(recurd PRIVATE recurd_server)
install(TARGETS recurd)
