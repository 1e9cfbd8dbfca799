/* Makes a back end's table from its functions, which are named PREFIX_ENTRY, as in cpu_alloc(). */
#ifndef KERNELS_BACKEND_TABLE_H
#define KERNELS_BACKEND_TABLE_H

#include "kernels/backend.h"

/* The entries of `struct backend` that may not be NULL. */
/* clang-format off */
#define BACKEND_ENTRIES(X, p)                                                                      \
    X(p, close) X(p, alloc) X(p, free) X(p, pin) X(p, unpin) X(p, locate)                          \
    X(p, arena_create) X(p, arena_grow) X(p, arena_export) X(p, arena_import) X(p, arena_destroy)  \
    X(p, stream_create) X(p, stream_destroy) X(p, stream_is_recording)                             \
    X(p, copy) X(p, copy_strided) X(p, fill) X(p, flag_write) X(p, flag_wait)                      \
    X(p, event_create) X(p, event_destroy) X(p, event_record) X(p, event_poll) X(p, event_wait)    \
    X(p, event_elapsed) X(p, graph_begin) X(p, graph_end) X(p, graph_launch) X(p, graph_destroy)   \
    X(p, plan) X(p, launch) X(p, profile) X(p, ring_bytes) X(p, fold) X(p, update_keys)
/* clang-format on */

/* Each is an X for BACKEND_ENTRIES(): the function's prototype, and its place in the table. */
#define BACKEND_PROTOTYPE(prefix, entry) __typeof__(*(struct backend){0}.entry) prefix##_##entry;
#define BACKEND_INITIALISER(prefix, entry) .entry = prefix##_##entry,

#endif
