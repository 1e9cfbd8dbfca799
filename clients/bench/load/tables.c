#include "clients/bench/load/tables.h"

#include "clients/bench/harness/visit.h"
#include "clients/bench/load/stats.h"
#include "protocol/base/size.h"

#include <math.h>
#include <string.h>

enum {
    MAX_COLUMNS = 12
};

static const char *const wait_labels[STATS_WAIT_COUNT] = {"first output", "step"};

struct tables_text tables_duration(double us)
{
    struct tables_text shown;
    const int unit = fabs(us) < 999.5 ? 0 : fabs(us) < 999500 ? 1 : 2;
    const double value = us / pow(1000, unit);
    snprintf(shown.text, sizeof shown.text, fabs(value) < 999 ? "%.3g %s" : "%.0f %s", value,
             (const char *const[]){"us", "ms", "s"}[unit]);
    return shown;
}

struct tables_text tables_number(double number)
{
    struct tables_text shown = {""};
    char digits[20];
    const int length = snprintf(digits, sizeof digits, number < 999.5 ? "%.3g" : "%.0f", number);
    for (int from = 0, to = 0; digits[from]; from++) {
        if (number >= 999.5 && from > 0 && (length - from) % 3 == 0)
            shown.text[to++] = ',';
        shown.text[to++] = digits[from];
    }
    return shown;
}

static struct tables_text figure(const json_t *object, const char *key)
{
    return json_is_number(json_object_get(object, key)) ? tables_number(visit_figure(object, key))
                                                        : (struct tables_text){"-"};
}

static struct tables_text percentile(const json_t *stage, enum stats_wait wait, const char *name)
{
    const json_t *waits = json_object_get(stage, stats_keys[wait]);
    return json_is_object(waits) ? tables_duration(visit_figure(waits, name))
                                 : (struct tables_text){"-"};
}

static const char *text_of(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static void add_line(json_t *lines, const char *label, json_t *text)
{
    json_array_append_new(lines, json_pack("[so]", label, text));
}

/* "12 device, 3 host", or NULL. */
static json_t *list_counts(const json_t *counts)
{
    json_t *list = NULL;
    const char *name;
    json_t *count;
    json_object_foreach ((json_t *)counts, name, count) {
        json_t *longer = json_sprintf("%s%s%s %s", list ? json_string_value(list) : "",
                                      list ? ", " : "", figure(counts, name).text, name);
        json_decref(list);
        list = longer;
    }
    return list;
}

static void add_findings(json_t *lines, const json_t *report)
{
    const json_t *sweep = json_object_get(report, "sweep");
    const double share = visit_figure(sweep, "overload_goodput_share");
    if (sweep)
        add_line(lines, "highest rate",
                 visit_figure(sweep, "rate") > 0
                     ? json_sprintf("%s turns/s meets the targets; a closed loop takes %s",
                                    figure(sweep, "rate").text, figure(sweep, "capacity").text)
                     : json_string("none that was tried meets the targets"));
    if (share > 0)
        add_line(
            lines, "overload",
            json_sprintf("at twice that capacity, goodput is %.0f%% of its peak of %s tokens/s",
                         100 * share, figure(sweep, "peak_goodput").text));
    if (json_object_get(report, "added_p99_us"))
        add_line(lines, "prefills add",
                 json_sprintf("%s to the p99 of a step",
                              tables_duration(visit_figure(report, "added_p99_us")).text));
}

json_t *tables_summary(const json_t *report)
{
    json_t *lines = json_array();
    const json_t *verified = json_object_get(report, "verified");
    add_line(lines, "workload",
             json_sprintf("%s, %s, %s callers, %s loop; %s layers of %s",
                          text_of(report, "workload"), text_of(report, "path"),
                          figure(report, "callers").text,
                          visit_figure(report, "rate") > 0 ? "open" : "closed",
                          figure(report, "layers").text, text_of(report, "op")));
    add_findings(lines, report);
    add_line(lines, "turns",
             json_sprintf("%s in %s s, %s a second; %s more arrived and were not served",
                          figure(report, "turns").text, figure(report, "seconds").text,
                          figure(report, "turns_per_s").text, figure(report, "unserved").text));
    add_line(lines, "tokens/s",
             json_sprintf("%s decode, %s prefill", figure(report, "decode_tokens_per_s").text,
                          figure(report, "prefill_tokens_per_s").text));
    add_line(lines, "opened from", list_counts(json_object_get(report, "tiers")));
    add_line(lines, "prefix", list_counts(json_object_get(report, "prefixes")));
    add_line(lines, "sequences",
             json_sprintf("at most %s in the daemon", figure(report, "peak_sequences").text));
    if (visit_figure(report, "peak_resident_bytes") > 0)
        add_line(lines, "daemon",
                 json_sprintf("at most %s resident, and %s descriptors",
                              size_text((size_t)visit_figure(report, "peak_resident_bytes")).text,
                              figure(report, "peak_descriptors").text));
    json_t *errors = list_counts(json_object_get(report, "errors"));
    add_line(lines, "errors", errors ? errors : json_string("none"));
    const char *status;
    json_t *cause;
    json_object_foreach (json_object_get(report, "causes"), status, cause)
        add_line(lines, status, json_incref(cause));
    if (verified)
        add_line(lines, "verified",
                 json_sprintf("%s outputs against float64: error %.2g, bound %g",
                              figure(verified, "outputs").text,
                              visit_figure(verified, "output_error"),
                              visit_figure(verified, "output_bound")));
    return lines;
}

static json_t *latency_table(const json_t *report)
{
    static const char *const names[] = {"", "p50", "p90", "p99", "p99.9", "max"};
    json_t *rows = json_array();
    for (int wait = -1; wait < STATS_WAIT_COUNT; wait++) {
        if (wait >= 0 && !json_is_object(json_object_get(report, stats_keys[wait])))
            continue;
        json_t *row = json_pack("[s]", wait < 0 ? "latency" : wait_labels[wait]);
        for (size_t i = 1; i < sizeof names / sizeof *names; i++)
            json_array_append_new(
                row, json_string(wait < 0 ? names[i] : percentile(report, wait, names[i]).text));
        json_array_append_new(rows, row);
    }
    return rows;
}

static json_t *stage_table(const json_t *stages)
{
    json_t *rows = json_pack("[[ssssssssss]]", "stage", "offered/s", "turns/s", "goodput",
                             "first p99", "step p50", "step p99", "memory", "errors", "targets");
    for (size_t i = 0; i < json_array_size(stages); i++) {
        const json_t *stage = json_array_get(stages, i);
        const json_t *meets = json_object_get(stage, "meets_targets");
        const double resident = visit_figure(stage, "peak_resident_bytes");
        json_t *errors = list_counts(json_object_get(stage, "errors"));
        json_array_append_new(
            rows, json_pack("[ssssssssos]", text_of(stage, "name"), figure(stage, "rate").text,
                            figure(stage, "turns_per_s").text, figure(stage, "goodput").text,
                            percentile(stage, STATS_FIRST, "p99").text,
                            percentile(stage, STATS_STEP, "p50").text,
                            percentile(stage, STATS_STEP, "p99").text,
                            resident > 0 ? size_text((size_t)resident).text : "-",
                            errors ? errors : json_string("0"),
                            !meets                ? "-"
                            : json_is_true(meets) ? "met"
                                                  : "missed"));
    }
    return rows;
}

json_t *tables_details(const json_t *report)
{
    const json_t *stages = json_object_get(report, "stages");
    return json_pack("[oo*]", latency_table(report),
                     json_array_size(stages) > 1 ? stage_table(stages) : NULL);
}

static const char *cell(const json_t *rows, size_t row, size_t column)
{
    return json_string_value(json_array_get(json_array_get(rows, row), column));
}

static void print_table(const json_t *rows)
{
    const size_t columns = json_array_size(json_array_get(rows, 0));
    int widths[MAX_COLUMNS] = {0};
    for (size_t row = 0; row < json_array_size(rows); row++)
        for (size_t column = 0; column < columns; column++)
            widths[column] = (int)fmax(widths[column], (double)strlen(cell(rows, row, column)));
    putchar('\n');
    for (size_t row = 0; row < json_array_size(rows); row++) {
        for (size_t column = 0; column < columns; column++)
            printf("%*s", column ? widths[column] + 2 : -widths[0], cell(rows, row, column));
        putchar('\n');
    }
}

void tables_print(const json_t *report)
{
    json_t *lines = tables_summary(report);
    json_t *tables = tables_details(report);
    for (size_t i = 0; i < json_array_size(lines); i++)
        printf("%-14s%s\n", cell(lines, i, 0), cell(lines, i, 1));
    for (size_t i = 0; i < json_array_size(tables); i++)
        print_table(json_array_get(tables, i));
    json_decref(lines);
    json_decref(tables);
}

void tables_print_progress(const char *stage, const json_t *point, double seconds)
{
    fprintf(stderr, "\r\033[K%s: %.0f%s%s s, %s tokens/s, p99 first %s, step %s", stage,
            visit_figure(point, "seconds"), isinf(seconds) ? "" : " of ",
            isinf(seconds) ? "" : tables_number(seconds).text, figure(point, "tokens_per_s").text,
            percentile(point, STATS_FIRST, "p99").text, percentile(point, STATS_STEP, "p99").text);
}
