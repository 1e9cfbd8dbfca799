/* The trial of a fork from a checkpoint against a ping, for the model's state and a tiny one. */
#include "clients/bench/cache/trial.h"

enum {
    FORKS = 1000
};

static void time_forks(struct trial *trial, const struct model *model, const char *name)
{
    struct samples pings = {0};
    struct samples forks = {0};
    int64_t at = 0;
    const recurd_fork_options options = RECURD_INIT(recurd_fork_options, .at = &at);
    trial_open(trial, model);
    recurd_sequence *trunk = trial_add_sequence(trial);
    trial_step(trial, trunk);
    TRIAL_CALL(trial, recurd_checkpoint(trunk, NULL, &at));
    trial_step(trial, trunk);
    for (int32_t i = 0; i < FORKS && trial_is_going(trial); i++) {
        recurd_sequence *branch = NULL;
        TRIAL_TIME(trial, &pings, recurd_ping(trial->session.client));
        TRIAL_TIME(trial, &forks, recurd_fork(trunk, "branch", &options, &branch));
        recurd_sequence_release(branch);
        TRIAL_CALL(trial, recurd_delete(trial->session.client, "branch"));
    }
    trial_report(trial, (struct finding){name, "us", samples_median_us(&forks), "a ping",
                                         samples_median_us(&pings), 2});
}

void trial_fork(struct trial *trial)
{
    time_forks(trial, &trial->settings->options.model, "fork from a checkpoint");
    trial_close(trial);
    time_forks(trial, &trial_tiny_model, "the same with a state of 1 KiB");
}
