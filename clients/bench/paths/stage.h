/* What all measurements of `recurd-bench paths` share: the daemon, a stream, and the inputs. */
#ifndef CLIENTS_BENCH_PATHS_STAGE_H
#define CLIENTS_BENCH_PATHS_STAGE_H

#include "clients/bench/harness/visit.h"
#include "kernels/advance.h"

enum {
    STAGE_INPUTS = OP_BETA + 1
};

/* Set the first three and clear the rest. */
struct stage {
    struct op_shape shape;
    recurd_dtype dtype;
    int32_t layers;

    char name[VISIT_NAME_BYTES];
    recurd_client *client;
    recurd_model *model;
    recurd_attachment *attachment;
    struct device *device; /* the daemon's, as this process has it */
    struct device_stream *stream;
    struct device_event *event;
    struct advance_tensor inputs[STAGE_INPUTS]; /* on the host; every layer gets the same */
};

/* Close it after a failure too. */
recurd_status stage_open(struct stage *stage, const char *url, struct error *error);
void stage_close(struct stage *stage);

recurd_status stage_generate(struct stage *stage, int32_t tokens, struct error *error);

/* Waits for the stream. */
recurd_status stage_wait(struct stage *stage, struct error *error);

/* Copies between any two kinds of memory, and waits. */
recurd_status stage_copy(struct stage *stage, void *to, const void *from, size_t bytes,
                         struct error *error);

/*
 * Holds the last value head of `outputs`, in host memory, against float64: a new sequence has taken
 * in these tokens of the inputs `rounds` times, and the outputs are those of the last round.
 */
recurd_status stage_check(const struct stage *stage, int32_t first_token, int32_t tokens,
                          int rounds, const char *outputs, double *relative_error,
                          struct error *error);

#endif
