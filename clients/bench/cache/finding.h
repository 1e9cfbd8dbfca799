/* A measured figure beside the one that it is judged by, and the times that they come from. */
#ifndef CLIENTS_BENCH_CACHE_FINDING_H
#define CLIENTS_BENCH_CACHE_FINDING_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    SAMPLES_MOST = 4096
};

struct samples {
    int32_t count;
    int64_t started_ns;
    double us[SAMPLES_MOST];
};

void samples_start(struct samples *samples);
void samples_stop(struct samples *samples);
double samples_median_us(struct samples *samples);

struct finding {
    const char *name;
    const char *unit;
    double measured;
    const char *reference_name;
    double reference;
    double goal; /* for the ratio of the two */
    bool at_least;
};

struct findings {
    json_t *list;
    bool print; /* each as a line of a table, as it comes */
};

void findings_add(struct findings *findings, struct finding finding);

#endif
