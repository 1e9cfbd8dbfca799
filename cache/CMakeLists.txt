file(GLOB sources CONFIGURE_DEPENDS *.c disk/*.c engine/*.c memory/*.c objects/*.c ops/*.c)
add_library(recurd_cache STATIC ${sources} remote/consult.c remote/download.c remote/exchange.c remote/publish.c remote/upload.c)
target_link_libraries(recurd_cache
  PUBLIC recurd_kernels recurd_protocol recurd_state_file PRIVATE deps::crypto deps::xxhash)
