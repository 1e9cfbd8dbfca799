add_library(recurd_descriptors STATIC error.c)
target_link_libraries(recurd_descriptors PUBLIC m)
