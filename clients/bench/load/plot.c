#include "clients/bench/load/plot.h"

#include "clients/bench/load/tables.h"

#include <math.h>
#include <stdbool.h>

enum {
    WIDTH = 480,
    HEIGHT = 260,
    LEFT = 70,
    RIGHT = WIDTH - 26,
    TOP = 12,
    BOTTOM = HEIGHT - 42,
    MARKED_POINTS = 16 /* a line with no more has a dot on each */
};

/* In the units that are spread evenly along it. */
struct axis {
    enum plot_scale scale;
    double low;
    double high;
    double step;
    int from; /* pixels */
    int to;
};

static double coordinate(const json_t *points, size_t index, size_t dimension,
                         enum plot_scale scale)
{
    const double value =
        json_number_value(json_array_get(json_array_get(points, index), dimension));
    return scale == PLOT_DURATION     ? log10(fmax(value, 1))
           : scale == PLOT_PERCENTILE ? -log10(1 - value / 100)
                                      : value;
}

static struct axis fit(const struct plot *plot, size_t dimension, enum plot_scale scale, int from,
                       int to)
{
    struct axis axis = {scale, scale == PLOT_DURATION ? INFINITY : 0, 0, 1, from, to};
    for (const struct plot_series *series = plot->series; series < plot->series + PLOT_MAX_SERIES;
         series++) {
        for (size_t i = 0; i < json_array_size(series->points); i++) {
            axis.low = fmin(axis.low, coordinate(series->points, i, dimension, scale));
            axis.high = fmax(axis.high, coordinate(series->points, i, dimension, scale));
        }
    }
    if (scale == PLOT_LINEAR && axis.high > 0) {
        const double power = pow(10, floor(log10(axis.high / 5)));
        const double steps = axis.high / power;
        axis.step = power * (steps > 25 ? 10 : steps > 10 ? 5 : 2);
    }
    axis.low = floor(axis.low);
    axis.high = fmax(ceil(axis.high / axis.step - 1e-9) * axis.step, axis.low + axis.step);
    return axis;
}

static double place(const struct axis *axis, double value)
{
    return axis->from + (axis->to - axis->from) * (value - axis->low) / (axis->high - axis->low);
}

static struct tables_text label(const struct axis *axis, double value)
{
    struct tables_text text;
    if (axis->scale == PLOT_PERCENTILE)
        snprintf(text.text, sizeof text.text, "p%g", 100 * (1 - pow(10, -value)));
    else
        text =
            axis->scale == PLOT_DURATION ? tables_duration(pow(10, value)) : tables_number(value);
    return text;
}

static void write_grid(FILE *page, const struct axis *axis, bool is_x)
{
    for (long i = 0; i <= lround((axis->high - axis->low) / axis->step); i++) {
        const double value = axis->low + (double)i * axis->step;
        const double at = place(axis, value);
        if (is_x)
            fprintf(page, "<path class=\"grid\" d=\"M%.1f %dV%d\"/><text x=\"%.1f\" y=\"%d\">", at,
                    TOP, BOTTOM, at, BOTTOM + 16);
        else
            fprintf(
                page,
                "<path class=\"grid\" d=\"M%d %.1fH%d\"/><text class=\"y\" x=\"%d\" y=\"%.1f\">",
                LEFT, at, RIGHT, LEFT - 6, at + 4);
        fprintf(page, "%s</text>\n", label(axis, value).text);
    }
}

static void write_line(FILE *page, const json_t *points, int number, const struct axis *x,
                       const struct axis *y)
{
    const size_t count = json_array_size(points);
    fprintf(page, "<path class=\"line s%d\" d=\"", number);
    for (size_t i = 0; i < count; i++)
        fprintf(page, "%c%.1f %.1f%s", i ? 'L' : 'M', place(x, coordinate(points, i, 0, x->scale)),
                place(y, coordinate(points, i, 1, y->scale)),
                count <= MARKED_POINTS ? "m-2 0a2 2 0 1 0 4 0a2 2 0 1 0-4 0m2 0" : "");
    fputs("\"/>\n", page);
}

void plot_write(FILE *page, const struct plot *plot)
{
    size_t count = 0;
    for (int i = 0; i < PLOT_MAX_SERIES; i++)
        count += json_array_size(plot->series[i].points);
    if (count > 0) {
        const struct axis x = fit(plot, 0, plot->x_scale, LEFT, RIGHT);
        const struct axis y = fit(plot, 1, plot->y_scale, BOTTOM, TOP);
        fprintf(page, "<figure><figcaption><b>%s</b>", plot->title);
        for (int i = 0; i < PLOT_MAX_SERIES; i++)
            if (plot->series[i].name && json_array_size(plot->series[i].points))
                fprintf(page, " <span class=\"s%d\">%s</span>", i, plot->series[i].name);
        fprintf(page, "</figcaption>\n<svg viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"%s\">\n",
                WIDTH, HEIGHT, plot->title);
        write_grid(page, &x, true);
        write_grid(page, &y, false);
        for (int i = 0; i < PLOT_MAX_SERIES; i++)
            if (json_array_size(plot->series[i].points))
                write_line(page, plot->series[i].points, i, &x, &y);
        fprintf(page, "<text x=\"%d\" y=\"%d\">%s</text></svg></figure>\n", (LEFT + RIGHT) / 2,
                HEIGHT - 6, plot->x_label);
    }
    for (int i = 0; i < PLOT_MAX_SERIES; i++)
        json_decref(plot->series[i].points);
}
