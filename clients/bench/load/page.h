/* A report as one HTML page, which loads nothing and runs no script. */
#ifndef CLIENTS_BENCH_LOAD_PAGE_H
#define CLIENTS_BENCH_LOAD_PAGE_H

#include <jansson.h>

void page_write(FILE *page, const json_t *report, int argc, char **argv);

#endif
