#include "clients/bench/load/page.h"

#include "clients/bench/harness/session.h"
#include "clients/bench/load/summary.h"

#include <math.h>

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

/* Plots, as SVG elements that the style sheet colours */

enum {
    MAX_SERIES = 4,
    WIDTH = 480,
    HEIGHT = 260,
    LEFT = 70,
    RIGHT = WIDTH - 26,
    TOP = 12,
    BOTTOM = HEIGHT - 42,
    MARKED_POINTS = 16 /* a line with no more has a dot on each */
};

enum scale {
    LINEAR,     /* from 0 */
    MEBIBYTES,  /* likewise, of bytes */
    DURATION,   /* microseconds, logarithmic */
    PERCENTILE, /* each further nine takes the same room */
};

struct plot {
    const char *title;
    const char *x_label;
    enum scale scales[2];
    struct series {
        const char *name;
        json_t *points; /* [x, y] in the order of x, or NULL; writing the plot frees them */
    } series[MAX_SERIES];
};

/* The bounds and the step are in the units that are spread evenly along the axis. */
struct axis {
    int dimension; /* 0 for x, 1 for y */
    enum scale scale;
    double low;
    double high;
    double step;
};

static double coordinate(const struct axis *axis, const json_t *points, size_t index)
{
    const double value =
        json_number_value(json_array_get(json_array_get(points, index), axis->dimension));
    return axis->scale == DURATION     ? log10(fmax(value, 1))
           : axis->scale == PERCENTILE ? -log10(1 - value / 100)
           : axis->scale == MEBIBYTES  ? value / (1 << 20)
                                       : value;
}

static struct axis fit_axis(const struct plot *plot, int dimension)
{
    const enum scale scale = plot->scales[dimension];
    struct axis axis = {dimension, scale, scale == DURATION ? INFINITY : 0, 0, 1};
    for (const struct series *series = plot->series; series < plot->series + MAX_SERIES; series++) {
        for (size_t i = 0; i < json_array_size(series->points); i++) {
            axis.low = fmin(axis.low, coordinate(&axis, series->points, i));
            axis.high = fmax(axis.high, coordinate(&axis, series->points, i));
        }
    }
    if ((scale == LINEAR || scale == MEBIBYTES) && axis.high > 0) {
        const double power = pow(10, floor(log10(axis.high / 5)));
        const double steps = axis.high / power;
        axis.step = power * (steps > 25 ? 10 : steps > 10 ? 5 : 2);
    }
    axis.low = floor(axis.low);
    axis.high = fmax(ceil(axis.high / axis.step - 1e-9) * axis.step, axis.low + axis.step);
    return axis;
}

static double pixel(const struct axis *axis, double value)
{
    const double share = (value - axis->low) / (axis->high - axis->low);
    return axis->dimension == 0 ? LEFT + (RIGHT - LEFT) * share : BOTTOM + (TOP - BOTTOM) * share;
}

static void write_grid(FILE *file, const struct axis *axis)
{
    for (long i = 0; i <= lround((axis->high - axis->low) / axis->step); i++) {
        const double value = axis->low + (double)i * axis->step;
        const double at = pixel(axis, value);
        if (axis->dimension == 0)
            fprintf(file, "<path class=\"grid\" d=\"M%.1f %dV%d\"/><text x=\"%.1f\" y=\"%d\">", at,
                    TOP, BOTTOM, at, BOTTOM + 16);
        else
            fprintf(
                file,
                "<path class=\"grid\" d=\"M%d %.1fH%d\"/><text class=\"y\" x=\"%d\" y=\"%.1f\">",
                LEFT, at, RIGHT, LEFT - 6, at + 4);
        json_t *label = json_real(axis->scale == DURATION     ? pow(10, value)
                                  : axis->scale == PERCENTILE ? 100 * (1 - pow(10, -value))
                                                              : value);
        const char *pattern = axis->scale == DURATION     ? "{:us}"
                              : axis->scale == PERCENTILE ? "p{:.6g}"
                                                          : "{}";
        fprintf(file, "%s</text>\n", report_format(label, pattern).text);
        json_decref(label);
    }
}

static void write_line(FILE *file, const json_t *points, int number, const struct axis *x,
                       const struct axis *y)
{
    const size_t count = json_array_size(points);
    fprintf(file, "<path class=\"line s%d\" d=\"", number);
    for (size_t i = 0; i < count; i++)
        fprintf(file, "%c%.1f %.1f%s", i ? 'L' : 'M', pixel(x, coordinate(x, points, i)),
                pixel(y, coordinate(y, points, i)),
                count <= MARKED_POINTS ? "m-2 0a2 2 0 1 0 4 0a2 2 0 1 0-4 0m2 0" : "");
    fputs("\"/>\n", file);
}

/* A plot without points is left out. */
static void write_plot(FILE *file, struct plot plot)
{
    size_t count = 0;
    for (int i = 0; i < MAX_SERIES; i++)
        count += json_array_size(plot.series[i].points);
    if (count > 0) {
        const struct axis x = fit_axis(&plot, 0);
        const struct axis y = fit_axis(&plot, 1);
        fprintf(file, "<figure><figcaption><b>%s</b>", plot.title);
        for (int i = 0; i < MAX_SERIES; i++)
            if (plot.series[i].name && json_array_size(plot.series[i].points))
                fprintf(file, " <span class=\"s%d\">%s</span>", i, plot.series[i].name);
        fprintf(file, "</figcaption>\n<svg viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"%s\">\n",
                WIDTH, HEIGHT, plot.title);
        write_grid(file, &x);
        write_grid(file, &y);
        for (int i = 0; i < MAX_SERIES; i++)
            write_line(file, plot.series[i].points, i, &x, &y);
        fprintf(file, "<text x=\"%d\" y=\"%d\">%s</text></svg></figure>\n", (LEFT + RIGHT) / 2,
                HEIGHT - 6, plot.x_label);
    }
    for (int i = 0; i < MAX_SERIES; i++)
        json_decref(plot.series[i].points);
}

/* The page */

/* [x, y] of the items that have figures at both paths, in the order of x. */
static json_t *points(const json_t *items, const char *x, const char *y)
{
    json_t *found = json_array();
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (!json_is_number(report_find(item, x)) || !json_is_number(report_find(item, y)))
            continue;
        size_t at = json_array_size(found);
        while (at > 0 && report_figure(json_array_get(found, at - 1), "0") > report_figure(item, x))
            at--;
        json_array_insert_new(found, at,
                              json_pack("[OO]", report_find(item, x), report_find(item, y)));
    }
    return found;
}

/* A level line across the rates of a sweep. */
static json_t *target_line(const json_t *sweep, const char *key)
{
    const double us = report_figure(sweep, key);
    return us > 0 ? json_pack("[[ff][ff]]", 0.0, us, 2 * report_figure(sweep, "capacity"), us)
                  : NULL;
}

static void plot_sweep(FILE *file, const json_t *sweep, const json_t *stages)
{
    static const char offered[] = "turns offered a second";
    write_plot(file, (struct plot){
                         "p99 by load",
                         offered,
                         {LINEAR, DURATION},
                         .series = {{"step", points(stages, "rate", "step_us/p99")},
                                    {"first output", points(stages, "rate", "first_output_us/p99")},
                                    {"step target", target_line(sweep, "step_target_us")},
                                    {"first target", target_line(sweep, "first_target_us")}}});
    write_plot(file, (struct plot){"Goodput, in tokens a second", offered,
                                   .series = {{NULL, points(stages, "rate", "goodput")}}});
}

static void plot_stage(FILE *file, const json_t *stage)
{
    static const struct {
        const char *title;
        const char *key;
        enum scale scale;
    } levels[] = {{"Tokens a second", "tokens_per_s"},
                  {"Sequences in the daemon", "sequences"},
                  {"The daemon's resident memory, in MiB", "resident_bytes", MEBIBYTES},
                  {"The daemon's descriptors", "descriptors"}};
    const json_t *curves = json_object_get(stage, "curves");
    const json_t *timeline = json_object_get(stage, "timeline");
    write_plot(
        file,
        (struct plot){"Latency",
                      "percentile",
                      {PERCENTILE, DURATION},
                      .series = {{"step", points(json_object_get(curves, "step_us"), "0", "1")},
                                 {"first output",
                                  points(json_object_get(curves, "first_output_us"), "0", "1")}}});
    write_plot(file,
               (struct plot){
                   "Over time",
                   "seconds",
                   {LINEAR, DURATION},
                   .series = {{"step p99", points(timeline, "seconds", "step_us/p99")},
                              {"first p99", points(timeline, "seconds", "first_output_us/p99")},
                              {"step p50", points(timeline, "seconds", "step_us/p50")},
                              {"first p50", points(timeline, "seconds", "first_output_us/p50")}}});
    for (size_t i = 0; i < sizeof levels / sizeof *levels; i++)
        write_plot(file,
                   (struct plot){levels[i].title,
                                 "seconds",
                                 {LINEAR, levels[i].scale},
                                 .series = {{NULL, points(timeline, "seconds", levels[i].key)}}});
}

void page_write(FILE *file, json_t *figures, char **words)
{
    const struct report report = {REPORT_HTML, file, figures};
    fprintf(file, "%s<p><code>recurd-bench", head);
    for (; *words; words++) {
        json_t *word = json_string_nocheck(*words);
        report_print(&report, word, " {}");
        json_decref(word);
    }
    fputs("</code><p>", file);
    report_print(&report, figures, session_description);
    summary_print_workload(&report);

    const json_t *sweep = json_object_get(figures, "sweep");
    fputs("<div class=\"plots\">\n", file);
    if (sweep) {
        plot_sweep(file, sweep, json_object_get(figures, "stages"));
        fprintf(file, "</div>\n<h2>%s</h2>\n<div class=\"plots\">\n",
                report_figure(sweep, "rate") > 0 ? "At the highest rate that meets the targets"
                                                 : "In a closed loop");
    }
    plot_stage(file, figures);
    fputs("</div></body></html>\n", file);
}
