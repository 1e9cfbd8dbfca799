# Makes the install tree run from anywhere: every shared library that it needs, apart from the C
# and C++ runtimes, is copied into lib/recurd and found there relative to the program.

set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../lib/recurd")
set(CMAKE_INSTALL_LIBDIR lib)
include(GNUInstallDirs)

# Unlike RUNPATH, RPATH also serves the libraries' own dependencies.
add_link_options(LINKER:--disable-new-dtags)

function(bundle_libraries libraries)
  list(FILTER libraries INCLUDE REGEX "\\.so$")
  string(CONFIGURE [[
    set(CMAKE_OBJDUMP "@CMAKE_OBJDUMP@")
    include("@CMAKE_CURRENT_FUNCTION_LIST_DIR@/InstallLibraries.cmake")
    install_libraries("@libraries@" "@upstream_prefix@" "@RECURD_DEP_SOURCES@")
  ]] script @ONLY)
  if(libraries)
    install(CODE "${script}" ${ARGN})
  endif()
endfunction()

set(for_programs ${RECURD_DEP_FILES})
set(for_tests ${RECURD_DEP_FILES})
list(FILTER for_programs EXCLUDE REGEX "libcmocka[^/]*$")
list(FILTER for_tests INCLUDE REGEX "libcmocka[^/]*$")
bundle_libraries("${for_programs}")
bundle_libraries("${for_tests}" COMPONENT tests EXCLUDE_FROM_ALL)
