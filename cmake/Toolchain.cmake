# Compilers and the build type: what recurd shares with dependencies that are built from source.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug" FORCE)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

string(TOUPPER "${RECURD_CUDA}" cuda_choice)
if(cuda_choice STREQUAL "AUTO")
  # The toolkit's installer does not put nvcc on the PATH.
  if(NOT DEFINED ENV{CUDACXX})
    find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
                 PATH_SUFFIXES bin)
  endif()
  if(CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(RECURD_WITH_CUDA ON)
  else()
    set(RECURD_WITH_CUDA OFF)
  endif()
elseif(cuda_choice MATCHES "^(ON|YES|TRUE|1)$")
  set(RECURD_WITH_CUDA ON)
elseif(cuda_choice MATCHES "^(OFF|NO|FALSE|0)$")
  set(RECURD_WITH_CUDA OFF)
else()
  message(FATAL_ERROR "RECURD_CUDA is \"${RECURD_CUDA}\", but must be AUTO, ON or OFF")
endif()

if(RECURD_WITH_CUDA)
  enable_language(CUDA)
  message(STATUS "Back ends: CPU, and CUDA ${CMAKE_CUDA_COMPILER_VERSION}")
else()
  message(STATUS "Back ends: CPU only")
endif()

set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
