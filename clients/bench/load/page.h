/* The report of `recurd-bench load` as one HTML page, which loads nothing and runs no script. */
#ifndef CLIENTS_BENCH_LOAD_PAGE_H
#define CLIENTS_BENCH_LOAD_PAGE_H

#include <jansson.h>

/* `words` are the command line, up to a NULL. The caller checks the file for errors. */
void page_write(FILE *file, json_t *figures, char **words);

#endif
