add_library(recurd_settings STATIC command_line.c flag.c name_value.c spelling.c)
target_link_libraries(recurd_settings PUBLIC recurd_descriptors)
