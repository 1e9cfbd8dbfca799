/*
 * Metrics in Prometheus's text format. Names and label values are the daemon's own words, never a
 * caller's, so nothing needs escaping.
 */
#ifndef SERVER_OBSERVE_PROMETHEUS_H
#define SERVER_OBSERVE_PROMETHEUS_H

#include "server/observe/histogram.h"

#include <stdio.h>

struct prometheus {
    FILE *out;
    char family[96]; /* the current one's whole name */
};

/* Begins a family. `name` gets the prefix "recurd_", and is a counter's if it ends in "_total". */
void prometheus_family(struct prometheus *page, const char *name, const char *help);

/* `label` may be NULL. */
void prometheus_sample(struct prometheus *page, const char *label, const char *label_value,
                       double value);

/* A family with one sample. */
void prometheus_single(struct prometheus *page, const char *name, double value, const char *help);

/* A name that ends in "_seconds" is of times. Others are shown up to the bound `most`. */
void prometheus_histogram_family(struct prometheus *page, const char *name, const char *help);
void prometheus_histogram(struct prometheus *page, const char *lane,
                          const struct histogram *histogram, int64_t most);

#endif
