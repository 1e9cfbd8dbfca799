file(GLOB sources CONFIGURE_DEPENDS *.c advance/*.c cache/*.c connection/*.c kernels/*.c transfer/*.c)
add_library(librecurd SHARED ${sources})
set_target_properties(librecurd PROPERTIES
  OUTPUT_NAME recurd VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(librecurd PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_definitions(librecurd PRIVATE RECURD_VERSION="${PROJECT_VERSION}")
target_link_libraries(librecurd PRIVATE
  recurd_backward recurd_kernels recurd_presets recurd_protocol recurd_state_file deps::nng Threads::Threads)
target_link_options(librecurd PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS librecurd EXPORT recurd INCLUDES DESTINATION include)
install(DIRECTORY include/ "${PROJECT_SOURCE_DIR}/protocol/include/" TYPE INCLUDE)

# Python binds the library by the headers beside it, so the build tree has them as an install does.
add_custom_command(TARGET librecurd POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy_directory
  "${CMAKE_CURRENT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/protocol/include"
  "${PROJECT_BINARY_DIR}/include")

add_executable(example_stream examples/stream.c)
target_link_libraries(example_stream PRIVATE librecurd)
install(TARGETS example_stream COMPONENT tests EXCLUDE_FROM_ALL)
