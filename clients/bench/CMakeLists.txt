add_library(recurd_bench_cases STATIC kernels/case_file.c kernels/csv.c)
target_link_libraries(recurd_bench_cases PUBLIC recurd_reference)

add_library(recurd_bench_trace STATIC load/trace.c load/trace_fields.c)
target_link_libraries(recurd_bench_trace PUBLIC recurd_bench_cases PRIVATE deps::jansson)

add_library(recurd_bench_load STATIC
  socket_folder.c visit.c
  load/agenda.c load/caller.c load/conduit.c load/echo.c load/inputs.c load/latency.c load/measure.c
  load/overhead.c load/page.c load/plot.c load/solo.c load/stage.c load/tables.c load/tally.c
  load/feed.c load/watch.c load/witness.c)
target_link_libraries(recurd_bench_load
  PUBLIC librecurd recurd_bench_trace recurd_kernels recurd_reference deps::hdr_histogram deps::jansson
  PRIVATE deps::nng)

add_executable(recurd-bench flag.c main.c load/command.c load/settings.c
  cache/ceiling.c cache/command.c cache/finding.c cache/fork.c cache/neighbours.c cache/restore.c
  cache/scale.c cache/site.c
  kernels/check.c kernels/command.c kernels/measure.c kernels/report.c kernels/settings.c
  kernels/timing.c kernels/workbench.c
  paths/command.c paths/own_daemon.c paths/routes.c paths/run.c paths/stage.c paths/survey.c)
target_link_libraries(recurd-bench PRIVATE recurd_bench_cases recurd_bench_load recurd_presets)
install(TARGETS recurd-bench)
install(FILES operators.csv prefill.csv
        compare_fla.py compare_model.py compare_operators.py compare_transformers.py
              fla_peer.py graph_timer.py operator_cases.py other_peers.py prefill_chart.py
              state_drift.py
        DESTINATION share/recurd)
