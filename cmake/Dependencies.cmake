# Defines deps::NAME for each library below, from the first source that can supply it:
#
#   1. the system, or an earlier run's conda environment, if that version is new enough;
#   2. conda-forge, installed under RECURD_DEPS_DIR by micromamba, mamba or conda;
#   3. the pinned upstream release, built here as a static library.
#
# RECURD_DEP_FILES lists the libraries that came from 1 and 2, for the install tree.

include(FetchContent)

# ACCEPT is a preprocessor condition on HEADER. TARGET and OPTIONS belong to the upstream build.
macro(declare_dependency name)
  cmake_parse_arguments(dep_${name} "" "HEADER;ACCEPT;CONDA;GITHUB;GIT;TAG;SUBDIR;TARGET"
                        "LIBRARY;OPTIONS" ${ARGN})
  list(APPEND dependencies ${name})
endmacro()

# Before 1.6, nng stops accepting for good once a peer closes before the handshake.
declare_dependency(nng HEADER nng/nng.h LIBRARY nng
  ACCEPT "NNG_MAJOR_VERSION == 1 && NNG_MINOR_VERSION >= 6"
  CONDA "nng=1.11" GITHUB nanomsg/nng TAG v1.11 TARGET nng
  OPTIONS NNG_TESTS=OFF NNG_TOOLS=OFF NNG_ENABLE_NNGCAT=OFF)
declare_dependency(uv HEADER uv/version.h LIBRARY uv
  ACCEPT "UV_VERSION_MAJOR == 1 && UV_VERSION_MINOR >= 44"
  CONDA "libuv>=1.44,<2" GITHUB libuv/libuv TAG v1.48.0 TARGET uv_a
  OPTIONS LIBUV_BUILD_SHARED=OFF LIBUV_BUILD_TESTS=OFF)
declare_dependency(msgpack HEADER msgpack.h LIBRARY msgpack-c msgpackc
  ACCEPT "MSGPACK_VERSION_MAJOR >= 4"
  CONDA "msgpack-c=6" GITHUB msgpack/msgpack-c TAG c-6.1.0 TARGET msgpack-c
  OPTIONS MSGPACK_BUILD_TESTS=OFF MSGPACK_BUILD_EXAMPLES=OFF)
declare_dependency(jansson HEADER jansson.h LIBRARY jansson
  ACCEPT "JANSSON_VERSION_HEX >= 0x020d00"
  CONDA "jansson>=2.13,<3" GITHUB akheron/jansson TAG v2.14.1 TARGET jansson
  OPTIONS JANSSON_BUILD_DOCS=OFF JANSSON_EXAMPLES=OFF JANSSON_WITHOUT_TESTS=ON)
declare_dependency(xxhash HEADER xxhash.h LIBRARY xxhash
  ACCEPT "XXH_VERSION_NUMBER >= 800"
  CONDA "xxhash>=0.8" GITHUB Cyan4973/xxHash TAG v0.8.3 SUBDIR cmake_unofficial TARGET xxhash
  OPTIONS XXHASH_BUILD_XXHSUM=OFF)
declare_dependency(hdr_histogram HEADER hdr/hdr_histogram.h LIBRARY hdr_histogram ACCEPT 1
  CONDA "hdrhistogram-c=0.11" GITHUB HdrHistogram/HdrHistogram_c TAG 0.11.8
  TARGET hdr_histogram_static
  OPTIONS HDR_HISTOGRAM_BUILD_PROGRAMS=OFF HDR_HISTOGRAM_BUILD_SHARED=OFF HDR_LOG_REQUIRED=DISABLED)
if(RECURD_TESTS)
  declare_dependency(cmocka HEADER cmocka.h LIBRARY cmocka ACCEPT 1
    CONDA "cmocka>=1.1.5" GIT https://gitlab.com/cmocka/cmocka.git TAG cmocka-1.1.8 TARGET cmocka
    OPTIONS WITH_EXAMPLES=OFF UNIT_TESTING=OFF)
endif()

# Defines deps::NAME if find_path and find_library, given ARGN, turn up an acceptable version.
function(find_dependency_in name)
  find_path(headers ${dep_${name}_HEADER} NO_CACHE PATH_SUFFIXES include ${ARGN})
  find_library(library NAMES ${dep_${name}_LIBRARY} NO_CACHE PATH_SUFFIXES lib ${ARGN})
  if(NOT headers OR NOT library)
    return()
  endif()

  set(probe "${PROJECT_BINARY_DIR}/CMakeFiles/probe_${name}.c")
  file(WRITE "${probe}"
       "#include <${dep_${name}_HEADER}>\n#if !(${dep_${name}_ACCEPT})\n#error\n#endif\n")
  execute_process(COMMAND "${CMAKE_C_COMPILER}" -E -isystem "${headers}" "${probe}"
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
  if(refused)
    message(STATUS "${name}: passing over ${library}, which fails ${dep_${name}_ACCEPT}")
    return()
  endif()

  add_library(deps::${name} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(deps::${name} PROPERTIES
    IMPORTED_LOCATION "${library}" INTERFACE_INCLUDE_DIRECTORIES "${headers}")
  set(RECURD_DEP_FILES ${RECURD_DEP_FILES} "${library}" PARENT_SCOPE)
  message(STATUS "${name}: ${library}")
endfunction()

# Leaves in `dependencies` those that are still missing. Our own folder comes first, because its
# headers hide the system's from any target that uses one library from there.
macro(find_dependencies)
  foreach(name ${dependencies})
    find_dependency_in(${name} PATHS "${RECURD_DEPS_DIR}" NO_DEFAULT_PATH)
    if(NOT TARGET deps::${name})
      find_dependency_in(${name})
    endif()
    if(TARGET deps::${name})
      list(REMOVE_ITEM dependencies ${name})
    endif()
  endforeach()
endmacro()

function(install_from_conda_forge)
  set(verb create)
  if(EXISTS "${RECURD_DEPS_DIR}/conda-meta")
    set(verb install)
  endif()
  foreach(name ${dependencies})
    list(APPEND packages "${dep_${name}_CONDA}")
  endforeach()
  list(JOIN dependencies ", " names)
  message(STATUS "Installing ${names} from conda-forge into ${RECURD_DEPS_DIR}")
  execute_process(COMMAND "${RECURD_CONDA}" ${verb} --yes --quiet --prefix "${RECURD_DEPS_DIR}"
                          --override-channels --channel conda-forge ${packages}
                  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log TIMEOUT 900)
  if(failed)
    message(WARNING "${RECURD_CONDA} failed, so ${names} will be built from source:\n${log}")
  endif()
endfunction()

function(build_dependency name)
  set(repository "${dep_${name}_GIT}")
  if(NOT repository)
    set(repository "https://github.com/${dep_${name}_GITHUB}.git")
  endif()
  message(STATUS "${name}: building ${dep_${name}_TAG} of ${repository}")

  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # the variables below override upstream's options
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  set(BUILD_SHARED_LIBS OFF)
  foreach(option ${dep_${name}_OPTIONS})
    string(REGEX MATCH "^([^=]+)=(.*)$" _ "${option}")
    set(${CMAKE_MATCH_1} "${CMAKE_MATCH_2}" CACHE INTERNAL "")
  endforeach()

  # A SOURCE_SUBDIR that does not exist only downloads, so that upstream's install rules stay out.
  FetchContent_Declare(${name} GIT_REPOSITORY "${repository}" GIT_TAG "${dep_${name}_TAG}"
                       GIT_SHALLOW ON SOURCE_SUBDIR download-only)
  FetchContent_MakeAvailable(${name})
  set(source "${${name}_SOURCE_DIR}")
  set(binary "${${name}_BINARY_DIR}")
  add_subdirectory("${source}/${dep_${name}_SUBDIR}" "${binary}" EXCLUDE_FROM_ALL)

  add_library(deps::${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(deps::${name} INTERFACE ${dep_${name}_TARGET})
  foreach(headers "${source}/include" "${binary}/include")
    if(EXISTS "${headers}")
      target_include_directories(deps::${name} INTERFACE "${headers}")
    endif()
  endforeach()
endfunction()

find_dependencies()
if(dependencies)
  find_program(RECURD_CONDA NAMES micromamba mamba conda
               DOC "The program that installs from conda-forge, or OFF")
  if(RECURD_CONDA)
    install_from_conda_forge()
    find_dependencies()
  endif()
endif()
foreach(name ${dependencies})
  build_dependency(${name})
endforeach()
