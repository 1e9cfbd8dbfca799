/*
 * The attention KV that a caller stores with its conversations, as an engine would. The bytes are
 * those of one page in host memory, over and over, since the daemon never looks into them. The
 * token ids are the shared prefix, and then the conversation's own.
 */
#ifndef CLIENTS_BENCH_LOAD_KV_H
#define CLIENTS_BENCH_LOAD_KV_H

#include "clients/bench/load/schedule.h"

#include <recurd/transfer.h>

/* All zero if the load has no KV. It needs closing after a failure too. */
struct kv {
    void *page;
    recurd_tensor_set *tensors;
    int32_t *tokens; /* this and the next two are those of the latest kv_describe() */
    int32_t *blocks;
    recurd_selection selection;
};

recurd_status kv_open(struct kv *kv, const struct load *load, recurd_model *model,
                      struct error *error);
void kv_close(struct kv *kv);

/* Gives the options the conversation's token ids and pages, if there is KV. */
void kv_describe(struct kv *kv, const struct load *load, const struct conversation *conversation,
                 recurd_checkpoint_options *options);

#endif
