add_library(recurd_test_support STATIC daemon.c process.c)
target_link_libraries(recurd_test_support PUBLIC deps::cmocka)
add_dependencies(recurd_test_support recurd)
