#include "clients/bench/harness/latency.h"

static const int64_t longest_ns = INT64_C(3600) * 1000000000;

static const struct {
    const char *name;
    double percentile;
} columns[] = {{"p50", 50}, {"p90", 90}, {"p99", 99}, {"p99.9", 99.9}, {"max", 100}};

enum {
    COLUMN_COUNT = sizeof columns / sizeof *columns
};

recurd_status latency_create(struct hdr_histogram **histogram, struct error *error)
{
    if (hdr_init(1, longest_ns, 3, histogram) != 0)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a histogram");
    return RECURD_OK;
}

void latency_destroy(struct hdr_histogram *histogram)
{
    if (histogram)
        hdr_close(histogram);
}

double latency_us(const struct hdr_histogram *histogram, double percentile)
{
    return (double)hdr_value_at_percentile(histogram, percentile) / 1e3;
}

json_t *latency_json(const struct hdr_histogram *histogram)
{
    json_t *percentiles = json_object();
    for (int i = 0; i < COLUMN_COUNT; i++)
        json_object_set_new(percentiles, columns[i].name,
                            json_real(latency_us(histogram, columns[i].percentile)));
    return percentiles;
}

void latency_print_headings(void)
{
    for (int i = 0; i < COLUMN_COUNT; i++)
        printf(" %7s us", columns[i].name);
    putchar('\n');
}

void latency_print(const json_t *percentiles)
{
    for (int i = 0; i < COLUMN_COUNT; i++)
        printf(" %10.1f", json_number_value(json_object_get(percentiles, columns[i].name)));
    putchar('\n');
}
