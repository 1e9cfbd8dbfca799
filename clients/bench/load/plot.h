/* Line plots as SVG elements, coloured by the page's style sheet. */
#ifndef CLIENTS_BENCH_LOAD_PLOT_H
#define CLIENTS_BENCH_LOAD_PLOT_H

#include <jansson.h>

enum {
    PLOT_MAX_SERIES = 4
};

enum plot_scale {
    PLOT_LINEAR,     /* from 0 */
    PLOT_DURATION,   /* microseconds, logarithmic */
    PLOT_PERCENTILE, /* each further nine takes the same room */
};

/* No text may need escaping. */
struct plot {
    const char *title;
    const char *x_label;
    enum plot_scale x_scale;
    enum plot_scale y_scale;
    struct plot_series {
        const char *name;
        json_t *points; /* [x, y] in the order of x, or NULL */
    } series[PLOT_MAX_SERIES];
};

/* Takes the points. A plot without any is left out. */
void plot_write(FILE *page, const struct plot *plot);

#endif
