#include "clients/bench/harness/flag.h"

#include "protocol/base/dtype.h"

#include <stdlib.h>
#include <string.h>

recurd_status flag_take_integer(const char **text, const char *separators, int32_t least,
                                int32_t most, int32_t *value, struct error *error)
{
    char *end = NULL;
    const long long number = strtoll(*text, &end, 10);
    if (end == *text || !strchr(separators, *end) || number < least || number > most)
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a whole number from %d to %d",
                         *text, least, most);
    *value = (int32_t)number;
    *text = end + (*end != '\0');
    return RECURD_OK;
}

recurd_status flag_integer(const char *text, int32_t least, int32_t most, int32_t *value,
                           struct error *error)
{
    return flag_take_integer(&text, "", least, most, value, error);
}

recurd_status flag_heads(const char *text, struct op_shape *shape, struct error *error)
{
    if (flag_take_integer(&text, "/,:", 1, OP_MAX_HEADS, &shape->key_heads, error) != RECURD_OK)
        return error->status;
    shape->value_heads = shape->key_heads;
    return *text ? flag_integer(text, 1, OP_MAX_HEADS, &shape->value_heads, error) : RECURD_OK;
}

recurd_status flag_refuse(const char *word, bool lacks_value, struct error *error)
{
    return error_set(error, RECURD_INVALID, "%.64s %s; see --help", word,
                     lacks_value ? "needs a value" : "is not an option");
}

recurd_status flag_parse(int argc, char **argv, const struct option *options, flag_apply_fn *apply,
                         void *context, struct error *error)
{
    int index = 0;
    for (int option; (option = getopt_long(argc, argv, ":h", options, &index)) != -1;) {
        if (option == '?' || option == ':')
            return flag_refuse(argv[optind - 1], option == ':', error);
        if (apply(option, optarg, context, error))
            return error_wrap(error, "--%s", options[index].name);
    }
    return optind < argc ? flag_refuse(argv[optind], false, error) : RECURD_OK;
}

recurd_status flag_model(int option, const char *value, struct op_shape *shape, recurd_dtype *dtype,
                         struct error *error)
{
    if (option == 'H')
        return flag_heads(value, shape, error);
    if (option != 't')
        return flag_integer(value, 1, OP_MAX_HEAD_DIM,
                            option == 'K' ? &shape->key_dim : &shape->value_dim, error);
    if (!dtype_parse(value, dtype))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not bf16, fp16 or fp32", value);
    return RECURD_OK;
}
