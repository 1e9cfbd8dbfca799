/*
 * The trial of a resident stream's steps, alone and while another caller's sequences spill and
 * save. The two phases alternate, so that both meet the same noise.
 */
#include "clients/bench/cache/trial.h"
#include "protocol/base/clock.h"

#include <pthread.h>
#include <stdatomic.h>

enum {
    ROUNDS = 4,
    NEIGHBOURS = TRIAL_MAX_SEQUENCES /* more than the device and host memory hold together */
};

struct neighbours {
    struct trial trial;
    size_t saves;
    atomic_bool paused;
};

static void step_and_save(struct trial *trial, recurd_sequence *sequence)
{
    trial_step(trial, sequence);
    TRIAL_CALL(trial, recurd_save(sequence, NULL, NULL));
}

static void *run_neighbours(void *argument)
{
    struct neighbours *self = argument;
    while (!self->paused && trial_is_going(&self->trial))
        step_and_save(&self->trial, self->trial.sequences[self->saves++ % NEIGHBOURS]);
    return NULL;
}

/* Steps for one round's time, and records how long each layer takes. */
static void stream(struct trial *trial, recurd_sequence *sequence, struct hdr_histogram *steps)
{
    const int64_t end_ns = clock_now_ns() + trial->settings->seconds * INT64_C(1000000000) / ROUNDS;
    while (clock_now_ns() < end_ns && trial_is_going(trial)) {
        for (int32_t layer = 0; layer < trial->session.model.layers; layer++) {
            const int64_t start_ns = clock_now_ns();
            trial_step_layer(trial, sequence, layer);
            hdr_record_value(steps, clock_now_ns() - start_ns);
        }
    }
}

void trial_neighbours(struct trial *trial)
{
    trial_open(trial, &trial->settings->options.model);
    recurd_sequence *resident = trial_add_sequence(trial);
    TRIAL_CALL(trial, recurd_pin(resident, true));
    trial_step(trial, resident);
    struct neighbours neighbours = {trial_join(trial, false)};
    for (int32_t i = 0; i < NEIGHBOURS; i++)
        step_and_save(&neighbours.trial, trial_add_sequence(&neighbours.trial));

    struct hdr_histogram *alone = histogram_create();
    struct hdr_histogram *crowded = histogram_create();
    const int64_t restores = trial_count_restores(trial);
    for (int32_t i = 0; i < ROUNDS && trial_is_going(&neighbours.trial); i++) {
        stream(trial, resident, alone);
        pthread_t thread;
        neighbours.paused = false;
        if (pthread_create(&thread, NULL, run_neighbours, &neighbours) != 0) {
            error_set(&trial->failure, RECURD_NO_MEMORY, "cannot start a thread");
            break;
        }
        stream(trial, resident, crowded);
        neighbours.paused = true;
        pthread_join(thread, NULL);
    }
    trial_leave(trial, &neighbours.trial);

    char name[64];
    snprintf(name, sizeof name, "p99 step, %zu saves, %lld restores", neighbours.saves,
             (long long)(trial_count_restores(trial) - restores));
    trial_report(trial, (struct finding){name, "us", histogram_us(crowded, 99), "the stream alone",
                                         histogram_us(alone, 99), 1.5});
    hdr_close(alone);
    hdr_close(crowded);
}
