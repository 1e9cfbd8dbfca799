add_library(recurd_test_support STATIC daemon.c process.c)
target_link_libraries(recurd_test_support PUBLIC deps::cmocka)
add_dependencies(recurd_test_support recurd)

add_library(recurd_test_callers STATIC chunk.c peer.c route.c session.c)
target_link_libraries(recurd_test_callers
  PUBLIC librecurd recurd_kernels recurd_protocol recurd_reference recurd_test_support)
