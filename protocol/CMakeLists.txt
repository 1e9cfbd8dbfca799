add_library(recurd_descriptors STATIC
  address.c cut.c dtype.c error.c op.c op_call.c op_form.c op_shape.c op_table.c
  size.c spelling.c tensor.c text.c text_file.c)
target_link_libraries(recurd_descriptors PUBLIC m)

add_library(recurd_protocol STATIC command.c command_table.c tether.c wire_framing.c wire_read.c wire_write.c)
target_link_libraries(recurd_protocol PUBLIC recurd_descriptors PRIVATE deps::msgpack)

add_library(recurd_safetensors STATIC safetensors.c)
target_link_libraries(recurd_safetensors PUBLIC recurd_descriptors deps::jansson)

add_library(recurd_state_file STATIC
  cargo.c state_format.c state_image.c state_read.c state_write.c)
target_link_libraries(recurd_state_file PUBLIC recurd_safetensors PRIVATE deps::xxhash)

add_library(recurd_presets STATIC preset.c preset_config.c)
target_link_libraries(recurd_presets PUBLIC recurd_descriptors deps::jansson)
