# Test programs are built, and installed, beside the programs that they test. The install component
# "tests" brings its own list, so `ctest --test-dir PREFIX/share/recurd/tests` runs them there.

enable_testing()

set(RECURD_INSTALLED_TESTS "${PROJECT_BINARY_DIR}/installed-tests/CTestTestfile.cmake")
file(WRITE "${RECURD_INSTALLED_TESTS}" "")
install(FILES "${RECURD_INSTALLED_TESTS}" DESTINATION share/recurd/tests
        COMPONENT tests EXCLUDE_FROM_ALL)

# recurd_add_test(NAME [ALONE] SOURCES file... [LIBRARIES target...] [TIMEOUT seconds])
#
# Tests run in parallel, except those that are ALONE because they need every core.
function(recurd_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "ALONE" "TIMEOUT" "SOURCES;LIBRARIES")
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 300)
  endif()
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} deps::cmocka)
  # cmocka 2 deprecates assertions that 1.1, which systems still ship, has no substitute for.
  # Its releases differ in how they spell the switch.
  target_compile_definitions(${name} PRIVATE
    CMOCKA_DISABLE_DEPRECATION_WARNINGS CMOCKA_DISABLE_DEPRECTATION_WARNINGS)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT ${test_TIMEOUT} RUN_SERIAL ${test_ALONE})

  install(TARGETS ${name} COMPONENT tests EXCLUDE_FROM_ALL)
  file(APPEND "${RECURD_INSTALLED_TESTS}"
       "add_test(${name} ../../../bin/${name})\n"
       "set_tests_properties(${name} PROPERTIES TIMEOUT ${test_TIMEOUT} RUN_SERIAL ${test_ALONE})\n")
endfunction()
