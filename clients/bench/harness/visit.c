#include "clients/bench/harness/visit.h"

#include "protocol/base/clock.h"
#include "protocol/base/dtype.h"
#include "protocol/base/text.h"

#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

atomic_bool visit_stopping;

static void stop(int signal)
{
    (void)signal;
    visit_stopping = true;
}

void visit_begin(char name[VISIT_NAME_BYTES])
{
    const struct sigaction once = {.sa_handler = stop,
                                   .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    sigaction(SIGINT, &once, NULL);
    sigaction(SIGTERM, &once, NULL);
    snprintf(name, VISIT_NAME_BYTES, "recurd-bench-%d-%" PRIx64, (int)getpid(),
             (uint64_t)clock_now_ns());
}

recurd_layer visit_layer(const struct op_shape *shape)
{
    return RECURD_INIT(recurd_layer, .op = op_describe(shape->kind)->name,
                       .key_dim = shape->key_dim, .key_heads = shape->key_heads,
                       .value_dim = shape->value_dim, .value_heads = shape->value_heads,
                       .num_householder = shape->householders, .conv_width = shape->conv_width,
                       .spare_bytes = shape->spare_bytes, .state_type = shape->state_type);
}

recurd_status visit_define(recurd_client *client, const char *name, const struct op_shape *shape,
                           int32_t layer_count, recurd_model **model, struct error *error)
{
    const recurd_layer layer = visit_layer(shape);
    return visit_define_layers(client, name, &layer, layer_count, model, error);
}

recurd_status visit_define_layers(recurd_client *client, const char *name,
                                  const recurd_layer *layer, int32_t layer_count,
                                  recurd_model **model, struct error *error)
{
    recurd_layer layers[VISIT_MAX_LAYERS];
    for (int32_t i = 0; i < layer_count; i++)
        layers[i] = *layer;
    const recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .name = name, .layers = layers,
                    .layer_count = (size_t)layer_count);
    return visit_check(recurd_define(client, &definition, model), error);
}

json_t *visit_begin_report(recurd_daemon_info *daemon, const struct op_shape *shape,
                           recurd_dtype dtype, int32_t layers, bool tables)
{
    text_make_printable(daemon->device);
    text_make_printable(daemon->device_name);
    if (tables) {
        printf("%s (%s), %s, %d/%d heads of %d x %d\n", daemon->device, daemon->device_name,
               dtype_name(dtype), shape->key_heads, shape->value_heads, shape->key_dim,
               shape->value_dim);
        fflush(stdout);
    }
    return json_pack("{ss ss ss si si si si si}", "device", daemon->device, "device_name",
                     daemon->device_name, "dtype", dtype_name(dtype), "key_heads", shape->key_heads,
                     "value_heads", shape->value_heads, "key_dim", shape->key_dim, "value_dim",
                     shape->value_dim, "layers", layers);
}
