/*
 * Writing a flag is a job, and waiting for one is a job that is held until the flag is there.
 * A wait has no time-out.
 */
#include "kernels/cpu/cpu.h"

struct flag_job {
    struct job job;
    uint32_t *written;
    const uint32_t *awaited;
    uint32_t value;
};

static void write_flag(const struct job *job, int64_t item, void *scratch)
{
    (void)item;
    (void)scratch;
    const struct flag_job *self = (const struct flag_job *)job;
    if (self->written)
        __atomic_store_n(self->written, self->value, __ATOMIC_RELEASE);
}

static bool is_behind(const struct job *job)
{
    const struct flag_job *self = (const struct flag_job *)job;
    return (int32_t)(__atomic_load_n(self->awaited, __ATOMIC_ACQUIRE) - self->value) < 0;
}

recurd_status cpu_flag_write(struct device_stream *stream, uint32_t *flag, uint32_t value,
                             struct error *error)
{
    struct flag_job self = {{.run = write_flag, .bytes = sizeof self, .items = 1}, .value = value};
    self.written = flag;
    return cpu_stream_submit(stream, &self.job, error);
}

recurd_status cpu_flag_wait(struct device_stream *stream, const uint32_t *flag, uint32_t value,
                            struct error *error)
{
    const struct flag_job self = {
        .job = {.run = write_flag, .is_held = is_behind, .bytes = sizeof self, .items = 1},
        .awaited = flag,
        .value = value,
    };
    return cpu_stream_submit(stream, &self.job, error);
}
