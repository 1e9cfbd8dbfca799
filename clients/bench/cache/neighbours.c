/*
 * The trial of a resident stream's steps, alone and while another caller's sequences spill and
 * save. The two phases alternate, so that both meet the same noise.
 */
#include "clients/bench/cache/trial.h"
#include "protocol/base/clock.h"

#include <pthread.h>

enum {
    ROUNDS = 4,
    NEIGHBOURS = 12 /* more than the device and host memory hold together */
};

struct neighbours {
    const struct trial *trial;
    struct session session; /* a second connection, to the same model */
    recurd_sequence *sequences[NEIGHBOURS];
    size_t saves;
    atomic_bool paused;
    struct error error; /* of their thread */
};

static recurd_status step_and_save_next(struct neighbours *self, struct error *error)
{
    recurd_sequence *sequence = self->sequences[self->saves++ % NEIGHBOURS];
    if (trial_step(self->trial, sequence, error))
        return error->status;
    return check_call(recurd_save(sequence, NULL, NULL), error);
}

static void *run_neighbours(void *argument)
{
    struct neighbours *self = argument;
    while (!self->paused && !step_and_save_next(self, &self->error))
        continue;
    return NULL;
}

static recurd_status open_neighbours(struct neighbours *self, struct error *error)
{
    const struct session *first = &self->trial->session;
    struct session *own = &self->session;
    if (session_connect(own, first->url, error) ||
        check_call(recurd_find_model(own->client, first->name, &own->handle), error))
        return error->status;
    for (int32_t i = 0; i < NEIGHBOURS; i++) {
        const struct sequence_id id = session_sequence_id(own, 0, i);
        if (check_call(recurd_open(own->handle, id.text, 0, &self->sequences[i]), error) ||
            step_and_save_next(self, error))
            return error->status;
    }
    return RECURD_OK;
}

/* Steps for one round's time, and records how long each layer takes. */
static recurd_status stream(const struct trial *trial, recurd_sequence *sequence,
                            struct hdr_histogram *steps, struct error *error)
{
    const int64_t end_ns = clock_now_ns() + trial->settings->seconds * INT64_C(1000000000) / ROUNDS;
    while (clock_now_ns() < end_ns) {
        for (int32_t layer = 0; layer < trial->session.model.layers; layer++) {
            const int64_t start_ns = clock_now_ns();
            if (program_check_stopping(error) || trial_step_layer(trial, sequence, layer, error))
                return error->status;
            hdr_record_value(steps, clock_now_ns() - start_ns);
        }
    }
    return RECURD_OK;
}

static recurd_status stream_among(struct neighbours *self, recurd_sequence *sequence,
                                  struct hdr_histogram *steps, struct error *error)
{
    pthread_t thread;
    self->paused = false;
    if (pthread_create(&thread, NULL, run_neighbours, self) != 0)
        return error_set(error, RECURD_NO_MEMORY, "cannot start a thread");
    const recurd_status status = stream(self->trial, sequence, steps, error);
    self->paused = true;
    pthread_join(thread, NULL);
    if (status || !self->error.status)
        return status;
    *error = self->error;
    return error_wrap(error, "a neighbour");
}

recurd_status trial_neighbours(struct trial *trial, struct error *error)
{
    struct neighbours self = {trial};
    recurd_sequence *resident = NULL;
    struct hdr_histogram *alone = histogram_create();
    struct hdr_histogram *crowded = histogram_create();
    bool failed = trial_open(trial, &trial->settings->options.model, error) ||
                  check_call(recurd_open(trial->session.handle, "resident", 0, &resident), error) ||
                  check_call(recurd_pin(resident, true), error) ||
                  trial_step(trial, resident, error) || open_neighbours(&self, error);
    const int64_t restores = failed ? 0 : trial_count_restores(trial);
    for (int32_t i = 0; !failed && i < ROUNDS; i++)
        failed =
            stream(trial, resident, alone, error) || stream_among(&self, resident, crowded, error);
    if (!failed) {
        char name[64];
        snprintf(name, sizeof name, "p99 step, %zu saves, %lld restores", self.saves - NEIGHBOURS,
                 (long long)(trial_count_restores(trial) - restores));
        trial_report(trial, (struct finding){name, "us", histogram_us(crowded, 99),
                                             "the stream alone", histogram_us(alone, 99), 1.5});
    }
    for (size_t i = 0; i < NEIGHBOURS; i++)
        recurd_sequence_release(self.sequences[i]);
    session_close(&self.session, false);
    recurd_sequence_release(resident);
    hdr_close(alone);
    hdr_close(crowded);
    return failed ? error->status : RECURD_OK;
}
