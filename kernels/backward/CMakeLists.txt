# Only librecurd links this, so the daemon neither holds nor loads the backward kernels.
add_library(recurd_backward STATIC backward.c call.c ../cpu/backward.c)
target_link_libraries(recurd_backward PUBLIC recurd_kernels)
set_source_files_properties(../cpu/backward.c PROPERTIES COMPILE_OPTIONS -O3)
