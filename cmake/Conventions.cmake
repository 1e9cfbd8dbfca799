# How recurd's own code is compiled, and where the results go.

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/protocol/include")

set(c_options
    -D_GNU_SOURCE
    -UNDEBUG # a broken invariant stops a release build too
    -Wall -Wextra -Wpedantic -Wshadow -Wundef -Wvla -Wformat=2 -Wwrite-strings -Wpointer-arith
    -Wstrict-prototypes -Wmissing-prototypes -Wconversion -Wno-sign-conversion
    -Wno-missing-field-initializers # a field that is left out has its default, zero
    -Werror=implicit-function-declaration)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  list(APPEND c_options -Wno-format-truncation) # messages are cut to their buffers on purpose
endif()
if(RECURD_WERROR)
  list(APPEND c_options -Werror)
endif()
if(RECURD_SANITIZE)
  list(APPEND c_options -O1 -g1 # line numbers are all that a report needs
       -fsanitize=${RECURD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${RECURD_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
add_link_options(LINKER:--as-needed)
