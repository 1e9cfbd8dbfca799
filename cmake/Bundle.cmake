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
    set(libraries "@libraries@")
    file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${libraries} RESOLVED_DEPENDENCIES_VAR theirs
         PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
    foreach(library ${libraries} ${theirs})
      file(REAL_PATH "${library}" library)
      execute_process(COMMAND "@CMAKE_OBJDUMP@" -p "${library}" OUTPUT_VARIABLE headers)
      if(headers MATCHES "SONAME +([^\n]+)")
        file(INSTALL "${library}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib/recurd"
             TYPE FILE RENAME "${CMAKE_MATCH_1}")
      endif()
    endforeach()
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
