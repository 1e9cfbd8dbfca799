/* The trial of opens, look-ups, start-up and memory, with few stored sequences and with many. */
#include "clients/bench/cache/trial.h"

enum {
    PROMPT_TOKENS = 64, /* the first half is the same in all prompts */
    PROBES = 2000,
    STARTS = 3
};

enum figure {
    OPEN,
    LOOKUP,
    START,
    MEMORY,
    FIGURE_COUNT
};

struct stored {
    char id[32];
    int32_t tokens[PROMPT_TOKENS + 1];
};

static struct stored describe(int32_t number)
{
    struct stored stored;
    snprintf(stored.id, sizeof stored.id, "stored-%d", number);
    for (int32_t i = 0; i <= PROMPT_TOKENS; i++)
        stored.tokens[i] =
            (int32_t)(synth_bits(i < PROMPT_TOKENS / 2 ? 0 : number + 1, i) % 200000);
    return stored;
}

static void store(struct trial *trial, int32_t number)
{
    const struct stored stored = describe(number);
    const recurd_checkpoint_options options = RECURD_INIT(
        recurd_checkpoint_options, .tokens = stored.tokens, .token_count = PROMPT_TOKENS);
    recurd_sequence *sequence = NULL;
    TRIAL_CALL(trial, recurd_open(trial->session.handle, stored.id, RECURD_OPEN_NEW, &sequence));
    trial_save_tiny(trial, sequence, number, PROMPT_TOKENS, &options);
    recurd_sequence_release(sequence);
}

/* Times an open of a stored sequence by its id, and a look-up of it by its prompt. */
static void probe(struct trial *trial, int32_t number, struct samples *opens,
                  struct samples *lookups)
{
    recurd_model *model = trial->session.handle;
    const struct stored stored = describe(number);
    const recurd_prefix prefix =
        RECURD_INIT(recurd_prefix, .tokens = stored.tokens, .token_count = PROMPT_TOKENS + 1);
    recurd_sequence *opened = NULL;
    recurd_sequence *found = NULL;
    int64_t matched = 0;
    TRIAL_TIME(trial, opens, recurd_open(model, stored.id, RECURD_OPEN_EXISTING, &opened));
    recurd_sequence_release(opened);
    TRIAL_TIME(trial, lookups, recurd_lookup(model, "probe", &prefix, 0, &found, &matched));
    recurd_sequence_release(found);
    if (matched != PROMPT_TOKENS && trial_is_going(trial))
        error_set(&trial->failure, RECURD_NOT_FOUND, "the prompt of %s was not found", stored.id);
    TRIAL_CALL(trial, recurd_delete(trial->session.client, "probe"));
}

/* Goes from `before` stored sequences to `count`, and measures after restarts. */
static void measure(struct trial *trial, int32_t before, int32_t count,
                    double figures[FIGURE_COUNT])
{
    struct samples opens = {0};
    struct samples lookups = {0};
    double start_us[STARTS];
    for (int32_t number = before; number < count && trial_is_going(trial); number++)
        store(trial, number);
    for (int i = 0; i < STARTS; i++) {
        trial_restart(trial);
        start_us[i] = trial->start_us;
    }
    figures[START] = timing_median(start_us, STARTS) / 1e3;
    figures[MEMORY] = (double)daemon_process_resident_bytes(trial->daemon.pid) / (1 << 20);
    for (uint64_t i = 0; i < PROBES && trial_is_going(trial); i++)
        probe(trial, (int32_t)(synth_bits(1, i) % count), &opens, &lookups);
    figures[OPEN] = samples_median_us(&opens);
    figures[LOOKUP] = samples_median_us(&lookups);
}

void trial_scale(struct trial *trial)
{
    static const char *const names[FIGURE_COUNT] = {"open", "look-up", "start-up", "memory"};
    static const char *const units[FIGURE_COUNT] = {"us", "us", "ms", "MiB"};
    const int32_t *counts = trial->settings->stored.values;
    double few[FIGURE_COUNT];
    double many[FIGURE_COUNT];
    trial_open(trial, &trial_tiny_model);
    measure(trial, 0, counts[0], few);
    measure(trial, counts[0], counts[1], many);
    for (int i = 0; i < FIGURE_COUNT; i++) {
        char name[64];
        char against[32];
        snprintf(name, sizeof name, "%s with %d stored", names[i], counts[1]);
        snprintf(against, sizeof against, "with %d", counts[0]);
        const double goal = i == OPEN || i == LOOKUP ? 1.5 : (double)counts[1] / counts[0];
        trial_report(trial, (struct finding){name, units[i], many[i], against, few[i], goal});
    }
}
