# Defines deps::NAME for each library below, from the first source that can supply it:
#
#   1. the system, or an earlier run's conda environment, if that version is new enough;
#   2. conda-forge, installed under RECURD_DEPS_DIR by micromamba, mamba or conda;
#   3. the pinned upstream release, built and installed in the build folder.
#
# RECURD_DEP_FILES lists the libraries' files, for the install tree, and RECURD_DEP_SOURCES has
# NAME=FOLDER for those that were built here.

include(FetchContent)
set(upstream_prefix "${PROJECT_BINARY_DIR}/upstream")

# ACCEPT is a preprocessor condition on HEADER. The rest, from GIT on, is for the upstream build.
# A library without GIT is optional: if the first two sources lack it, there is no deps::NAME.
macro(declare_dependency name)
  cmake_parse_arguments(dep_${name} "" "HEADER;ACCEPT;CONDA;GIT;COMMIT;SUBDIR"
                        "LIBRARY;OPTIONS" ${ARGN})
  list(APPEND dependencies ${name})
endmacro()

# Before 1.6, nng stops accepting for good once a peer closes before the handshake.
declare_dependency(nng HEADER nng/nng.h LIBRARY nng
  ACCEPT "NNG_MAJOR_VERSION == 1 && NNG_MINOR_VERSION >= 6" CONDA "nng=1.11"
  GIT https://github.com/nanomsg/nng.git
  COMMIT 84aa701f42968bf536141a24e826da66963b571a # 1.11
  OPTIONS NNG_TESTS=OFF NNG_TOOLS=OFF NNG_ENABLE_NNGCAT=OFF NNG_ENABLE_TLS=ON NNG_TLS_ENGINE=none)
declare_dependency(uv HEADER uv/version.h LIBRARY uv
  ACCEPT "UV_VERSION_MAJOR == 1 && UV_VERSION_MINOR >= 44" CONDA "libuv>=1.44,<2"
  GIT https://github.com/libuv/libuv.git
  COMMIT 1cfa32ff59c076ffb6ed735bbc8c18361558661f # 1.52.1
  OPTIONS LIBUV_BUILD_TESTS=OFF)
declare_dependency(msgpack HEADER msgpack.h LIBRARY msgpack-c msgpackc
  ACCEPT "MSGPACK_VERSION_MAJOR >= 4" CONDA "msgpack-c=6"
  GIT https://github.com/msgpack/msgpack-c.git
  COMMIT 8160ede5e20fd3019a77eea46d9c72cf6163f802 # 6.0.0
  OPTIONS MSGPACK_BUILD_TESTS=OFF MSGPACK_BUILD_EXAMPLES=OFF)
declare_dependency(jansson HEADER jansson.h LIBRARY jansson
  ACCEPT "JANSSON_VERSION_HEX >= 0x020e00" CONDA "jansson>=2.14,<3"
  GIT https://github.com/akheron/jansson.git
  COMMIT ed5cae4ed0621ef409510f94270c9f8f263736d0 # 2.14.1
  OPTIONS JANSSON_BUILD_DOCS=OFF JANSSON_EXAMPLES=OFF JANSSON_WITHOUT_TESTS=ON
          JANSSON_BUILD_SHARED_LIBS=ON)
declare_dependency(xxhash HEADER xxhash.h LIBRARY xxhash
  ACCEPT "XXH_VERSION_NUMBER >= 800" CONDA "xxhash>=0.8"
  GIT https://github.com/Cyan4973/xxHash.git
  COMMIT bbb27a5efb85b92a0486cf361a8635715a53f6ba # 0.8.2
  SUBDIR cmake_unofficial OPTIONS XXHASH_BUILD_XXHSUM=OFF)
declare_dependency(hdr_histogram HEADER hdr/hdr_histogram.h LIBRARY hdr_histogram
  ACCEPT 1 CONDA "hdrhistogram-c=0.11"
  GIT https://github.com/HdrHistogram/HdrHistogram_c.git
  COMMIT be60a9987ee48d0abf0d7b6a175bad8d6c1585d1 # 0.11.9
  OPTIONS HDR_HISTOGRAM_BUILD_PROGRAMS=OFF HDR_HISTOGRAM_BUILD_STATIC=OFF HDR_HISTOGRAM_INSTALL_STATIC=OFF
          HDR_LOG_REQUIRED=DISABLED)
declare_dependency(event HEADER event2/http.h LIBRARY event
  ACCEPT "EVENT__NUMERIC_VERSION >= 0x02010800" CONDA "libevent=2.1"
  GIT https://github.com/libevent/libevent.git
  COMMIT 5df3037d10556bfcb675bc73e516978b75fc7bc7 # 2.1.12
  OPTIONS EVENT__DISABLE_OPENSSL=ON EVENT__DISABLE_TESTS=ON EVENT__DISABLE_REGRESS=ON
          EVENT__DISABLE_SAMPLES=ON EVENT__DISABLE_BENCHMARK=ON EVENT__LIBRARY_TYPE=SHARED)
# For serving TLS, and for the checksums of uploads.
foreach(part ssl crypto)
  declare_dependency(${part} HEADER openssl/ssl.h LIBRARY ${part}
    ACCEPT "OPENSSL_VERSION_MAJOR >= 3" CONDA "openssl=3")
endforeach()
# Older releases sign some S3 requests wrongly.
declare_dependency(curl HEADER curl/curlver.h LIBRARY curl
  ACCEPT "LIBCURL_VERSION_NUM >= 0x080500" CONDA "libcurl>=8.5,<9"
  GIT https://github.com/curl/curl.git
  COMMIT 400fffa90f30c7a2dc762fa33009d24851bd2016 # 8.17.0
  OPTIONS HTTP_ONLY=ON BUILD_CURL_EXE=OFF BUILD_EXAMPLES=OFF BUILD_TESTING=OFF
          BUILD_LIBCURL_DOCS=OFF BUILD_MISC_DOCS=OFF CURL_USE_LIBPSL=OFF)
declare_dependency(expat HEADER expat.h LIBRARY expat
  ACCEPT "XML_MAJOR_VERSION == 2 && XML_MINOR_VERSION >= 4" CONDA "expat>=2.5,<3"
  GIT https://github.com/libexpat/libexpat.git
  COMMIT 92810461043fce37e70079b37ab1f04490a8f039 # 2.8.3
  SUBDIR expat OPTIONS EXPAT_BUILD_DOCS=OFF EXPAT_BUILD_EXAMPLES=OFF EXPAT_BUILD_TESTS=OFF
                       EXPAT_BUILD_TOOLS=OFF)
if(RECURD_TESTS)
  declare_dependency(cmocka HEADER cmocka.h LIBRARY cmocka
    ACCEPT 1 CONDA "cmocka>=1.1.5"
    GIT https://gitlab.com/cmocka/cmocka.git
    COMMIT f5e2cd77c88d9f792562888d2b70c5a396bfbf7a # 1.1.5
    OPTIONS WITH_EXAMPLES=OFF UNIT_TESTING=OFF)
endif()

# Sets NAME_library and NAME_headers if find_path and find_library, given ARGN, turn up an
# acceptable version.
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

  set(${name}_library "${library}" PARENT_SCOPE)
  set(${name}_headers "${headers}" PARENT_SCOPE)
endfunction()

# Lists in `missing` those that it cannot find. Our own folders come first, as their headers do when
# compiling. Each call looks for all again: conda's libcurl brings an OpenSSL that it cannot do
# without, and that must then replace the system's.
macro(find_dependencies)
  set(missing)
  foreach(name ${dependencies})
    unset(${name}_library)
    find_dependency_in(${name} PATHS "${RECURD_DEPS_DIR}" "${upstream_prefix}" NO_DEFAULT_PATH)
    if(NOT ${name}_library)
      find_dependency_in(${name})
    endif()
    if(NOT ${name}_library)
      list(APPEND missing ${name})
    endif()
  endforeach()
endmacro()

function(install_from_conda_forge)
  set(verb create)
  if(EXISTS "${RECURD_DEPS_DIR}/conda-meta")
    set(verb install)
  endif()
  foreach(name ${missing})
    list(APPEND packages "${dep_${name}_CONDA}")
  endforeach()
  list(JOIN missing ", " names)
  message(STATUS "Installing ${names} from conda-forge into ${RECURD_DEPS_DIR}")
  execute_process(COMMAND "${RECURD_CONDA}" ${verb} --yes --quiet --prefix "${RECURD_DEPS_DIR}"
                          --override-channels --channel conda-forge ${packages}
                  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log TIMEOUT 900)
  if(failed)
    message(WARNING "${RECURD_CONDA} failed, so ${names} will be built from source:\n${log}")
  endif()
endfunction()

function(run_cmake_quietly)
  execute_process(COMMAND "${CMAKE_COMMAND}" ${ARGN}
                  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    message(FATAL_ERROR "${log}")
  endif()
endfunction()

# Each is a build of its own, since their targets and options would collide in ours.
function(build_from_upstream name)
  message(STATUS "Building ${name} from ${dep_${name}_GIT}")
  FetchContent_Declare(${name} GIT_REPOSITORY "${dep_${name}_GIT}" GIT_TAG "${dep_${name}_COMMIT}"
                       GIT_SUBMODULES "" SOURCE_SUBDIR none-so-that-this-only-downloads)
  FetchContent_MakeAvailable(${name})

  set(options ${dep_${name}_OPTIONS} BUILD_SHARED_LIBS=ON CMAKE_BUILD_TYPE=Release
      "CMAKE_C_COMPILER=${CMAKE_C_COMPILER}" CMAKE_POLICY_VERSION_MINIMUM=3.5
      "CMAKE_INSTALL_PREFIX=${upstream_prefix}" CMAKE_INSTALL_LIBDIR:STRING=lib)
  list(TRANSFORM options PREPEND -D)
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  run_cmake_quietly(-S "${${name}_SOURCE_DIR}/${dep_${name}_SUBDIR}" -B "${${name}_BINARY_DIR}"
                    -G "${CMAKE_GENERATOR}" ${options})
  run_cmake_quietly(--build "${${name}_BINARY_DIR}" --parallel ${cores} --target install)
  # Cached, since later runs find the library and do not come here.
  set(RECURD_DEP_SOURCES ${RECURD_DEP_SOURCES} "${name}=${${name}_SOURCE_DIR}" CACHE INTERNAL "")
endfunction()

find_dependencies()
find_program(RECURD_CONDA NAMES micromamba mamba conda
             DOC "The program that installs from conda-forge, or OFF")
if(missing AND RECURD_CONDA)
  install_from_conda_forge()
  find_dependencies()
endif()
foreach(name ${missing})
  if(dep_${name}_GIT)
    build_from_upstream(${name})
  else()
    message(FATAL_ERROR "${name} was not found. Install OpenSSL 3 with its headers (libssl-dev), or "
                        "micromamba, which fetches it")
  endif()
endforeach()
find_dependencies()
if(missing)
  message(FATAL_ERROR "These libraries were built, but cannot be found: ${missing}")
endif()

foreach(name ${dependencies})
  add_library(deps::${name} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(deps::${name} PROPERTIES
    IMPORTED_LOCATION "${${name}_library}" INTERFACE_INCLUDE_DIRECTORIES "${${name}_headers}")
  list(APPEND RECURD_DEP_FILES "${${name}_library}")
  message(STATUS "${name}: ${${name}_library}")
endforeach()

# Ours go first, or a system folder that supplies one library could supply an outdated other too.
foreach(prefix "${RECURD_DEPS_DIR}" "${upstream_prefix}")
  if(EXISTS "${prefix}/include")
    include_directories(SYSTEM "${prefix}/include")
    list(APPEND CMAKE_BUILD_RPATH "${prefix}/lib")
  endif()
endforeach()
