add_library(recurd_test_tool STATIC tool.c)
target_link_libraries(recurd_test_tool PUBLIC recurd_test_support deps::jansson)
add_dependencies(recurd_test_tool recurd-bench recurd-cli)
recurd_add_test(test_cli SOURCES test_cli.c sample.c ../../clients/cli/file.c
                LIBRARIES recurd_test_tool librecurd recurd_reference recurd_safetensors)
recurd_add_test(test_cli_operators SOURCES test_cli_operators.c sample.c ../../clients/cli/file.c
                LIBRARIES recurd_test_tool librecurd recurd_reference recurd_safetensors)
recurd_add_test(test_bench_paths SOURCES test_bench_paths.c LIBRARIES recurd_test_tool recurd_bench)
recurd_add_test(test_bench_cache SOURCES test_bench_cache.c LIBRARIES recurd_test_tool)
recurd_add_test(test_bench_kernels SOURCES test_bench_kernels.c LIBRARIES recurd_test_tool m)
recurd_add_test(test_load ALONE SOURCES test_load.c LIBRARIES recurd_test_tool recurd_bench)
recurd_add_test(test_deferred SOURCES test_deferred.c batch_fixture.c LIBRARIES recurd_test_callers)

foreach(topic advance attached callers deaths drafts library lifecycle operators pages paths refusals repeats
              sequences shared transfers whole)
  recurd_add_test(test_${topic} SOURCES test_${topic}.c LIBRARIES recurd_test_callers)
endforeach()
add_dependencies(test_library example_stream)
