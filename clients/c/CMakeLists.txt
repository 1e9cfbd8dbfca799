add_library(librecurd SHARED
  advance/advance.c connection/buffer.c advance/call.c client.c connection/link.c model.c advance/outline.c preset.c sequence.c sized.c advance/split.c state.c
  connection/tether.c)
set_target_properties(librecurd PROPERTIES
  OUTPUT_NAME recurd VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(librecurd PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_definitions(librecurd PRIVATE RECURD_VERSION="${PROJECT_VERSION}")
target_link_libraries(librecurd PRIVATE recurd_presets recurd_protocol deps::nng Threads::Threads)
target_link_options(librecurd PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS librecurd EXPORT recurd INCLUDES DESTINATION include)
install(DIRECTORY include/ "${PROJECT_SOURCE_DIR}/protocol/include/" TYPE INCLUDE)

# Python binds the library by the headers beside it, so the build tree has them as an install does.
add_custom_command(TARGET librecurd POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy_directory
  "${CMAKE_CURRENT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/protocol/include"
  "${PROJECT_BINARY_DIR}/include")

# The calls on whole sequences.
target_sources(librecurd PRIVATE
  cache/cargo.c cache/checkpoint.c advance/commit.c cache/epoch.c cache/export.c connection/parcel.c cache/tier.c cache/whole.c)
target_link_libraries(librecurd PRIVATE recurd_state_file)

# The kernels that run in the caller's process.
target_sources(librecurd PRIVATE kernels/attached_launch.c kernels/attachment.c kernels/caller_pool.c kernels/describe.c kernels/devices.c kernels/key_update.c kernels/launch.c kernels/lease.c kernels/ops.c)
target_link_libraries(librecurd PRIVATE recurd_kernels)

target_sources(librecurd PRIVATE connection/credentials.c metrics.c)

add_executable(example_stream examples/stream.c)
target_link_libraries(example_stream PRIVATE librecurd)
install(TARGETS example_stream COMPONENT tests EXCLUDE_FROM_ALL)
