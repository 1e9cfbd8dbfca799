/*
 * Checks an advance's arguments against its operator, finds shared tensors in the client's buffers,
 * and puts it all in the protocol's terms. A mistake is RECURD_INVALID, and names the layer.
 */
#ifndef CLIENTS_C_ADVANCE_OUTLINE_H
#define CLIENTS_C_ADVANCE_OUTLINE_H

#include "clients/c/advance/split.h"
#include "clients/c/connection/buffer.h"

/* What is needed only until the last piece has been sent. */
struct outline {
    const recurd_model *model;
    struct op_call op;
    struct advance_entry whole;
    const char *input_names[OP_INPUT_COUNT];
    struct tensor inputs[OP_INPUT_COUNT];
    const char *option_names[OP_MAX_OPTIONS];
    double options[OP_MAX_OPTIONS];
    struct claim *claims;
    int32_t *cu_seqlens; /* of a piece */

    /* The shared path. An input's place has no buffer if it is a parameter that travels inline. */
    const recurd_buffer *buffer; /* the output's; NULL on the inline path */
    struct shared_place output;
    struct shared_place places[OP_INPUT_COUNT];
    const char *shared_names[OP_INPUT_COUNT];
    struct shared_tensor shared_inputs[OP_INPUT_COUNT];
    struct tensor shared_shapes[OP_INPUT_COUNT];
};

/* The model that all the sequences belong to. `*model` starts as NULL. It needs no lock. */
recurd_status outline_find_model(const recurd_advance_args *args, const recurd_model **model,
                                 struct error *error);

/* Fills an outline that has its model. It must be released even if this fails. */
recurd_status outline_check(const recurd_advance_args *args, struct outline *outline,
                            struct error *error);

void outline_release(struct outline *outline);

/* Scans a split call for NaN, which the daemon would find only after applying some pieces. */
recurd_status outline_check_finite(const struct outline *outline, struct error *error);

struct split outline_plan_split(const recurd_client *client, struct outline *outline);

/* Lists the piece's part of each input, and the options that are not at their default. */
void outline_list_arguments(struct outline *outline, struct advance_entry *entry,
                            struct piece piece);

#endif
