/*
 * The report of `recurd-bench kernels`: a row for each case, held against its floor and its peers.
 * Tables grow row by row, one for the prefills and one for the decodes. Nothing here fails.
 */
#ifndef CLIENTS_BENCH_KERNELS_RESULTS_H
#define CLIENTS_BENCH_KERNELS_RESULTS_H

#include "clients/bench/harness/report.h"
#include "clients/bench/kernels/settings.h"

/* Appends a row that describes the case to the report's "cases", and returns it. */
json_t *results_add_case(const struct report *report, const struct case_list *list,
                         const struct bench_case *added);

/* Adds the figures that follow from a row's measured ones, and prints the row. */
void results_finish_case(const struct report *report, const struct kernel_settings *settings,
                         const struct bench_case *finished, json_t *row);

/* Adds and prints the mean and the least speedup over each peer. */
void results_summarise(const struct report *report, const struct case_list *list);

#endif
