/* RWKV-7's key update on its own. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/reader.h"
#include "protocol/base/dtype.h"

enum {
    PIECE_CHANNELS = 1024,
    PIECE_TOKENS = 16, /* for one thread at a time */
    ELEMENTS_PER_NS = 2
};

struct update_job {
    struct job job;
    struct key_update update;
};

static void update_piece(const struct key_update *update, int64_t token, int32_t first)
{
    const int32_t left = update->channels - first;
    const int32_t count = left < PIECE_CHANNELS ? left : PIECE_CHANNELS;
    float k[PIECE_CHANNELS];
    float rate[PIECE_CHANNELS];
    float ka[PIECE_CHANNELS];
    reader_load(&update->k, token, first, k, count);
    reader_load(&update->rate, token, first, rate, count);
    reader_load(&update->ka, 0, first, ka, count);
    for (int32_t i = 0; i < count; i++)
        k[i] *= 1 + (rate[i] - 1) * ka[i];
    const size_t offset = (size_t)(token * update->channels + first) * dtype_bytes(update->k.dtype);
    dtype_from_f32(update->k.dtype, k, (char *)update->output + offset, (size_t)count);
}

static void update_tokens(const struct job *job, int64_t item, void *scratch)
{
    (void)scratch;
    const struct key_update *update = &((const struct update_job *)job)->update;
    for (int64_t t = item * PIECE_TOKENS; t < (item + 1) * PIECE_TOKENS && t < update->tokens; t++)
        for (int32_t first = 0; first < update->channels; first += PIECE_CHANNELS)
            update_piece(update, t, first);
}

recurd_status cpu_update_keys(struct device_stream *stream, const struct key_update *update,
                              struct error *error)
{
    const struct update_job self = {
        .job = {.run = update_tokens,
                .bytes = sizeof self,
                .items = (update->tokens + PIECE_TOKENS - 1) / PIECE_TOKENS,
                .cost_ns = update->tokens * update->channels / ELEMENTS_PER_NS},
        .update = *update,
    };
    return cpu_stream_submit(stream, &self.job, error);
}
