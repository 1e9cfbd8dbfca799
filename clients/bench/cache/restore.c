/* Restores and saves against the hardware's own rates, in turns so that both meet the same noise.
 */
#include "clients/bench/cache/ceiling.h"
#include "clients/bench/cache/trials.h"

#include <stdlib.h>

struct restoring {
    struct fixture *fixture;
    recurd_sequence *sequence;
    recurd_model *tiny_model;
    recurd_sequence *tiny;
    struct ceiling ceiling;
    struct samples from_host;
    struct samples from_disk;
    struct samples saves;
};

static recurd_status restore_from(struct restoring *self, const char *tier, struct samples *samples,
                                  struct error *error)
{
    const char *id = recurd_sequence_id(self->sequence);
    if (visit_check(recurd_offload(self->sequence, tier), error))
        return error->status;
    fixture_drop_cache(self->fixture);
    const int64_t restores = fixture_counter(self->fixture, "restores");
    samples_start(samples);
    if (visit_check(recurd_prefetch(self->fixture->client, &id, 1, RECURD_PREFETCH_WAIT), error))
        return error->status;
    samples_stop(samples);
    if (fixture_counter(self->fixture, "restores") == restores)
        return error_set(error, RECURD_INVALID, "the state had not left the device for %s", tier);
    return RECURD_OK;
}

static recurd_status save(struct restoring *self, struct error *error)
{
    if (fixture_step(self->fixture, self->sequence, error))
        return error->status;
    samples_start(&self->saves);
    if (visit_check(recurd_save(self->sequence, NULL, NULL), error))
        return error->status;
    samples_stop(&self->saves);
    return RECURD_OK;
}

/*
 * The daemon frees the files that it has removed before it creates another, so after this save it
 * leaves the disk to the ceiling. A restore gets no such favour: it follows a save at once.
 */
static recurd_status await_quiet_disk(struct restoring *self, struct error *error)
{
    float values[16 * 16] = {0};
    const recurd_tensor state =
        RECURD_INIT(recurd_tensor, .rank = 3, .shape = {1, 16, 16}, .data = values);
    if (visit_check(recurd_set_state(self->tiny, 0, 0, &state, self->saves.count), error))
        return error->status;
    return visit_check(recurd_save(self->tiny, NULL, NULL), error);
}

static recurd_status take_turns(struct restoring *self, int32_t repeats, struct error *error)
{
    for (int32_t i = 0; i < repeats; i++)
        if (trial_check_going(error) || fixture_step(self->fixture, self->sequence, error) ||
            restore_from(self, "host", &self->from_host, error) ||
            ceiling_copy(&self->ceiling, error))
            return error->status;
    for (int32_t i = 0; i < repeats; i++)
        if (trial_check_going(error) || save(self, error) ||
            restore_from(self, "disk", &self->from_disk, error) || await_quiet_disk(self, error) ||
            ceiling_use_disk(&self->ceiling, error))
            return error->status;
    return RECURD_OK;
}

static void report(struct restoring *self, struct findings *findings)
{
    const double kilobytes =
        (double)fixture_state_bytes(self->fixture) / 1e3; /* over us, gives GB/s */
    findings_add(findings,
                 (struct finding){"restore from host memory", "GB/s",
                                  kilobytes / samples_median_us(&self->from_host), "a pinned copy",
                                  kilobytes / samples_median_us(&self->ceiling.copies), 0.8, true});
    findings_add(findings,
                 (struct finding){"restore from disk, cold", "GB/s",
                                  kilobytes / samples_median_us(&self->from_disk), "a cold read",
                                  kilobytes / ceiling_best_us(self->ceiling.reads), 0.7, true});
    findings_add(findings, (struct finding){
                               "save, with its syncs", "GB/s",
                               kilobytes / samples_median_us(&self->saves), "a write and its syncs",
                               kilobytes / ceiling_best_us(self->ceiling.writes), 0.7, true});
}

recurd_status trial_restore(const struct trial_plan *plan, struct fixture *fixture,
                            struct findings *findings, struct error *error)
{
    struct restoring *self = calloc(1, sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the samples");
    self->fixture = fixture;
    const bool failed =
        fixture_open(fixture, error) ||
        ceiling_open(&self->ceiling, fixture->device, fixture->folder, fixture_state_bytes(fixture),
                     error) ||
        visit_check(recurd_open(fixture->model, "restored", 0, &self->sequence), error) ||
        visit_define(fixture->client, "tiny", &trial_tiny_shape, 1, &self->tiny_model, error) ||
        visit_check(recurd_open(self->tiny_model, "tiny", 0, &self->tiny), error) ||
        take_turns(self, plan->repeats, error);
    if (!failed)
        report(self, findings);
    recurd_sequence_release(self->sequence);
    recurd_sequence_release(self->tiny);
    recurd_model_release(self->tiny_model);
    ceiling_close(&self->ceiling);
    free(self);
    return failed ? error->status : RECURD_OK;
}
