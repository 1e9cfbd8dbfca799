add_library(recurd_bench_cases STATIC kernels/case_file.c kernels/csv.c)
target_link_libraries(recurd_bench_cases PUBLIC recurd_reference)

add_executable(recurd-bench main.c
  kernels/check.c kernels/command.c kernels/measure.c kernels/report.c kernels/settings.c
  kernels/timing.c kernels/workbench.c)
target_link_libraries(recurd-bench PRIVATE recurd_bench_cases recurd_kernels deps::jansson)
install(TARGETS recurd-bench)
install(FILES prefill.csv compare_fla.py fla_peer.py DESTINATION share/recurd)
