add_library(recurd_bench_cases STATIC kernels/case_file.c harness/csv.c)
target_link_libraries(recurd_bench_cases PUBLIC recurd_reference)

add_library(recurd_bench_trace STATIC load/trace/trace.c load/trace/trace_fields.c)
target_link_libraries(recurd_bench_trace PUBLIC recurd_bench_cases PRIVATE deps::jansson)

add_library(recurd_bench_load STATIC
  harness/socket_folder.c harness/visit.c
  load/agenda.c load/caller.c harness/connection.c load/echo.c load/inputs.c harness/latency.c load/measure.c
  load/overhead.c load/page.c load/plot.c load/kernel_only.c load/stage.c load/tables.c load/stats.c
  load/feed.c load/watch.c load/verifier.c)
target_link_libraries(recurd_bench_load
  PUBLIC librecurd recurd_bench_trace recurd_kernels recurd_reference deps::hdr_histogram deps::jansson
  PRIVATE deps::nng)

add_executable(recurd-bench harness/flag.c main.c load/command.c load/settings.c
  cache/ceiling.c cache/command.c cache/finding.c cache/fork.c cache/neighbours.c cache/restore.c
  cache/scale.c cache/fixture.c
  kernels/check.c kernels/command.c kernels/measure.c kernels/report.c kernels/settings.c
  kernels/timing.c kernels/workbench.c
  paths/command.c harness/own_daemon.c paths/routes.c paths/run.c paths/stage.c paths/survey.c)
target_link_libraries(recurd-bench PRIVATE recurd_bench_cases recurd_bench_load recurd_presets)
install(TARGETS recurd-bench)
install(FILES operators.csv prefill.csv
        scripts/compare_fla.py scripts/compare_model.py scripts/compare_operators.py scripts/compare_transformers.py
              scripts/fla_peer.py scripts/graph_timer.py scripts/operator_cases.py scripts/other_peers.py scripts/prefill_chart.py
              scripts/state_drift.py
        DESTINATION share/recurd)
