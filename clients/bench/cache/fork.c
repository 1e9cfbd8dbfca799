/* A fork from a checkpoint against a ping, for the model's state and for a tiny one. */
#include "clients/bench/cache/trials.h"

enum {
    FORKS = 1000
};

static recurd_status time_pair(const struct fixture *fixture, recurd_sequence *sequence, int64_t at,
                               struct samples *pings, struct samples *forks, struct error *error)
{
    const recurd_fork_options options = RECURD_INIT(recurd_fork_options, .at = &at);
    recurd_sequence *branch = NULL;
    samples_start(pings);
    if (visit_check(recurd_ping(fixture->client), error))
        return error->status;
    samples_stop(pings);
    samples_start(forks);
    if (visit_check(recurd_fork(sequence, "branch", &options, &branch), error))
        return error->status;
    samples_stop(forks);
    recurd_sequence_release(branch);
    return visit_check(recurd_delete(fixture->client, "branch"), error);
}

static recurd_status time_forks(const struct fixture *fixture, const char *name,
                                struct findings *findings, struct error *error)
{
    struct samples pings = {0};
    struct samples forks = {0};
    recurd_sequence *sequence = NULL;
    int64_t at = 0;
    bool failed = visit_check(recurd_open(fixture->model, "trunk", 0, &sequence), error) ||
                  fixture_step(fixture, sequence, error) ||
                  visit_check(recurd_checkpoint(sequence, NULL, &at), error) ||
                  fixture_step(fixture, sequence, error);
    for (int32_t i = 0; !failed && i < FORKS; i++)
        failed =
            trial_check_going(error) || time_pair(fixture, sequence, at, &pings, &forks, error);
    recurd_sequence_release(sequence);
    if (failed)
        return error->status;
    findings_add(findings, (struct finding){name, "us", samples_median_us(&forks), "a ping",
                                            samples_median_us(&pings), 2});
    return RECURD_OK;
}

recurd_status trial_fork(const struct trial_plan *plan, struct fixture *fixture,
                         struct findings *findings, struct error *error)
{
    struct fixture tiny = plan->fixture;
    tiny.shape = trial_tiny_shape;
    tiny.layers = 1;
    const bool failed = fixture_open(fixture, error) ||
                        time_forks(fixture, "fork from a checkpoint", findings, error) ||
                        fixture_open(&tiny, error) ||
                        time_forks(&tiny, "the same with a state of 1 KiB", findings, error);
    fixture_close(&tiny);
    return failed ? error->status : RECURD_OK;
}
