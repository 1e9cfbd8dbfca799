#include "clients/cli/target.h"

#include "clients/cli/print.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    NAME_BYTES = 128
};

static recurd_status define_model(struct invocation *invocation, const char *name,
                                  const struct op_shape *shape, struct error *error)
{
    const recurd_layer layer = RECURD_INIT(
        recurd_layer, .op = op_describe(shape->kind)->name, .key_heads = shape->key_heads,
        .value_heads = shape->value_heads, .key_dim = shape->key_dim, .value_dim = shape->value_dim,
        .num_householder = shape->householders, .conv_width = shape->conv_width,
        .spare_bytes = shape->spare_bytes, .state_type = shape->state_type);
    const recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .name = name, .layers = &layer, .layer_count = 1);
    return command_check(recurd_define(invocation->client, &definition, &invocation->model), error);
}

static void name_after(const struct op_shape *shape, char name[NAME_BYTES])
{
    const struct {
        const char *label;
        int32_t value;
    } extras[] = {{"steps", shape->householders},
                  {"conv", shape->conv_width},
                  {"spare", shape->spare_bytes},
                  {"bf", shape->state_type == RECURD_BF16 ? 16 : 0}};
    int used = snprintf(name, NAME_BYTES, "%s-%dx%dx%dx%d", op_describe(shape->kind)->name,
                        shape->key_heads, shape->value_heads, shape->key_dim, shape->value_dim);
    for (size_t i = 0; i < sizeof extras / sizeof *extras; i++)
        if (extras[i].value)
            used += snprintf(name + used, NAME_BYTES - (size_t)used, "-%s%d", extras[i].label,
                             extras[i].value);
}

static recurd_status choose_layer(const struct invocation *invocation, struct target *target,
                                  struct error *error)
{
    const size_t layers = recurd_model_layer_count(invocation->model);
    const int64_t index = invocation->args.layer < 0 && layers == 1 ? 0 : invocation->args.layer;
    if (target->own_model && index != 0)
        return error_set(error, RECURD_INVALID, "--layer needs a --model or a --sequence");
    if (index < 0 || index >= (int64_t)layers)
        return error_set(error, RECURD_INVALID, "model %.200s needs a --layer from 0 to %zu",
                         recurd_model_name(invocation->model), layers - 1);
    target->layer = (size_t)index;

    recurd_layer layer = {.size = sizeof layer};
    if (command_check(recurd_model_layer(invocation->model, target->layer, &layer), error))
        return error->status;
    struct op_shape *shape = &target->shape;
    *shape = (struct op_shape){.key_heads = layer.key_heads,
                               .value_heads = layer.value_heads,
                               .key_dim = layer.key_dim,
                               .value_dim = layer.value_dim,
                               .householders = layer.num_householder,
                               .conv_width = layer.conv_width,
                               .spare_bytes = layer.spare_bytes,
                               .state_type = layer.state_type};
    return op_find(layer.op, &shape->kind, error);
}

/* Compares the operator and the heads. librecurd checks the call against the rest of the layer. */
static recurd_status check_layer(const recurd_model *model, const struct target *target,
                                 const struct op_shape *file, struct error *error)
{
    const struct op_shape *held = &target->shape;
    if (held->kind == file->kind && held->key_heads == file->key_heads &&
        held->value_heads == file->value_heads && held->key_dim == file->key_dim &&
        held->value_dim == file->value_dim)
        return RECURD_OK;
    return error_set(error, RECURD_CONFLICT,
                     "the file is %s with %d/%d heads of %d x %d, but layer %zu of model %.200s is "
                     "%s with %d/%d heads of %d x %d",
                     op_describe(file->kind)->name, file->key_heads, file->value_heads,
                     file->key_dim, file->value_dim, target->layer, recurd_model_name(model),
                     op_describe(held->kind)->name, held->key_heads, held->value_heads,
                     held->key_dim, held->value_dim);
}

recurd_status target_find(struct invocation *invocation, struct target *target, struct error *error)
{
    if (command_find_model(invocation, invocation->args.sequences.items[0], error))
        return error->status;
    return invocation->model ? choose_layer(invocation, target, error) : RECURD_OK;
}

static recurd_status open_sequence(recurd_model *model, const char *id, struct target *target)
{
    recurd_sequence **sequence = &target->sequences[target->count];
    recurd_status status = recurd_open(model, id, RECURD_OPEN_NEW, sequence);
    target->created[target->count] = status == RECURD_OK;
    if (status == RECURD_CONFLICT && !target->temporary)
        status = recurd_open(model, id, RECURD_OPEN_EXISTING, sequence);
    target->count += status == RECURD_OK;
    return status;
}

static recurd_status check_ids(const struct words *ids, size_t wanted, struct error *error)
{
    for (const char **id = ids->items; *id; id++)
        for (const char **later = id + 1; *later; later++)
            if (strcmp(*id, *later) == 0)
                return error_set(error, RECURD_INVALID, "--sequence \"%.200s\" is given twice",
                                 *id);
    if (ids->count > 0 && ids->count != wanted)
        return error_set(error, RECURD_INVALID,
                         "give one --sequence for each sequence in the file: it has %zu, not %zu",
                         wanted, ids->count);
    return RECURD_OK;
}

recurd_status target_open(struct invocation *invocation, const struct batch *batch,
                          struct target *target, struct error *error)
{
    const struct words *ids = &invocation->args.sequences;
    const size_t wanted = (size_t)batch->sequences;
    if (check_ids(ids, wanted, error))
        return error->status;
    target->temporary = ids->count == 0;
    target->sequences = (recurd_sequence **)print_allocate(wanted * sizeof(recurd_sequence *));
    target->created = print_allocate(wanted * sizeof *target->created);

    struct timespec now;
    char unique[NAME_BYTES];
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(unique, sizeof unique, "recurd-cli-%d-%jx%08lx", (int)getpid(), (uintmax_t)now.tv_sec,
             now.tv_nsec);
    if (!invocation->model) {
        char name[NAME_BYTES];
        struct op_shape shape = batch->call.shape;
        shape.state_type = invocation->args.state_type;
        name_after(&shape, name);
        target->own_model = target->temporary;
        if (define_model(invocation, target->temporary ? unique : name, &shape, error) ||
            choose_layer(invocation, target, error))
            return error->status;
    }
    if (check_layer(invocation->model, target, &batch->call.shape, error))
        return error->status;
    while (target->count < wanted) {
        char made_up[2 * NAME_BYTES];
        snprintf(made_up, sizeof made_up, "%s/%zu", unique, target->count);
        const char *id = target->temporary ? made_up : ids->items[target->count];
        if (command_check(open_sequence(invocation->model, id, target), error))
            return error->status;
    }
    return RECURD_OK;
}

void target_close(struct invocation *invocation, struct target *target, bool keep)
{
    bool answering = true; /* a daemon that has stalled is waited for only once */
    for (size_t i = 0; i < target->count; i++) {
        const char *id = recurd_sequence_id(target->sequences[i]);
        if (answering && target->created[i] && (target->temporary || !keep))
            answering = recurd_delete(invocation->client, id) != RECURD_TIMEOUT;
        recurd_sequence_release(target->sequences[i]);
    }
    if (answering && target->own_model && invocation->model)
        recurd_undefine(invocation->client, recurd_model_name(invocation->model));
    free((void *)target->sequences);
    free(target->created);
}
