/* The values of flags that recurd-bench's commands have in common. */
#ifndef CLIENTS_BENCH_FLAG_H
#define CLIENTS_BENCH_FLAG_H

#include "protocol/op.h"

/* Reads up to the end or one of `separators`, and steps past that. */
recurd_status flag_take_integer(const char **text, const char *separators, int32_t least,
                                int32_t most, int32_t *value, struct error *error);

recurd_status flag_integer(const char *text, int32_t least, int32_t most, int32_t *value,
                           struct error *error);

/* "16/32" for key and value heads, or one number for both. */
recurd_status flag_heads(const char *text, struct op_shape *shape, struct error *error);

/* For a word that getopt did not take. */
recurd_status flag_refuse(const char *word, bool lacks_value, struct error *error);

#endif
