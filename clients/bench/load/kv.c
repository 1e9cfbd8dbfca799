#include "clients/bench/load/kv.h"

#include "clients/bench/harness/program.h"

#include <stdlib.h>

recurd_status kv_open(struct kv *kv, const struct load *load, recurd_model *model,
                      struct error *error)
{
    if (load->kv_bytes == 0)
        return RECURD_OK;
    const int64_t bytes = load->page_tokens * load->kv_bytes;
    const size_t words = (size_t)bytes / sizeof(uint64_t) + 1;
    uint64_t *noise = kv->page = program_alloc(words, sizeof *noise); /* no disk can compress it */
    for (size_t i = 0; i < words; i++)
        noise[i] = synth_bits(load->options.model.seed, i);
    const recurd_view view = RECURD_INIT(recurd_view, .data = kv->page, .element_bytes = 1,
                                         .rank = 3, .shape = {1, load->page_tokens, load->kv_bytes},
                                         .strides = {bytes, load->kv_bytes, 1});
    const recurd_tensor_set_args args =
        RECURD_INIT(recurd_tensor_set_args, .pages = &view, .page_count = 1);
    return check_call(recurd_tensor_set_create(model, &args, &kv->tensors), error);
}

void kv_close(struct kv *kv)
{
    recurd_tensor_set_release(kv->tensors);
    free(kv->page);
    free(kv->tokens);
    free(kv->blocks);
}

void kv_describe(struct kv *kv, const struct load *load, const struct conversation *conversation,
                 recurd_checkpoint_options *options)
{
    const size_t count = (size_t)conversation->position;
    const size_t blocks = kv->tensors ? (count + load->page_tokens - 1) / load->page_tokens : 0;
    if (blocks == 0)
        return;
    free(kv->tokens);
    free(kv->blocks);
    kv->tokens = program_alloc(count, sizeof *kv->tokens);
    kv->blocks = program_alloc(blocks, sizeof *kv->blocks);
    for (size_t i = 0; i < count; i++)
        kv->tokens[i] = i < (size_t)load->prefix_tokens
                            ? load->prefix[i]
                            : (int32_t)(synth_bits(~conversation->number, i) % INT32_MAX);
    kv->selection = RECURD_INIT(recurd_selection, .tensors = kv->tensors, .blocks = kv->blocks,
                                .block_count = blocks, .block_lists = 1);
    options->tokens = kv->tokens;
    options->token_count = count;
    options->pages = &kv->selection;
}
