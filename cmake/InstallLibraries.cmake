# Runs at install time: copies libraries into lib/recurd, and their licence texts into
# lib/recurd/licenses/LIBRARY. Bundle.cmake sets CMAKE_OBJDUMP and says what to copy.

cmake_policy(VERSION 3.24)

# Each of these sets `texts` if `library` came from its kind of source.

# `sources` holds NAME=FOLDER for each library that was built here; its file is libNAME*.
function(licences_from_source library prefix sources)
  cmake_path(GET library FILENAME file)
  cmake_path(IS_PREFIX prefix "${library}" built_here)
  foreach(source IN LISTS sources)
    string(REGEX MATCH "^([^=]+)=(.*)" source "${source}")
    set(folder "${CMAKE_MATCH_2}")
    if(built_here AND file MATCHES "^lib${CMAKE_MATCH_1}")
      file(GLOB texts "${folder}/LICEN[CS]E*" "${folder}/COPYING*" "${folder}/NOTICE*")
      set(texts "${texts}" PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# The texts are not in the environment, but in the package cache that its records point to.
function(licences_from_conda library)
  cmake_path(GET library FILENAME file)
  cmake_path(GET library PARENT_PATH folder)
  file(GLOB records "${folder}/../conda-meta/*.json")
  foreach(record IN LISTS records)
    file(READ "${record}" json)
    string(FIND "${json}" "\"lib/${file}\"" owned)
    if(owned GREATER -1)
      string(JSON package ERROR_VARIABLE unknown GET "${json}" extracted_package_dir)
      file(GLOB texts "${package}/info/licenses/*")
      set(texts "${texts}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# A copyright file only refers to the best-known licences, so those come too.
function(licences_from_debian library)
  string(REGEX REPLACE "^/usr/" "/" unmerged "${library}") # dpkg may know it by either path
  execute_process(COMMAND dpkg-query --search "${library}" "${unmerged}"
                  OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:, ]+" package "${owner}")
  set(texts "/usr/share/doc/${package}/copyright")
  if(NOT package OR NOT EXISTS "${texts}")
    return()
  endif()
  file(READ "${texts}" copyright)
  string(REGEX MATCHALL "/usr/share/common-licenses/[-+.A-Za-z0-9]*[A-Za-z0-9]" cited "${copyright}")
  if(cited)
    file(GLOB cited ${cited})
  endif()
  set(texts ${texts} ${cited} PARENT_SCOPE)
endfunction()

function(install_licences library name upstream_prefix upstream_sources)
  set(texts "")
  licences_from_source("${library}" "${upstream_prefix}" "${upstream_sources}")
  if(NOT texts)
    licences_from_conda("${library}")
  endif()
  if(NOT texts)
    licences_from_debian("${library}")
  endif()
  if(NOT texts)
    message(WARNING "No licence text was found for ${library}. Add it to "
                    "lib/recurd/licenses/${name} before passing this build on.")
  endif()
  foreach(text IN LISTS texts)
    file(REAL_PATH "${text}" text)
    file(INSTALL "${text}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib/recurd/licenses/${name}")
  endforeach()
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
endfunction()

function(install_libraries libraries upstream_prefix upstream_sources)
  file(REAL_PATH "${upstream_prefix}" upstream_prefix)
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${libraries} RESOLVED_DEPENDENCIES_VAR theirs
       PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
  foreach(library IN LISTS libraries theirs)
    file(REAL_PATH "${library}" library)
    execute_process(COMMAND "${CMAKE_OBJDUMP}" -p "${library}" OUTPUT_VARIABLE headers)
    if(headers MATCHES "SONAME +([^\n]+)")
      set(soname "${CMAKE_MATCH_1}")
      file(INSTALL "${library}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib/recurd"
           TYPE FILE RENAME "${soname}")
      string(REGEX REPLACE "\\.so.*" "" name "${soname}")
      install_licences("${library}" "${name}" "${upstream_prefix}" "${upstream_sources}")
    endif()
  endforeach()
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
endfunction()
