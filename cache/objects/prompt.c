#include "cache/objects/prompt.h"

#include "protocol/base/size.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Appends the ids that the run lacks. `ids` has them all, from the first. */
static void extend_run(struct token_run *run, const void *ids, size_t count)
{
    memcpy(run->ids + run->count, (const char *)ids + run->count * sizeof(int32_t),
           (count - run->count) * sizeof(int32_t));
    for (size_t block = run->count / PROMPT_BLOCK_TOKENS; block < count / PROMPT_BLOCK_TOKENS;
         block++)
        run->hashes[block] = XXH3_64bits(run->ids + block * PROMPT_BLOCK_TOKENS,
                                         PROMPT_BLOCK_TOKENS * sizeof(int32_t));
    run->count = count;
}

static struct token_run *create_run(const void *ids, size_t count, size_t capacity)
{
    static _Atomic uint64_t runs;
    const size_t id_bytes = size_round_up(capacity * sizeof(int32_t), sizeof(uint64_t));
    struct token_run *run =
        malloc(sizeof *run + id_bytes + capacity / PROMPT_BLOCK_TOKENS * sizeof(uint64_t));
    if (!run)
        return NULL;
    *run = (struct token_run){.capacity = capacity,
                              .hashes = (uint64_t *)((char *)(run + 1) + id_bytes),
                              .serial = ++runs};
    if (count > 0)
        extend_run(run, ids, count);
    return run;
}

/* NULL if there is no run or no memory. A run that nothing refers to is then freed. */
static struct prompt *create_on(struct token_run *run, size_t count, const char *salt,
                                struct context context)
{
    const size_t context_bytes = context.count * sizeof *context.spans;
    struct prompt *tokens = run ? malloc(sizeof *tokens + context_bytes + strlen(salt) + 1) : NULL;
    if (!tokens) {
        free(run && run->references == 0 ? run : NULL);
        return NULL;
    }
    char *own_salt = memcpy(tokens->storage + context.count, salt, strlen(salt) + 1);
    tokens->references = 1;
    tokens->run = run;
    tokens->ids = run->ids;
    tokens->count = count;
    tokens->salt = own_salt;
    tokens->context = (struct context){tokens->storage, context.count};
    if (context.count > 0)
        memcpy(tokens->storage, (const void *)context.spans, context_bytes);
    run->references++;
    return tokens;
}

/* The end comes last, so that cutting the spans off keeps their order. */
static int compare_spans(const void *left, const void *right)
{
    const struct context_span *a = left;
    const struct context_span *b = right;
    const int by_value = a->value_bytes != b->value_bytes
                             ? (int)(a->value_bytes - b->value_bytes)
                             : memcmp(a->value, b->value, sizeof a->value);
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    return by_value ? by_value : (a->end > b->end) - (a->end < b->end);
}

/* Returns false if a span is malformed. */
static bool normalize_context(struct prompt *tokens)
{
    size_t kept = 0;
    for (size_t i = 0; i < tokens->context.count; i++) {
        const struct context_span span = tokens->storage[i];
        if (span.start < 0 || span.end <= span.start || span.value_bytes < 1 ||
            span.value_bytes > LIMIT_CONTEXT_BYTES)
            return false;
        if (span.start < (int64_t)tokens->count)
            tokens->storage[kept++] = context_span_cut(span, (int64_t)tokens->count);
    }
    qsort(tokens->storage, kept, sizeof *tokens->storage, compare_spans);
    tokens->context.count = kept;
    return true;
}

struct prompt *prompt_create_in(struct context context, const void *ids, size_t count,
                                const char *salt, struct error *error)
{
    struct prompt *tokens =
        create_on(create_run(ids, count, count), count, salt ? salt : "", context);
    if (tokens && normalize_context(tokens))
        return tokens;
    if (tokens)
        error_set(error, RECURD_DAMAGED, "its context has a malformed range");
    else
        error_set(error, RECURD_NO_MEMORY, "no memory for %zu token ids", count);
    prompt_release(tokens);
    return NULL;
}

struct prompt *prompt_share(struct prompt *tokens, const struct prompt *earlier)
{
    struct token_run *run = tokens && earlier ? earlier->run : NULL;
    if (!run || run == tokens->run ||
        memcmp(run->ids, tokens->ids, size_min(run->count, tokens->count) * sizeof(int32_t)) != 0)
        return prompt_retain(tokens);
    if (tokens->count > run->capacity)
        run = create_run(tokens->ids, tokens->count, tokens->count + tokens->count / 2);
    else if (tokens->count > run->count)
        extend_run(run, tokens->ids, tokens->count);
    struct prompt *shared = create_on(run, tokens->count, tokens->salt, tokens->context);
    return shared ? shared : prompt_retain(tokens);
}

void prompt_shorten(struct prompt *tokens, size_t count)
{
    tokens->count = count;
}

struct prompt *prompt_retain(struct prompt *tokens)
{
    if (tokens)
        tokens->references++;
    return tokens;
}

void prompt_release(struct prompt *tokens)
{
    if (!tokens || --tokens->references > 0)
        return;
    if (--tokens->run->references == 0)
        free(tokens->run);
    free(tokens);
}

static bool context_begins(struct context whole, const struct prompt *start)
{
    const int64_t end = (int64_t)start->count;
    size_t i = 0;
    for (; i < whole.count && whole.spans[i].start < end; i++) {
        const struct context_span cut = context_span_cut(whole.spans[i], end);
        if (i == start->context.count || memcmp(&cut, &start->context.spans[i], sizeof cut) != 0)
            return false;
    }
    return i == start->context.count;
}

bool prompt_ids_begin(const struct prompt *whole, const struct prompt *start)
{
    return memcmp(start->ids, whole->ids, start->count * sizeof(int32_t)) == 0;
}

void prompt_note_same_ids(const struct prompt *whole, const struct prompt *start)
{
    start->run->same_serial = whole->run->serial;
    start->run->same_count = start->count;
}

bool prompt_begins(const struct prompt *whole, const struct prompt *start)
{
    const struct token_run *run = start->run;
    const bool is_noted = run->same_serial == whole->run->serial && run->same_count >= start->count;
    return strcmp(start->salt, whole->salt) == 0 && context_begins(whole->context, start) &&
           (is_noted || prompt_ids_begin(whole, start));
}

bool prompt_equal(const struct prompt *a, const struct prompt *b)
{
    return a && b && a->count == b->count && prompt_begins(a, b);
}

void prompt_describe(const struct prompt *tokens, struct state_contents *contents)
{
    if (!tokens)
        return;
    contents->tokens = tokens->ids;
    contents->token_count = tokens->count;
    contents->salt = tokens->salt[0] ? tokens->salt : NULL;
    contents->context = tokens->context;
}
