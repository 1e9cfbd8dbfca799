# The targets compile in every build, so that they keep up. With "fuzzer-no-link" among the
# sanitizers, as in `run`, they are linked to libFuzzer.
function(add_fuzzer name)
  if(RECURD_SANITIZE MATCHES "fuzzer-no-link")
    add_executable(fuzz_${name} fuzz_${name}.c)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT fuzz_${name}.c)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
endfunction()

add_fuzzer(config recurd_options)
add_fuzzer(request recurd_protocol)
add_fuzzer(state_file recurd_state_file)
add_fuzzer(trace recurd_bench_readers)

add_executable(write_seeds write_seeds.c)
target_link_libraries(write_seeds PRIVATE recurd_protocol recurd_state_file)
