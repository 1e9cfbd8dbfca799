/* The report of `recurd-bench load` as lines and tables, for the terminal and the page alike. */
#ifndef CLIENTS_BENCH_LOAD_SUMMARY_H
#define CLIENTS_BENCH_LOAD_SUMMARY_H

#include "clients/bench/harness/report.h"

void summary_print_workload(const struct report *report);
void summary_print_overhead(const struct report *report);

#endif
