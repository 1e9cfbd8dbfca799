/* The values of flags that recurd-bench's commands have in common. */
#ifndef CLIENTS_BENCH_HARNESS_FLAG_H
#define CLIENTS_BENCH_HARNESS_FLAG_H

#include "protocol/ops/op.h"

#include <getopt.h>

/* Reads up to the end or one of `separators`, and steps past that. */
recurd_status flag_take_integer(const char **text, const char *separators, int32_t least,
                                int32_t most, int32_t *value, struct error *error);

recurd_status flag_integer(const char *text, int32_t least, int32_t most, int32_t *value,
                           struct error *error);

/* "16/32" for key and value heads, or one number for both. */
recurd_status flag_heads(const char *text, struct op_shape *shape, struct error *error);

/* For a word that getopt did not take. */
recurd_status flag_refuse(const char *word, bool lacks_value, struct error *error);

typedef recurd_status flag_apply_fn(int option, const char *value, void *context,
                                    struct error *error);

/* Hands each flag to `apply`, and refuses any other word. The only short flag is -h. */
recurd_status flag_parse(int argc, char **argv, const struct option *options, flag_apply_fn *apply,
                         void *context, struct error *error);

/* The flags for a layer's shape and type: their entries for getopt, their help, and their values.
 */
#define FLAG_MODEL_OPTIONS                                                                         \
    {"heads", required_argument, NULL, 'H'}, {"key-dim", required_argument, NULL, 'K'},            \
        {"value-dim", required_argument, NULL, 'V'},                                               \
    {                                                                                              \
        "dtype", required_argument, NULL, 't'                                                      \
    }

#define FLAG_MODEL_HELP                                                                            \
    "  --heads K/V          key and value heads (16/32)\n"                                         \
    "  --key-dim N          K (128)\n"                                                             \
    "  --value-dim N        V (128)\n"                                                             \
    "  --dtype TYPE         bf16 (the default), fp16 or fp32; gates and states are fp32\n"

recurd_status flag_model(int option, const char *value, struct op_shape *shape, recurd_dtype *dtype,
                         struct error *error);

#endif
