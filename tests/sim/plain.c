#include "tests/sim/plain.h"

#include "kernels/advance.h"

#include <assert.h>
#include <string.h>

struct model *plain_create_model(const char *tenant, const char *name, int32_t size)
{
    const struct layer_definition layer = {"gated_delta_rule", size, size, 20, 24};
    const struct layer_definition layers[PLAIN_LAYERS] = {layer, layer, layer};
    const struct model_definition definition = {name, "r1", {layers, PLAIN_LAYERS, NULL}};
    struct model *model = NULL;
    struct error error;
    const recurd_status status = model_create(tenant, &definition, &model, &error);
    assert(status == RECURD_OK);
    return model;
}

void plain_extend(struct history *history, int64_t count, struct rng *rng)
{
    assert(count <= PLAIN_MAX_TOKENS);
    while (history->count < count)
        history->tokens[history->count++] = rng_one_in(rng, 4);
}

struct prompt *plain_prompt(const struct history *history, int64_t count)
{
    const struct context_span image = {PLAIN_CONTEXT_START, 40, 5, "image"};
    struct error error;
    struct prompt *prompt =
        prompt_create_in((struct context){&image, history->salt == 2}, history->tokens,
                         (size_t)count, history->salt == 1 ? "pepper" : NULL, &error);
    assert(prompt);
    return prompt;
}

/* Word i of the pattern is i + 1 times this. */
static uint64_t stride_of(const struct history *history, int64_t position, int32_t use)
{
    uint64_t hash = synth_bits(history->salt == 1, (uint64_t)use);
    for (int64_t i = 0; i < position; i++)
        hash = synth_bits(hash + (history->salt == 2 && i == PLAIN_CONTEXT_START),
                          (uint64_t)history->tokens[i]);
    return position > 0 ? hash | 1 : 0;
}

void plain_fill(const struct history *history, int64_t position, int32_t use, void *to,
                size_t bytes)
{
    const uint64_t stride = stride_of(history, position, use);
    for (uint64_t at = 0, word = stride; at < bytes; at += sizeof word, word += stride)
        memcpy((char *)to + at, &word, sizeof word);
}

bool plain_matches(const struct history *history, int64_t position, int32_t use, const void *data,
                   size_t bytes)
{
    if (position > history->count)
        return false;
    const uint64_t stride = stride_of(history, position, use);
    for (uint64_t at = 0, word = stride; at < bytes; at += sizeof word, word += stride)
        if (memcmp((const char *)data + at, &word, sizeof word) != 0)
            return false;
    return true;
}

void plain_fill_layer(const struct history *history, int64_t position, const struct model *model,
                      int32_t layer, char *slot)
{
    const struct model_layer *place = &model->layers[layer];
    const struct advance_progress progress = {position};
    plain_fill(history, position, layer, slot + place->state_offset,
               op_layout(&place->shape).bytes);
    memcpy(slot + place->progress_offset, &progress, sizeof progress);
}

bool plain_layer_matches(const struct history *history, int64_t position, const struct model *model,
                         int32_t layer, const char *slot)
{
    const struct model_layer *place = &model->layers[layer];
    struct advance_progress progress;
    memcpy(&progress, slot + place->progress_offset, sizeof progress);
    return progress.position == position &&
           plain_matches(history, position, layer, slot + place->state_offset,
                         op_layout(&place->shape).bytes);
}

static void flip(size_t block_bytes, unsigned char *block, const unsigned char *ring)
{
    for (size_t i = 0; i < PLAIN_RING_BYTES; i++)
        block[i * block_bytes / PLAIN_RING_BYTES] ^= ring[i];
}

void plain_fold(size_t block_bytes, void *block, void *ring)
{
    flip(block_bytes, block, ring);
    memset(ring, 0, PLAIN_RING_BYTES);
}

void plain_fold_layer(const struct model *model, int32_t layer, char *slot)
{
    const struct model_layer *place = &model->layers[layer];
    if (place->ring_bytes > 0)
        plain_fold(op_layout(&place->shape).bytes, slot + place->state_offset,
                   slot + place->ring_offset);
}

void plain_defer_layer(const struct model *model, int32_t layer, char *slot, int64_t position)
{
    const struct model_layer *place = &model->layers[layer];
    if (place->ring_bytes == 0)
        return;
    unsigned char *ring = (unsigned char *)slot + place->ring_offset;
    for (size_t i = 0; i < PLAIN_RING_BYTES; i++)
        ring[i] = (unsigned char)synth_bits((uint64_t)(position * PLAIN_LAYERS + layer), i);
    flip(op_layout(&place->shape).bytes, (unsigned char *)slot + place->state_offset, ring);
}
