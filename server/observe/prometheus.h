/*
 * Metrics in Prometheus's text format. Names and label values are the daemon's own words, never a
 * caller's, so nothing needs escaping.
 */
#ifndef SERVER_OBSERVE_PROMETHEUS_H
#define SERVER_OBSERVE_PROMETHEUS_H

#include "server/observe/histogram.h"

#include <stdio.h>

struct exposition {
    FILE *out;
    char family[96]; /* the current one's whole name */
};

/* Begins a family. `name` gets the prefix "recurd_", and is a counter's if it ends in "_total". */
void exposition_family(struct exposition *page, const char *name, const char *help);

/* `label` may be NULL. */
void exposition_sample(struct exposition *page, const char *label, const char *label_value,
                       double value);

/* A family with one sample. */
void exposition_single(struct exposition *page, const char *name, double value, const char *help);

/* A name that ends in "_seconds" is of times. Others are shown up to the bound `most`. */
void exposition_histogram_family(struct exposition *page, const char *name, const char *help);
void exposition_histogram(struct exposition *page, const char *lane,
                          const struct histogram *histogram, int64_t most);

#endif
