/*
 * A resident stream's steps, alone and while another caller's sequences spill and save. The two
 * phases alternate, so that both meet the same noise.
 */
#include "clients/bench/cache/trials.h"
#include "clients/bench/harness/latency.h"
#include "protocol/base/clock.h"

#include <pthread.h>

enum {
    ROUNDS = 4,
    NEIGHBOURS = 12 /* more than the device and host memory hold together */
};

struct crowd {
    const struct fixture *fixture;
    recurd_client *client;
    recurd_model *model;
    recurd_sequence *sequences[NEIGHBOURS];
    size_t turns;
    atomic_bool resting;
    struct error error;
};

static recurd_status take_turn(struct crowd *crowd, struct error *error)
{
    recurd_sequence *sequence = crowd->sequences[crowd->turns++ % NEIGHBOURS];
    if (fixture_step(crowd->fixture, sequence, error))
        return error->status;
    return visit_check(recurd_save(sequence, NULL, NULL), error);
}

static void *churn(void *argument)
{
    struct crowd *crowd = argument;
    while (!crowd->resting && crowd->error.status == RECURD_OK)
        crowd->error.status = take_turn(crowd, &crowd->error);
    return NULL;
}

static recurd_status gather(struct crowd *crowd, struct error *error)
{
    if (fixture_connect(crowd->fixture, &crowd->client, &crowd->model, error))
        return error->status;
    for (size_t i = 0; i < NEIGHBOURS; i++) {
        char id[32];
        snprintf(id, sizeof id, "neighbour-%zu", i);
        if (visit_check(recurd_open(crowd->model, id, 0, &crowd->sequences[i]), error) ||
            take_turn(crowd, error))
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status stream(const struct fixture *fixture, recurd_sequence *sequence,
                            int64_t length_ns, struct hdr_histogram *steps, struct error *error)
{
    const int64_t end_ns = clock_now_ns() + length_ns;
    while (clock_now_ns() < end_ns) {
        for (int32_t layer = 0; layer < fixture->layers; layer++) {
            const int64_t start_ns = clock_now_ns();
            if (trial_check_going(error) || fixture_step_layer(fixture, sequence, layer, error))
                return error->status;
            hdr_record_value(steps, clock_now_ns() - start_ns);
        }
    }
    return RECURD_OK;
}

static recurd_status stream_in_crowd(struct crowd *crowd, recurd_sequence *sequence,
                                     int64_t length_ns, struct hdr_histogram *steps,
                                     struct error *error)
{
    pthread_t thread;
    crowd->resting = false;
    if (pthread_create(&thread, NULL, churn, crowd) != 0)
        return error_set(error, RECURD_NO_MEMORY, "cannot start a thread");
    const recurd_status status = stream(crowd->fixture, sequence, length_ns, steps, error);
    crowd->resting = true;
    pthread_join(thread, NULL);
    if (status == RECURD_OK && crowd->error.status) {
        *error = crowd->error;
        return error_wrap(error, "a neighbour");
    }
    return status;
}

recurd_status trial_neighbours(const struct trial_plan *plan, struct fixture *fixture,
                               struct findings *findings, struct error *error)
{
    const int64_t length_ns = plan->seconds * INT64_C(1000000000) / ROUNDS;
    struct crowd crowd = {.fixture = fixture};
    recurd_sequence *resident = NULL;
    struct hdr_histogram *alone = NULL;
    struct hdr_histogram *crowded = NULL;
    bool failed = fixture_open(fixture, error) || latency_create(&alone, error) ||
                  latency_create(&crowded, error) ||
                  visit_check(recurd_open(fixture->model, "resident", 0, &resident), error) ||
                  visit_check(recurd_pin(resident, true), error) ||
                  fixture_step(fixture, resident, error) || gather(&crowd, error);
    const int64_t restores = failed ? 0 : fixture_counter(fixture, "restores");
    for (int32_t i = 0; !failed && i < ROUNDS; i++)
        failed = stream(fixture, resident, length_ns, alone, error) ||
                 stream_in_crowd(&crowd, resident, length_ns, crowded, error);
    if (!failed) {
        char name[64];
        snprintf(name, sizeof name, "p99 step, %zu saves, %lld restores", crowd.turns - NEIGHBOURS,
                 (long long)(fixture_counter(fixture, "restores") - restores));
        findings_add(findings, (struct finding){name, "us", latency_us(crowded, 99),
                                                "the stream alone", latency_us(alone, 99), 1.5});
    }
    for (size_t i = 0; i < NEIGHBOURS; i++)
        recurd_sequence_release(crowd.sequences[i]);
    recurd_model_release(crowd.model);
    recurd_close(crowd.client);
    recurd_sequence_release(resident);
    hdr_close(alone);
    hdr_close(crowded);
    return failed ? error->status : RECURD_OK;
}
