/* What the commands that use a daemon have in common. They leave it as they found it. */
#ifndef CLIENTS_BENCH_HARNESS_VISIT_H
#define CLIENTS_BENCH_HARNESS_VISIT_H

#include "protocol/ops/op.h"

#include <jansson.h>
#include <recurd/recurd.h>
#include <stdatomic.h>

enum {
    VISIT_MAX_LAYERS = 256,
    VISIT_NAME_BYTES = 64
};

/* Set by a signal or a failure. Measuring then ends early, and cleans up as usual. */
extern atomic_bool visit_stopping;

/* Catches SIGINT and SIGTERM once each, and makes up a name for this run's model. */
void visit_begin(char name[VISIT_NAME_BYTES]);

recurd_status visit_define(recurd_client *client, const char *name, const struct op_shape *shape,
                           int32_t layer_count, recurd_model **model, struct error *error);

/* The same in two steps, for a layer that has parameters. */
recurd_layer visit_layer(const struct op_shape *shape);
recurd_status visit_define_layers(recurd_client *client, const char *name,
                                  const recurd_layer *layer, int32_t layer_count,
                                  recurd_model **model, struct error *error);

/* Prints the first line of the tables, if they are wanted, and returns the report's first keys. */
json_t *visit_begin_report(recurd_daemon_info *daemon, const struct op_shape *shape,
                           recurd_dtype dtype, int32_t layers, bool tables);

/* Passes on a status of librecurd's, with its message. */
static inline recurd_status visit_check(recurd_status status, struct error *error)
{
    if (status)
        error_set(error, status, "%s", recurd_last_error());
    return status;
}

static inline double visit_figure(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

#endif
