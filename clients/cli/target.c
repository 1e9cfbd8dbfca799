#include "clients/cli/target.h"

#include "clients/cli/arguments.h"
#include "clients/cli/handle.h"
#include "protocol/base/dtype.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    NAME_BYTES = 128
};

/* The value of the first --sequence from `*cursor` on, or NULL. */
static const char *next_id(const struct invocation *invocation, size_t *cursor)
{
    while (*cursor < invocation->count) {
        const struct argument *argument = &invocation->arguments[(*cursor)++];
        if (argument->name && strcmp(argument->name, "sequence") == 0)
            return argument->value;
    }
    return NULL;
}

static recurd_status define_model(struct target *target, const char *name,
                                  const struct op_shape *shape)
{
    const recurd_layer layer = RECURD_INIT(
        recurd_layer, .op = op_describe(shape->kind)->name, .key_heads = shape->key_heads,
        .value_heads = shape->value_heads, .key_dim = shape->key_dim, .value_dim = shape->value_dim,
        .num_householder = shape->householders, .conv_width = shape->conv_width,
        .spare_bytes = shape->spare_bytes, .state_type = shape->state_type);
    return recurd_define(
        target->client,
        &RECURD_INIT(recurd_model_definition, .name = name, .layers = &layer, .layer_count = 1),
        &target->model);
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

/* The one named, or that of the first sequence. There may be neither. */
static recurd_status find_existing_model(const struct invocation *invocation, struct target *target)
{
    const char *named = arguments_value(invocation, "model");
    const char *id = next_id(invocation, &(size_t){0});
    if (named)
        return recurd_find_model(target->client, named, &target->model);
    return id ? handle_find_model(target->client, id, &target->model) : RECURD_OK;
}

/* Failing that, the model is one layer of the file's shape. */
static recurd_status find_model(const struct invocation *invocation, const struct op_shape *shape,
                                const char *unique, struct target *target)
{
    const recurd_status status = find_existing_model(invocation, target);
    if (status || target->model)
        return status;
    char name[NAME_BYTES];
    name_after(shape, name);
    target->own_model = target->temporary;
    return define_model(target, target->temporary ? unique : name, shape);
}

static recurd_status choose_layer(const struct invocation *invocation, struct target *target,
                                  struct error *error)
{
    const size_t layers = recurd_model_layer_count(target->model);
    const char *model = recurd_model_name(target->model);
    double index = layers == 1 ? 0 : -1;
    if (arguments_number(invocation, "layer", &index, error))
        return error->status;
    if (target->own_model && index != 0)
        return error_set(error, RECURD_INVALID, "--layer needs a --model or a --sequence");
    if (index < 0 || index >= (double)layers || index != floor(index))
        return error_set(error, RECURD_INVALID, "model %.200s needs a --layer from 0 to %zu", model,
                         layers - 1);
    target->layer = (size_t)index;

    recurd_layer layer = {.size = sizeof layer};
    if (command_check(recurd_model_layer(target->model, target->layer, &layer), error))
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

/* The file need not show the rest of the layer, which librecurd checks the call against. */
static recurd_status check_layer(const struct target *target, const struct op_shape *file,
                                 struct error *error)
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
                     file->key_dim, file->value_dim, target->layer,
                     recurd_model_name(target->model), op_describe(held->kind)->name,
                     held->key_heads, held->value_heads, held->key_dim, held->value_dim);
}

recurd_status target_find_shape(const struct invocation *invocation, struct op_shape *shape,
                                struct error *error)
{
    struct target target = {.client = invocation->client};
    if (command_check(find_existing_model(invocation, &target), error))
        return error->status;
    if (!target.model)
        return error_set(error, RECURD_INVALID, "give a --model, or a --sequence that exists");
    const recurd_status status = choose_layer(invocation, &target, error);
    *shape = target.shape;
    recurd_model_release(target.model);
    return status;
}

static recurd_status open_sequence(struct target *target, const char *id)
{
    recurd_sequence **sequence = &target->sequences[target->count];
    recurd_status status = recurd_open(target->model, id, RECURD_OPEN_NEW, sequence);
    target->created[target->count] = status == RECURD_OK;
    if (status == RECURD_CONFLICT && !target->temporary)
        status = recurd_open(target->model, id, RECURD_OPEN_EXISTING, sequence);
    target->count += status == RECURD_OK;
    return status;
}

static recurd_status check_ids(const struct invocation *invocation, size_t wanted,
                               struct error *error)
{
    size_t named = 0;
    const char *id;
    for (size_t cursor = 0; (id = next_id(invocation, &cursor)); named++) {
        const char *later;
        for (size_t rest = cursor; (later = next_id(invocation, &rest));)
            if (strcmp(id, later) == 0)
                return error_set(error, RECURD_INVALID, "--sequence \"%.200s\" is given twice", id);
    }
    if (named > 0 && named != wanted)
        return error_set(error, RECURD_INVALID,
                         "give one --sequence for each sequence in the file: it has %zu, not %zu",
                         wanted, named);
    return RECURD_OK;
}

recurd_status target_open(const struct invocation *invocation, const struct batch *batch,
                          struct target *target, struct error *error)
{
    const size_t wanted = (size_t)batch->sequences;
    if (check_ids(invocation, wanted, error))
        return error->status;
    target->client = invocation->client;
    target->temporary = !arguments_value(invocation, "sequence");
    target->sequences = calloc(wanted, sizeof(recurd_sequence *));
    target->created = calloc(wanted, sizeof *target->created);
    if (!target->sequences || !target->created)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %zu sequences", wanted);

    struct timespec now;
    char unique[NAME_BYTES];
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(unique, sizeof unique, "recurd-cli-%d-%jx%08lx", (int)getpid(), (uintmax_t)now.tv_sec,
             now.tv_nsec);
    struct op_shape shape = batch->call.shape;
    const char *state_type = arguments_value(invocation, "state-type");
    if (state_type && !dtype_parse(state_type, &shape.state_type))
        return error_set(error, RECURD_INVALID, "--state-type must be fp32 or bf16, not \"%.64s\"",
                         state_type);
    if (command_check(find_model(invocation, &shape, unique, target), error) ||
        choose_layer(invocation, target, error) || check_layer(target, &shape, error))
        return error->status;
    for (size_t cursor = 0; target->count < wanted;) {
        char id[2 * NAME_BYTES];
        snprintf(id, sizeof id, "%s/%zu", unique, target->count);
        if (command_check(
                open_sequence(target, target->temporary ? id : next_id(invocation, &cursor)),
                error))
            return error->status;
    }
    return RECURD_OK;
}

void target_close(struct target *target, bool keep)
{
    bool answering = true; /* a daemon that has stalled is waited for only once */
    for (size_t i = 0; i < target->count; i++) {
        if (answering && target->created[i] && (target->temporary || !keep))
            answering = recurd_delete(target->client, recurd_sequence_id(target->sequences[i])) !=
                        RECURD_TIMEOUT;
        recurd_sequence_release(target->sequences[i]);
    }
    if (target->model) {
        if (answering && target->own_model)
            recurd_undefine(target->client, recurd_model_name(target->model));
        recurd_model_release(target->model);
    }
    free(target->sequences);
    free(target->created);
}
