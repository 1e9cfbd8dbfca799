#include "server/io/reclaimer.h"

#include "protocol/base/clock.h"

#include <string.h>
#include <unistd.h>

static void close_oldest(struct reclaimer *self)
{
    const int file = self->files[0];
    uv_mutex_unlock(&self->mutex);
    close(file);
    uv_mutex_lock(&self->mutex);
    memmove(self->files, self->files + 1, --self->count * sizeof *self->files);
    memmove(self->bytes, self->bytes + 1, self->count * sizeof *self->bytes);
    uv_cond_broadcast(&self->changed);
}

static void serve(void *argument)
{
    struct reclaimer *self = argument;
    uv_mutex_lock(&self->mutex);
    while (!self->stopping) {
        const bool urgent = self->count > self->most_left;
        const int64_t left_ns = self->due_ns - clock_now_ns();
        if (!urgent && (self->count == 0 || self->readers > 0))
            uv_cond_wait(&self->changed, &self->mutex);
        else if (!urgent && left_ns > 0)
            uv_cond_timedwait(&self->changed, &self->mutex, (uint64_t)left_ns);
        else
            close_oldest(self);
    }
    uv_mutex_unlock(&self->mutex);
}

/* With the mutex held. */
static void shrink_to(struct reclaimer *self, size_t count)
{
    self->most_left = count;
    while (self->count > count) {
        uv_cond_broadcast(&self->changed);
        uv_cond_wait(&self->changed, &self->mutex);
    }
    self->most_left = RECLAIMER_MOST_FILES;
}

/* With the mutex held. */
static void begin_pause(struct reclaimer *self)
{
    self->due_ns = clock_now_ns() + RECLAIMER_PAUSE_MS * INT64_C(1000000);
    if (self->count > 0)
        uv_cond_broadcast(&self->changed);
}

int reclaimer_start(struct reclaimer *reclaimer)
{
    *reclaimer = (struct reclaimer){.most_left = RECLAIMER_MOST_FILES};
    int failure = uv_mutex_init(&reclaimer->mutex);
    if (!failure)
        failure = uv_cond_init(&reclaimer->changed);
    if (!failure)
        failure = uv_thread_create(&reclaimer->thread, serve, reclaimer);
    reclaimer->running = !failure;
    return -failure;
}

void reclaimer_stop(struct reclaimer *reclaimer)
{
    if (!reclaimer->running)
        return;
    uv_mutex_lock(&reclaimer->mutex);
    shrink_to(reclaimer, 0);
    reclaimer->stopping = true;
    uv_cond_broadcast(&reclaimer->changed);
    uv_mutex_unlock(&reclaimer->mutex);
    uv_thread_join(&reclaimer->thread);
    uv_cond_destroy(&reclaimer->changed);
    uv_mutex_destroy(&reclaimer->mutex);
    reclaimer->running = false;
}

void reclaimer_take(struct reclaimer *reclaimer, int file, size_t bytes)
{
    uv_mutex_lock(&reclaimer->mutex);
    shrink_to(reclaimer, RECLAIMER_MOST_FILES - 1);
    reclaimer->bytes[reclaimer->count] = bytes;
    reclaimer->files[reclaimer->count++] = file;
    begin_pause(reclaimer);
    uv_mutex_unlock(&reclaimer->mutex);
}

size_t reclaimer_held_bytes(struct reclaimer *reclaimer)
{
    size_t bytes = 0;
    uv_mutex_lock(&reclaimer->mutex);
    for (size_t i = 0; i < reclaimer->count; i++)
        bytes += reclaimer->bytes[i];
    uv_mutex_unlock(&reclaimer->mutex);
    return bytes;
}

void reclaimer_note_reading(struct reclaimer *reclaimer, bool reading)
{
    uv_mutex_lock(&reclaimer->mutex);
    reclaimer->readers += reading ? 1 : -1;
    begin_pause(reclaimer);
    uv_mutex_unlock(&reclaimer->mutex);
}

void reclaimer_drain(struct reclaimer *reclaimer)
{
    uv_mutex_lock(&reclaimer->mutex);
    shrink_to(reclaimer, 0);
    uv_mutex_unlock(&reclaimer->mutex);
}
