/* Opens, look-ups, start-up and memory, with few stored sequences and with many. */
#include "clients/bench/cache/trials.h"
#include "kernels/reference/synth.h"

enum {
    PROMPT_TOKENS = 64, /* the first half is the same in all */
    PROBES = 2000,
    STARTS = 3
};

const struct op_shape trial_tiny_shape = {OP_GATED_DELTA_RULE, 1, 1, 16, 16};

struct stored {
    char id[32];
    int32_t tokens[PROMPT_TOKENS + 1];
};

struct census {
    double open_us;
    double lookup_us;
    double start_ms;
    double memory_mib;
};

static struct stored describe(int32_t number)
{
    struct stored stored;
    snprintf(stored.id, sizeof stored.id, "stored-%d", number);
    for (int32_t i = 0; i <= PROMPT_TOKENS; i++)
        stored.tokens[i] =
            (int32_t)(synth_bits(i < PROMPT_TOKENS / 2 ? 0 : (uint64_t)number + 1, (uint64_t)i) %
                      200000);
    return stored;
}

static recurd_status store(const struct fixture *fixture, int32_t number, struct error *error)
{
    const struct stored stored = describe(number);
    float values[16 * 16] = {(float)number};
    const recurd_tensor state =
        RECURD_INIT(recurd_tensor, .rank = 3, .shape = {1, 16, 16}, .data = values);
    const recurd_checkpoint_options options = RECURD_INIT(
        recurd_checkpoint_options, .tokens = stored.tokens, .token_count = PROMPT_TOKENS);
    recurd_sequence *sequence = NULL;
    const bool failed =
        visit_check(recurd_open(fixture->model, stored.id, RECURD_OPEN_NEW, &sequence), error) ||
        visit_check(recurd_set_state(sequence, 0, 0, &state, PROMPT_TOKENS), error) ||
        visit_check(recurd_save(sequence, &options, NULL), error);
    recurd_sequence_release(sequence);
    return failed ? error->status : RECURD_OK;
}

static recurd_status probe(const struct fixture *fixture, int32_t number, struct samples *opens,
                           struct samples *lookups, struct error *error)
{
    const struct stored stored = describe(number);
    const recurd_prefix prefix =
        RECURD_INIT(recurd_prefix, .tokens = stored.tokens, .token_count = PROMPT_TOKENS + 1);
    recurd_sequence *sequence = NULL;
    int64_t matched = 0;
    samples_start(opens);
    if (visit_check(recurd_open(fixture->model, stored.id, RECURD_OPEN_EXISTING, &sequence), error))
        return error->status;
    samples_stop(opens);
    recurd_sequence_release(sequence);

    samples_start(lookups);
    if (visit_check(recurd_lookup(fixture->model, "probe", &prefix, 0, &sequence, &matched), error))
        return error->status;
    samples_stop(lookups);
    recurd_sequence_release(sequence);
    if (matched != PROMPT_TOKENS)
        return error_set(error, RECURD_NOT_FOUND, "the prompt of %s was not found", stored.id);
    return visit_check(recurd_delete(fixture->client, "probe"), error);
}

static recurd_status take_census(struct fixture *fixture, int32_t had, int32_t count,
                                 struct census *census, struct error *error)
{
    struct samples opens = {0};
    struct samples lookups = {0};
    struct samples starts = {0};
    for (int32_t number = had; number < count; number++)
        if (trial_check_going(error) || store(fixture, number, error))
            return error->status;
    while (starts.count < STARTS) {
        if (trial_check_going(error) || fixture_restart(fixture, error))
            return error->status;
        starts.us[starts.count++] = fixture->start_ms * 1e3;
    }
    census->start_ms = samples_median_us(&starts) / 1e3;
    census->memory_mib = (double)fixture_memory_bytes(fixture) / (1 << 20);
    for (uint64_t i = 0; i < PROBES; i++)
        if (probe(fixture, (int32_t)(synth_bits(1, i) % (uint64_t)count), &opens, &lookups, error))
            return error->status;
    census->open_us = samples_median_us(&opens);
    census->lookup_us = samples_median_us(&lookups);
    return RECURD_OK;
}

recurd_status trial_scale(const struct trial_plan *plan, struct fixture *fixture,
                          struct findings *findings, struct error *error)
{
    struct census few = {0};
    struct census many = {0};
    fixture->shape = trial_tiny_shape;
    fixture->layers = 1;
    if (fixture_open(fixture, error) || take_census(fixture, 0, plan->counts[0], &few, error) ||
        take_census(fixture, plan->counts[0], plan->counts[1], &many, error))
        return error->status;

    const double growth = (double)plan->counts[1] / plan->counts[0];
    char against[32];
    snprintf(against, sizeof against, "with %d", plan->counts[0]);
    const struct finding found[] = {
        {"open", "us", many.open_us, against, few.open_us, 1.5},
        {"look-up", "us", many.lookup_us, against, few.lookup_us, 1.5},
        {"start-up", "ms", many.start_ms, against, few.start_ms, growth},
        {"memory", "MiB", many.memory_mib, against, few.memory_mib, growth},
    };
    for (size_t i = 0; i < sizeof found / sizeof *found; i++) {
        char name[64];
        struct finding finding = found[i];
        snprintf(name, sizeof name, "%s with %d stored", finding.name, plan->counts[1]);
        finding.name = name;
        findings_add(findings, finding);
    }
    return RECURD_OK;
}
