add_library(recurd_descriptors STATIC
  wire/address.c ops/cut.c base/dtype.c base/error.c ops/op.c ops/op_call.c ops/op_form.c ops/op_shape.c ops/op_table.c
  base/size.c base/tensor.c base/text.c base/text_file.c)
target_link_libraries(recurd_descriptors PUBLIC m)

add_library(recurd_protocol STATIC wire/command.c wire/command_table.c wire/tether.c wire/wire_framing.c wire/wire_read.c wire/wire_write.c)
target_link_libraries(recurd_protocol PUBLIC recurd_descriptors PRIVATE deps::msgpack)

add_library(recurd_safetensors STATIC formats/safetensors.c)
target_link_libraries(recurd_safetensors PUBLIC recurd_descriptors deps::jansson)

add_library(recurd_state_file STATIC
  formats/cargo.c formats/state_format.c formats/state_snapshot.c formats/state_read.c formats/state_write.c)
target_link_libraries(recurd_state_file PUBLIC recurd_safetensors PRIVATE deps::xxhash)

add_library(recurd_presets STATIC models/preset.c models/preset_config.c)
target_link_libraries(recurd_presets PUBLIC recurd_descriptors deps::jansson)
