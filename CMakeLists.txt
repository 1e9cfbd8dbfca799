cmake_minimum_required(VERSION 3.24)
project(recurd VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "A daemon that keeps the recurrent state of linear-attention models")

set(RECURD_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if nvcc is found), ON or OFF")
set_property(CACHE RECURD_CUDA PROPERTY STRINGS AUTO ON OFF)
set(RECURD_SANITIZE "" CACHE STRING "Sanitizers for the C code, such as address,undefined")
set(RECURD_DEPS_DIR "${PROJECT_SOURCE_DIR}/.deps/libraries" CACHE PATH
    "Where dependencies that the system lacks are installed")
option(RECURD_WERROR "Treat warnings in the C code as errors" OFF)
option(RECURD_TESTS "Build the tests" ON)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Toolchain)
include(Dependencies)
include(Conventions)
include(Bundle)
if(RECURD_TESTS)
  include(Testing)
endif()

foreach(folder protocol kernels kernels/reference cache server clients/c clients/cli clients/bench)
  if(EXISTS "${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt")
    add_subdirectory(${folder})
  endif()
endforeach()
if(RECURD_TESTS)
  add_subdirectory(tests)
endif()
