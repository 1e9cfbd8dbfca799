/*
 * A prompt is all that a look-up compares: token ids, a salt and a context. Loop thread only,
 * except that a prompt never changes, and that any thread may create one. Creating one can fail for
 * lack of memory, or with RECURD_DAMAGED if a file's context is not one that recurd wrote.
 */
#ifndef CACHE_OBJECTS_PROMPT_H
#define CACHE_OBJECTS_PROMPT_H

#include "protocol/formats/state_file.h"

enum {
    PROMPT_BLOCK_TOKENS = 256
};

/* Token ids that prompts share. It grows only at its end, so what a prompt sees never changes. */
struct token_run {
    int64_t references;
    int64_t checkpoints; /* whose prompts lie in it; while there are any, the ledger counts it */
    size_t count;
    size_t capacity;
    uint64_t *hashes; /* of each whole block of ids, so that a look-up need not read them all */

    uint64_t serial;      /* no other run ever has it */
    uint64_t same_serial; /* of a run that was found to begin with the same ids, or 0 */
    size_t same_count;    /* how many */
    int32_t ids[];
};

struct prompt {
    int64_t references;
    struct token_run *run;
    const int32_t *ids; /* the first `count` of the run */
    size_t count;
    const char *salt;       /* "" for none */
    struct context context; /* sorted by start, and cut off at `count` */
    struct context_span storage[];
};

/* One reference. `ids` and the spans need not be aligned, and `salt` may be NULL. */
struct prompt *prompt_create_in(struct context context, const void *ids, size_t count,
                                const char *salt, struct error *error);

static inline struct prompt *prompt_create(const void *ids, size_t count, const char *salt,
                                           struct error *error)
{
    return prompt_create_in((struct context){0}, ids, count, salt, error);
}

/* Only for a prompt that nothing else refers to, and that only look-ups will use. */
void prompt_shorten(struct prompt *tokens, size_t count);

struct prompt *prompt_retain(struct prompt *tokens); /* takes NULL too, like the next */
void prompt_release(struct prompt *tokens);

/*
 * A reference to a prompt that equals `tokens`. If `earlier` is its start, the two share their ids,
 * so the turns of a conversation take room in proportion to its length. `earlier` may be NULL.
 */
struct prompt *prompt_share(struct prompt *tokens, const struct prompt *earlier);

/* Whether `whole`, which is at least as long, equals `start` if it is cut off there. */
bool prompt_begins(const struct prompt *whole, const struct prompt *start);
bool prompt_equal(const struct prompt *a, const struct prompt *b);

/*
 * Any thread may compare the ids alone. If the loop then notes that they were the same,
 * prompt_begins() need not read them again.
 */
bool prompt_ids_begin(const struct prompt *whole, const struct prompt *start);
void prompt_note_same_ids(const struct prompt *whole, const struct prompt *start);

/* Points a file's contents at the ids, the salt and the context. `tokens` may be NULL. */
void prompt_describe(const struct prompt *tokens, struct state_contents *contents);

static inline size_t prompt_context_bytes(const struct prompt *tokens)
{
    return tokens->context.count * sizeof *tokens->context.spans;
}

/* What it adds to a state's file. `tokens` may be NULL. */
static inline size_t prompt_file_bytes(const struct prompt *tokens, bool ids_are_paged)
{
    const size_t ids = tokens && !ids_are_paged ? tokens->count : 0;
    return ids * sizeof(int32_t) + (tokens ? prompt_context_bytes(tokens) : 0);
}

#endif
