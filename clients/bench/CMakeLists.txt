# The readers of case files and traces stand apart, so that their tests and fuzzers need no daemon.
add_library(recurd_bench_readers STATIC
  harness/csv.c kernels/case_file.c load/trace.c load/trace_time.c)
target_link_libraries(recurd_bench_readers PUBLIC recurd_reference deps::jansson)

add_library(recurd_bench STATIC
  harness/connection.c harness/daemon_process.c harness/folder.c harness/inputs.c harness/program.c
  harness/queue.c harness/report.c harness/session.c harness/subcommand.c harness/timing.c
  harness/verifier.c
  cache/command.c cache/fork.c cache/neighbours.c cache/restore.c cache/scale.c cache/trial.c
  kernels/check.c kernels/command.c kernels/measure.c kernels/results.c kernels/settings.c
  kernels/tensors.c
  load/caller.c load/command.c load/echo.c load/kv.c load/overhead.c load/page.c load/paths.c load/routes.c
  load/schedule.c load/settings.c load/stage.c load/stats.c load/summary.c load/workload.c)
target_link_libraries(recurd_bench
  PUBLIC librecurd recurd_bench_readers recurd_kernels recurd_presets recurd_settings
         deps::hdr_histogram
  PRIVATE deps::nng)

add_executable(recurd-bench main.c)
target_link_libraries(recurd-bench PRIVATE recurd_bench)
install(TARGETS recurd-bench)
install(FILES operators.csv prefill.csv DESTINATION share/recurd)
install(DIRECTORY scripts/ DESTINATION share/recurd FILES_MATCHING PATTERN *.py
        PATTERN __pycache__ EXCLUDE)
