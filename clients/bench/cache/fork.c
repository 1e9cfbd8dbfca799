/* The trial of a fork from a checkpoint against a ping, for the model's state and a tiny one. */
#include "clients/bench/cache/trial.h"

enum {
    FORKS = 1000
};

static recurd_status time_pair(recurd_client *client, recurd_sequence *sequence, int64_t at,
                               struct samples *pings, struct samples *forks, struct error *error)
{
    const recurd_fork_options options = RECURD_INIT(recurd_fork_options, .at = &at);
    recurd_sequence *branch = NULL;
    samples_start(pings);
    if (check_call(recurd_ping(client), error))
        return error->status;
    samples_stop(pings);
    samples_start(forks);
    if (check_call(recurd_fork(sequence, "branch", &options, &branch), error))
        return error->status;
    samples_stop(forks);
    recurd_sequence_release(branch);
    return check_call(recurd_delete(client, "branch"), error);
}

static recurd_status time_forks(struct trial *trial, const struct model *model, const char *name,
                                struct error *error)
{
    struct samples pings = {0};
    struct samples forks = {0};
    recurd_sequence *sequence = NULL;
    int64_t at = 0;
    bool failed = trial_open(trial, model, error) ||
                  check_call(recurd_open(trial->session.handle, "trunk", 0, &sequence), error) ||
                  trial_step(trial, sequence, error) ||
                  check_call(recurd_checkpoint(sequence, NULL, &at), error) ||
                  trial_step(trial, sequence, error);
    for (int32_t i = 0; !failed && i < FORKS; i++)
        failed = program_check_stopping(error) ||
                 time_pair(trial->session.client, sequence, at, &pings, &forks, error);
    recurd_sequence_release(sequence);
    if (failed)
        return error->status;
    trial_report(trial, (struct finding){name, "us", samples_median_us(&forks), "a ping",
                                         samples_median_us(&pings), 2});
    return RECURD_OK;
}

recurd_status trial_fork(struct trial *trial, struct error *error)
{
    if (time_forks(trial, &trial->settings->options.model, "fork from a checkpoint", error))
        return error->status;
    trial_close(trial);
    return time_forks(trial, &trial_tiny_model, "the same with a state of 1 KiB", error);
}
