add_library(recurd_store STATIC
  http.c label.c notes.c prefixes.c record.c s3.c s3_address.c s3_attempt.c s3_keys.c s3_list.c
  s3_request.c s3_transfer.c sequences.c store.c sweep.c xml.c)
target_link_libraries(recurd_store
  PUBLIC recurd_descriptors PRIVATE deps::curl deps::expat deps::jansson deps::uv deps::xxhash)
