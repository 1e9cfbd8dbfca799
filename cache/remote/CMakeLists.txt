add_library(recurd_store STATIC
  erase.c head.c s3/http.c label.c notes.c pages.c pending.c prefixes.c stored_json.c s3/s3.c s3/address.c s3/attempt.c s3/keys.c s3/list.c
  s3/request.c s3/transfer.c sequences.c store.c store_io.c sweep.c s3/xml.c)
target_link_libraries(recurd_store
  PUBLIC recurd_descriptors PRIVATE recurd_settings deps::crypto deps::curl deps::expat deps::jansson deps::uv deps::xxhash)
