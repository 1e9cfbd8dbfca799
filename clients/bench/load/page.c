#include "clients/bench/load/page.h"

#include "clients/bench/harness/visit.h"
#include "clients/bench/load/plot.h"
#include "clients/bench/load/tables.h"

#include <string.h>

static const char head[] =
    "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" "
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    "<title>recurd load test</title>\n<style>\n"
    ":root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }\n"
    "body { max-width: 68rem; margin: 2rem auto; padding: 0 1rem }\n"
    "code { overflow-wrap: anywhere }\n"
    "dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.5rem }\n"
    "dt { font-weight: 600 } dd { margin: 0; overflow-wrap: anywhere }\n"
    ".table { overflow-x: auto; margin: 1.5rem 0 }\n"
    "table { border-collapse: collapse; font-variant-numeric: tabular-nums }\n"
    "th, td { padding: .25rem .7rem; border-bottom: 1px solid #8884; text-align: right;\n"
    "  white-space: nowrap }\n"
    "th:first-child, td:first-child { padding-left: 0; text-align: left }\n"
    ".plots { display: grid; gap: 1.5rem;\n"
    "  grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }\n"
    "figure { margin: 0; align-self: end }\n"
    "figcaption span { margin-left: .6rem; font-size: 13px; white-space: nowrap }\n"
    "figcaption span::before { content: '\\25cf '; margin-right: .2rem }\n"
    "text { font-size: 11px; fill: currentColor; text-anchor: middle } .y { text-anchor: end }\n"
    ".grid { stroke: #8883 }\n"
    ".line { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round }\n"
    ".s0 { color: #2a7fd0 } .s1 { color: #d56a10 } .s2 { color: #1a9a70 } .s3 { color: #b85fa8 }\n"
    "</style></head><body>\n<h1>recurd load test</h1>\n";

static void write_text(FILE *page, const char *text)
{
    for (; text && *text; text++) {
        if (strchr("<>&\"'", *text))
            fprintf(page, "&#%d;", *text);
        else
            fputc(*text, page);
    }
}

static void write_element(FILE *page, const char *tag, const json_t *text)
{
    fprintf(page, "<%s>", tag);
    write_text(page, json_string_value(text));
    fprintf(page, "</%s>", tag);
}

static void write_summary(FILE *page, const json_t *report)
{
    fputs("<dl><dt>device</dt>", page);
    write_element(page, "dd", json_object_get(report, "device_name"));
    fprintf(page, "\n<dt>layer</dt><dd>%s, %.0f/%.0f heads of %.0f &times; %.0f</dd>\n",
            json_string_value(json_object_get(report, "dtype")), visit_figure(report, "key_heads"),
            visit_figure(report, "value_heads"), visit_figure(report, "key_dim"),
            visit_figure(report, "value_dim"));
    json_t *lines = tables_summary(report);
    for (size_t i = 0; i < json_array_size(lines); i++) {
        write_element(page, "dt", json_array_get(json_array_get(lines, i), 0));
        write_element(page, "dd", json_array_get(json_array_get(lines, i), 1));
        fputc('\n', page);
    }
    json_decref(lines);
    fputs("</dl>\n", page);
}

static void write_table(FILE *page, const json_t *rows)
{
    fputs("<div class=\"table\"><table>\n", page);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        fputs("<tr>", page);
        for (size_t column = 0; column < json_array_size(row); column++)
            write_element(page, i ? "td" : "th", json_array_get(row, column));
        fputs("</tr>\n", page);
    }
    fputs("</table></div>\n", page);
}

/* [item[x], item[y][percentile] / unit] of the items that have both, in the order of x. */
static json_t *points(const json_t *items, const char *x, const char *y, const char *percentile,
                      double unit)
{
    json_t *found = json_array();
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        const json_t *value = json_object_get(item, y);
        value = percentile ? json_object_get(value, percentile) : value;
        if (!json_is_number(value) || !json_is_number(json_object_get(item, x)))
            continue;
        size_t at = json_array_size(found);
        while (at > 0 && json_number_value(json_array_get(json_array_get(found, at - 1), 0)) >
                             visit_figure(item, x))
            at--;
        json_array_insert_new(
            found, at, json_pack("[ff]", visit_figure(item, x), json_number_value(value) / unit));
    }
    return found;
}

/* A level line across the rates of a sweep. */
static json_t *target(const json_t *sweep, const char *key)
{
    const double us = visit_figure(sweep, key);
    return us > 0 ? json_pack("[[ff][ff]]", 0.0, us, 2 * visit_figure(sweep, "capacity"), us)
                  : NULL;
}

static void plot_sweep(FILE *page, const json_t *sweep, const json_t *stages)
{
    static const char offered[] = "turns offered a second";
    plot_write(page,
               &(struct plot){
                   "p99 by load", offered, PLOT_LINEAR, PLOT_DURATION,
                   .series = {{"step", points(stages, "rate", "step_us", "p99", 1)},
                              {"first output", points(stages, "rate", "first_output_us", "p99", 1)},
                              {"step target", target(sweep, "step_target_us")},
                              {"first target", target(sweep, "first_target_us")}}});
    plot_write(page,
               &(struct plot){"Goodput, in tokens a second", offered,
                              .series = {{NULL, points(stages, "rate", "goodput", NULL, 1)}}});
}

static void plot_stage(FILE *page, const json_t *report)
{
    static const struct {
        const char *title;
        const char *key;
        double unit;
    } levels[] = {{"Tokens a second", "tokens_per_s", 1},
                  {"Sequences in the daemon", "sequences", 1},
                  {"The daemon's resident memory, in MiB", "resident_bytes", 1 << 20},
                  {"The daemon's descriptors", "descriptors", 1}};
    const json_t *curves = json_object_get(report, "curves");
    const json_t *timeline = json_object_get(report, "timeline");
    plot_write(page, &(struct plot){
                         "Latency", "percentile", PLOT_PERCENTILE, PLOT_DURATION,
                         .series = {{"step", json_incref(json_object_get(curves, "step_us"))},
                                    {"first output",
                                     json_incref(json_object_get(curves, "first_output_us"))}}});
    plot_write(
        page,
        &(struct plot){
            "Over time", "seconds", PLOT_LINEAR, PLOT_DURATION,
            .series = {{"step p99", points(timeline, "seconds", "step_us", "p99", 1)},
                       {"first p99", points(timeline, "seconds", "first_output_us", "p99", 1)},
                       {"step p50", points(timeline, "seconds", "step_us", "p50", 1)},
                       {"first p50", points(timeline, "seconds", "first_output_us", "p50", 1)}}});
    for (size_t i = 0; i < sizeof levels / sizeof *levels; i++)
        plot_write(page, &(struct plot){levels[i].title, "seconds",
                                        .series = {{NULL, points(timeline, "seconds", levels[i].key,
                                                                 NULL, levels[i].unit)}}});
}

void page_write(FILE *page, const json_t *report, int argc, char **argv)
{
    fputs(head, page);
    fputs("<p><code>recurd-bench", page);
    for (int i = 0; i < argc; i++) {
        fputc(' ', page);
        write_text(page, argv[i]);
    }
    fputs("</code></p>\n", page);
    write_summary(page, report);
    json_t *tables = tables_details(report);
    for (size_t i = 0; i < json_array_size(tables); i++)
        write_table(page, json_array_get(tables, i));
    json_decref(tables);

    const json_t *sweep = json_object_get(report, "sweep");
    fputs("<div class=\"plots\">\n", page);
    if (sweep) {
        plot_sweep(page, sweep, json_object_get(report, "stages"));
        fprintf(page, "</div>\n<h2>%s</h2>\n<div class=\"plots\">\n",
                visit_figure(sweep, "rate") > 0 ? "At the highest rate that meets the targets"
                                                : "In a closed loop");
    }
    plot_stage(page, report);
    fputs("</div></body></html>\n", page);
}
