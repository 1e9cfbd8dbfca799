# How other projects find librecurd. Every path is relative to the file that holds it, so that the
# install tree can be moved.

include(CMakePackageConfigHelpers)

set_target_properties(librecurd PROPERTIES EXPORT_NAME recurd)
install(EXPORT recurd FILE recurdConfig.cmake NAMESPACE recurd:: DESTINATION lib/cmake/recurd)
write_basic_package_version_file(recurdConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/recurdConfigVersion.cmake" DESTINATION lib/cmake/recurd)

configure_file(cmake/recurd.pc.in recurd.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/recurd.pc" DESTINATION lib/pkgconfig)

# A wheel has no symbolic links, so each further name of the library would be a further copy.
if(SKBUILD)
  set_target_properties(librecurd PROPERTIES VERSION ${PROJECT_VERSION_MAJOR})
endif()
