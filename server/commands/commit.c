/*
 * commit: one change to every layer of each sequence, which runs what is kept of that layer's draft
 * as a plain advance without outputs. Like an advance, it is accepted for all or for none.
 */
#include "protocol/base/limits.h"
#include "server/commands/draft.h"
#include "server/request/work.h"
#include "server/sched/scheduler.h"

#include <assert.h>
#include <stdlib.h>

/* One layer of one sequence. */
struct replay {
    struct task task;
    struct row row;
    struct wire_document *document;
    struct standing *standing;
    uint64_t tag;
};

struct committing {
    struct request *request;
    size_t sequence_count;
    struct advance_result *results;
    struct standing *standings;
    struct replay *replays;
    size_t replay_count;
    size_t rows_left;
};

static void on_row_ended(struct row *row, const struct error *failure)
{
    struct replay *replay = (struct replay *)row->task;
    struct committing *self = row->task->owner;
    task_note_end(row, failure, replay->standing, &self->request->error);
    if (--self->rows_left == 0)
        request_answer(self->request,
                       &(struct advance_reply){.results = {self->results, self->sequence_count}});
}

static recurd_status check_claim(const struct sequence *sequence, const struct claim *claim,
                                 struct error *error)
{
    if (claim->epoch == 0 || !claim->changes.present)
        return error_set(error, RECURD_INVALID, "the claim needs the epoch and the changes");
    if (sequence_check_whole_claim(sequence, claim, error) ||
        sequence_check_unleased(sequence, error))
        return error->status;
    return sequence_check_sound(sequence, error);
}

static recurd_status plan_replay(struct committing *self, struct sequence *sequence, int32_t layer,
                                 const struct commit_entry *entry, struct error *error)
{
    const int32_t kept = entry->tokens;
    const struct state_draft *draft = &sequence->layers[layer].draft;
    struct replay *replay = &self->replays[self->replay_count];
    replay->tag = entry->sequence.tag;
    replay->standing = &self->standings[self->replay_count++];
    replay->task = (struct task){.model = sequence->model,
                                 .layer = layer,
                                 .choice.deterministic = sequence->model->deterministic,
                                 .longest = draft->tokens > 0 ? kept : 0,
                                 .row_ended = on_row_ended,
                                 .owner = self};
    replay->row =
        (struct row){.task = &replay->task, .sequence = sequence, .tokens = replay->task.longest};
    if (replay->row.tokens == 0)
        return RECURD_OK;
    if (kept > draft->tokens)
        return error_set(error, RECURD_INVALID, "it has %d drafted, so %d cannot be kept",
                         draft->tokens, kept);
    if (sequence_check_position(sequence, layer, kept, error) ||
        draft_read(draft, &replay->task, &replay->document, error))
        return error->status;
    return scheduler_check(self->request->services->scheduler, &replay->task, error);
}

static recurd_status plan_entry(struct committing *self, struct sequence *sequence,
                                const struct commit_entry *entry, struct error *error)
{
    const uint64_t serial = self->request->serial * LIMIT_ADVANCES;
    if (!sequence_list_once(sequence, 0, serial))
        return error_set(error, RECURD_INVALID, "it is in the commit twice");
    if (check_claim(sequence, &entry->sequence, error) ||
        cache_check_reach(self->request->services->cache, sequence, error))
        return error->status;
    bool drafted = false;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++) {
        drafted |= sequence->layers[layer].draft.tokens > 0;
        if (plan_replay(self, sequence, layer, entry, error))
            return error_wrap(error, "layer %d", layer);
    }
    if (!drafted && entry->tokens > 0)
        return error_set(error, RECURD_INVALID, "it has no draft, so %d tokens cannot be kept",
                         entry->tokens);
    return RECURD_OK;
}

/*
 * The request's bytes name the changes that they follow, so its digest tells a repeat. But if the
 * claim still holds, the first request was withdrawn, and this one is a new try.
 */
static struct receipt *find_first(const struct sequence *sequence, const struct claim *claim,
                                  uint64_t digest)
{
    struct error stale;
    if (sequence_check_whole_claim(sequence, claim, &stale) == RECURD_OK)
        return NULL;
    for (size_t i = 0; i < SEQUENCE_RECEIPTS; i++)
        if (sequence->layers[0].receipts[i] && sequence->layers[0].receipts[i]->digest == digest)
            return sequence->layers[0].receipts[i];
    return NULL;
}

static recurd_status plan(struct committing *self, struct sequence *const *sequences, size_t count,
                          size_t layers)
{
    const struct commit_entry *entries =
        ((const struct commit_request *)self->request->body)->commits.items;
    struct error *error = &self->request->error;
    self->sequence_count = count;
    self->results = request_array(self->request, count, sizeof *self->results);
    self->standings = request_array(self->request, layers, sizeof *self->standings);
    self->replays = request_array(self->request, layers, sizeof *self->replays);
    if (!self->results || !self->standings || !self->replays)
        return RECURD_NO_MEMORY;
    for (size_t i = 0; i < count; i++) {
        self->results[i].sequences = (struct wire_list){&self->standings[self->replay_count],
                                                        (size_t)sequences[i]->model->layer_count};
        if (plan_entry(self, sequences[i], &entries[i], error))
            return error_wrap(error, "cannot commit sequence \"%.128s\"", sequences[i]->id);
    }
    return request_issue_receipt(self->request);
}

static void start(struct committing *self, struct replay *replay)
{
    struct services *services = self->request->services;
    struct sequence *sequence = replay->row.sequence;
    const int32_t layer = replay->task.layer;
    assert(sequence);
    const int64_t position = sequence->layers[layer].promised.position + replay->row.tokens;
    struct change *change = &replay->row.change;
    change->before = sequence_promise(sequence, layer, position, replay->tag);
    sequence_keep_receipt(sequence, layer, change->before.changes, self->request->receipt);
    sequence_swap_draft(services->cache, sequence, layer, change);
    scheduler_add(services->scheduler, &replay->row);
}

static recurd_status accept_commit(struct request *request)
{
    const struct commit_request *body = request->body;
    const struct commit_entry *entries = body->commits.items;
    const size_t count = body->commits.count;
    struct services *services = request->services;
    if (count == 0 || count > LIMIT_ROWS)
        return error_set(&request->error, count ? RECURD_TOO_LARGE : RECURD_INVALID,
                         "a commit has 1 to %d sequences, not %zu", LIMIT_ROWS, count);
    struct committing *self =
        request_allocate(request, sizeof *self + count * sizeof(struct sequence *));
    if (!self)
        return request->error.status;
    self->request = request;
    struct sequence **sequences = (struct sequence **)(self + 1);
    size_t layers = 0;
    for (size_t i = 0; i < count; i++) {
        const char *id = entries[i].sequence.id;
        if (cache_find(services->cache, request->tenant, id ? id : "", &sequences[i],
                       &request->error))
            return request->error.status;
        struct receipt *first = find_first(sequences[i], &entries[i].sequence, request->digest);
        if (first)
            return work_repeat(request, first, sequences[i], 0);
        layers += (size_t)sequences[i]->model->layer_count;
    }
    if (layers > LIMIT_COMMIT_LAYERS)
        return error_set(&request->error, RECURD_TOO_LARGE,
                         "the sequences have %zu layers in all, but a commit takes at most %d",
                         layers, LIMIT_COMMIT_LAYERS);
    if (plan(self, sequences, count, layers))
        return request->error.status;

    self->rows_left = self->replay_count;
    for (size_t i = 0; i < self->replay_count; i++)
        start(self, &self->replays[i]);
    return RECURD_OK;
}

static void release(struct request *request)
{
    struct committing *self = request->state;
    for (size_t i = 0; i < self->replay_count; i++) {
        wire_free(self->replays[i].document);
        free((void *)self->replays[i].row.change.draft.data);
    }
}

const struct handler handle_commit = {
    .accept = accept_commit, .release = release, .changes_state = true};
