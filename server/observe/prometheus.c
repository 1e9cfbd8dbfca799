#include "server/observe/prometheus.h"

#include <inttypes.h>
#include <stdbool.h>
#include <string.h>

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(strchr(text, '\0') - strlen(end), end) == 0;
}

static void begin(struct prometheus *page, const char *name, const char *type, const char *help)
{
    snprintf(page->family, sizeof page->family, "recurd_%s", name);
    fprintf(page->out, "# HELP %s %s\n# TYPE %s %s\n", page->family, help, page->family, type);
}

void prometheus_family(struct prometheus *page, const char *name, const char *help)
{
    begin(page, name, ends_with(name, "_total") ? "counter" : "gauge", help);
}

void prometheus_sample(struct prometheus *page, const char *label, const char *label_value,
                       double value)
{
    if (label)
        fprintf(page->out, "%s{%s=\"%s\"} %.15g\n", page->family, label, label_value, value);
    else
        fprintf(page->out, "%s %.15g\n", page->family, value);
}

void prometheus_single(struct prometheus *page, const char *name, double value, const char *help)
{
    prometheus_family(page, name, help);
    prometheus_sample(page, NULL, NULL, value);
}

void prometheus_histogram_family(struct prometheus *page, const char *name, const char *help)
{
    begin(page, name, "histogram", help);
}

void prometheus_histogram(struct prometheus *page, const char *lane,
                          const struct histogram *histogram, int64_t most)
{
    const char *name = page->family;
    const bool times = ends_with(name, "_seconds");
    int64_t count = 0;
    for (int i = 0; i < HISTOGRAM_BOUNDS; i++) {
        const double bound = (double)histogram_bounds[i];
        count += histogram->counts[i];
        if (times || histogram_bounds[i] <= most)
            fprintf(page->out, "%s_bucket{lane=\"%s\",le=\"%g\"} %" PRId64 "\n", name, lane,
                    times ? bound * HISTOGRAM_TIME_UNIT_NS / 1e9 : bound, count);
    }
    count += histogram->counts[HISTOGRAM_BOUNDS];
    fprintf(page->out, "%s_bucket{lane=\"%s\",le=\"+Inf\"} %" PRId64 "\n", name, lane, count);
    fprintf(page->out, "%s_sum{lane=\"%s\"} %.15g\n", name, lane,
            (double)histogram->sum / (times ? 1e9 : 1));
    fprintf(page->out, "%s_count{lane=\"%s\"} %" PRId64 "\n", name, lane, count);
}
