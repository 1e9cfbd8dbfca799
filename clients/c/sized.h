/*
 * Reads and writes the public structs that begin with their size, so that fields can be added to
 * them. A size that is not set, or a field that this library is too old to know, is refused.
 */
#ifndef CLIENTS_C_SIZED_H
#define CLIENTS_C_SIZED_H

#include "protocol/ops/op.h"

#include <recurd/recurd.h>

/* Copies a struct from a caller built with an older or a newer header. */
recurd_status sized_read(void *own, size_t own_size, const void *given, const char *type,
                         struct error *error);

/* The same for element `index` of an array of them. */
recurd_status sized_read_element(void *own, size_t own_size, const void *array, size_t index,
                                 const char *type, struct error *error);

/* The other way: fills as much as the caller's struct has room for. */
recurd_status sized_write(void *given, const void *own, size_t own_size, const char *type,
                          struct error *error);

/* The stride is settled. If `token_stride` is NULL, the tensor must be dense. */
recurd_status sized_read_tensor(const recurd_tensor *array, size_t index, const char **name,
                                struct tensor *tensor, int64_t *token_stride, struct error *error);

/* Gathers a call's inputs, and its options, by name. */
recurd_status sized_read_inputs(const recurd_tensor *inputs, size_t count, struct op_call *call,
                                struct error *error);
recurd_status sized_read_options(const recurd_option *options, size_t count, struct op_call *call,
                                 struct error *error);

#endif
