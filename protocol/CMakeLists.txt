add_library(recurd_descriptors STATIC dtype.c error.c op.c op_call.c tensor.c)
target_link_libraries(recurd_descriptors PUBLIC m)
