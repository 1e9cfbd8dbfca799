/* What can be read straight from the descriptors: names, options, and what goes with what. */
#include "protocol/ops/op.h"

#include <float.h>
#include <math.h>
#include <string.h>

recurd_status op_find(const char *name, enum op_kind *kind, struct error *error)
{
    for (enum op_kind i = 0; i < OP_KIND_COUNT; i++) {
        if (strcmp(name, op_describe(i)->name) == 0) {
            *kind = i;
            return RECURD_OK;
        }
    }
    error_set(error, RECURD_INVALID, "there is no operator \"%.64s\"", name);
    for (enum op_kind i = 0; i < OP_KIND_COUNT; i++)
        error_offer(error, i, op_describe(i)->name);
    return RECURD_INVALID;
}

static const struct op_tensor_spec *tensor_named(const struct op_descriptor *op, const char *name)
{
    for (size_t i = 0; i < op->tensor_count; i++)
        if (strcmp(name, op->tensors[i].name) == 0)
            return &op->tensors[i];
    return NULL;
}

recurd_status op_find_tensor(enum op_kind kind, const char *name,
                             const struct op_tensor_spec **spec, struct error *error)
{
    const struct op_descriptor *op = op_describe(kind);
    *spec = tensor_named(op, name);
    if (*spec)
        return RECURD_OK;
    error_set(error, RECURD_INVALID, "%s has no tensor \"%.64s\"", op->name, name);
    for (size_t i = 0; i < op->tensor_count; i++)
        error_offer(error, i, op->tensors[i].name);
    return RECURD_INVALID;
}

recurd_status op_find_option(enum op_kind kind, const char *name,
                             const struct op_option_spec **spec, struct error *error)
{
    const struct op_descriptor *op = op_describe(kind);
    for (size_t i = 0; i < op->option_count; i++) {
        if (strcmp(name, op->options[i].name) == 0) {
            *spec = &op->options[i];
            return RECURD_OK;
        }
    }
    if (tensor_named(op, name))
        return error_set(error, RECURD_INVALID, "%s must be a tensor, not a number or a flag",
                         name);
    error_set(error, RECURD_INVALID, "%s has no option \"%.64s\"", op->name, name);
    for (size_t i = 0; i < op->option_count; i++)
        error_offer(error, i, op->options[i].name);
    return RECURD_INVALID;
}

const struct op_tensor_spec *op_tensor(enum op_kind kind, enum op_input input)
{
    const struct op_descriptor *op = op_describe(kind);
    for (size_t i = 0; i < op->tensor_count; i++)
        if (op->tensors[i].input == input)
            return &op->tensors[i];
    return NULL;
}

unsigned op_parameter_inputs(enum op_kind kind)
{
    const struct op_descriptor *op = op_describe(kind);
    unsigned inputs = 0;
    for (size_t i = 0; i < op->tensor_count; i++)
        if (op_is_parameter(&op->tensors[i]))
            inputs |= 1U << op->tensors[i].input;
    return inputs;
}

static bool has_option(enum op_kind kind, size_t offset)
{
    const struct op_descriptor *op = op_describe(kind);
    for (size_t i = 0; i < op->option_count; i++)
        if (op->options[i].offset == offset)
            return true;
    return false;
}

struct op_options op_default_options(const struct op_shape *shape)
{
    const bool scaled =
        has_option(shape->kind, offsetof(struct op_options, scale)) && shape->key_dim > 0;
    return (struct op_options){.scale = scaled ? (float)(1 / sqrt(shape->key_dim)) : 1,
                               .householders = shape->householders ? shape->householders : 1,
                               .dt_max = FLT_MAX};
}

size_t op_list_options(const struct op_shape *shape, const struct op_options *options,
                       const char **names, double *values)
{
    const struct op_descriptor *op = op_describe(shape->kind);
    const struct op_options defaults = op_default_options(shape);
    size_t count = 0;
    for (size_t i = 0; i < op->option_count; i++) {
        names[count] = op->options[i].name;
        values[count] = op_option_value(&op->options[i], options);
        count += values[count] != op_option_value(&op->options[i], &defaults);
    }
    return count;
}

double op_option_value(const struct op_option_spec *spec, const struct op_options *options)
{
    const void *field = (const char *)options + spec->offset;
    if (spec->type == OP_OPTION_FLAG)
        return *(const bool *)field;
    if (spec->type == OP_OPTION_COUNT)
        return *(const int32_t *)field;
    return *(const float *)field;
}

bool op_same_options(enum op_kind kind, const struct op_options *a, const struct op_options *b)
{
    const struct op_descriptor *op = op_describe(kind);
    for (size_t i = 0; i < op->option_count; i++)
        if (op_option_value(&op->options[i], a) != op_option_value(&op->options[i], b))
            return false;
    return true;
}

recurd_status op_check_options(const struct op_shape *shape, const struct op_options *options,
                               struct error *error)
{
    const int32_t steps = op_default_options(shape).householders;
    if (!isfinite(options->scale))
        return error_set(error, RECURD_INVALID, "scale is not finite");
    if (options->householders != steps)
        return error_set(error, RECURD_INVALID, "num_householder is %d, but the layer's is %d",
                         options->householders, steps);
    if (options->lower_bound > 0)
        return error_set(error, RECURD_INVALID, "lower_bound is %g, but must be negative",
                         options->lower_bound);
    if (options->dt_min > options->dt_max)
        return error_set(error, RECURD_INVALID, "dt_min is %g, which is above dt_max, %g",
                         options->dt_min, options->dt_max);
    return RECURD_OK;
}

static const struct op_tensor_spec *first_of(enum op_kind kind, unsigned inputs)
{
    return op_tensor(kind, (enum op_input)__builtin_ctz(inputs));
}

static recurd_status check_needs(enum op_kind kind, const char *subject, unsigned missing,
                                 struct error *error)
{
    if (missing == 0)
        return RECURD_OK;
    const struct op_tensor_spec *spec = first_of(kind, missing);
    return error_set(error, RECURD_INVALID, "%s needs %s%s", subject, spec->name,
                     op_is_parameter(spec) ? ", in the call or the model" : "");
}

static recurd_status check_tensor(enum op_kind kind, const struct op_tensor_spec *spec,
                                  unsigned given, unsigned present, struct error *error)
{
    const unsigned own = 1U << spec->input;
    if (!(given & own) && spec->required && !(present & spec->replaced_by))
        return check_needs(kind, op_describe(kind)->name, own & ~present, error);
    if (!(given & own))
        return RECURD_OK;
    if (given & spec->replaced_by)
        return error_set(error, RECURD_INVALID, "%s takes the place of %s: give one of them",
                         first_of(kind, given & spec->replaced_by)->name, spec->name);
    return check_needs(kind, spec->name, spec->needs_inputs & ~present, error);
}

static recurd_status check_option(enum op_kind kind, const struct op_option_spec *spec,
                                  const struct op_options *options, unsigned present,
                                  struct error *error)
{
    const struct op_option_spec *needed = NULL;
    if (op_option_value(spec, options) == 0)
        return RECURD_OK;
    if (check_needs(kind, spec->name, spec->needs_inputs & ~present, error) ||
        (spec->needs_option && op_find_option(kind, spec->needs_option, &needed, error)))
        return error->status;
    if (needed && op_option_value(needed, options) == 0)
        return error_set(error, RECURD_INVALID, "%s needs %s", spec->name, needed->name);
    return RECURD_OK;
}

recurd_status op_check_presence(const struct op_shape *shape, const struct op_options *options,
                                unsigned given, unsigned held, struct error *error)
{
    const struct op_descriptor *op = op_describe(shape->kind);
    const unsigned present = given | held;
    for (size_t i = 0; i < op->tensor_count; i++)
        if (check_tensor(shape->kind, &op->tensors[i], given, present, error))
            return error->status;
    for (size_t i = 0; i < op->option_count; i++)
        if (check_option(shape->kind, &op->options[i], options, present, error))
            return error->status;
    return check_needs(shape->kind, "the convolution",
                       shape->conv_width ? 1U << OP_CONV_WEIGHT & ~present : 0, error);
}
