add_library(librecurd SHARED
  advance.c buffer.c call.c client.c link.c model.c outline.c preset.c sequence.c sized.c split.c state.c
  tether.c)
set_target_properties(librecurd PROPERTIES
  OUTPUT_NAME recurd VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(librecurd PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_definitions(librecurd PRIVATE RECURD_VERSION="${PROJECT_VERSION}")
target_link_libraries(librecurd PRIVATE recurd_presets recurd_protocol deps::nng Threads::Threads)
target_link_options(librecurd PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS librecurd EXPORT recurd INCLUDES DESTINATION include)
install(DIRECTORY include/ "${PROJECT_SOURCE_DIR}/protocol/include/" TYPE INCLUDE)

# The calls on whole sequences.
target_sources(librecurd PRIVATE
  cargo.c checkpoint.c commit.c epoch.c export.c parcel.c tier.c whole.c)
target_link_libraries(librecurd PRIVATE recurd_state_file)

# The kernels that run in the caller's process.
target_sources(librecurd PRIVATE attached_launch.c attachment.c devices.c key_update.c launch.c lease.c ops.c)
target_link_libraries(librecurd PRIVATE recurd_kernels)

target_sources(librecurd PRIVATE credentials.c metrics.c)

add_executable(example_stream examples/stream.c)
target_link_libraries(example_stream PRIVATE librecurd)
install(TARGETS example_stream COMPONENT tests EXCLUDE_FROM_ALL)
