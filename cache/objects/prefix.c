#include "cache/objects/prefix.h"

#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static struct token_run *create_run(const void *ids, size_t count, size_t capacity)
{
    struct token_run *run = malloc(sizeof *run + capacity * sizeof(int32_t));
    if (run)
        *run = (struct token_run){.count = count, .capacity = capacity};
    if (run && count > 0)
        memcpy(run->ids, ids, count * sizeof(int32_t));
    return run;
}

/* NULL if there is no run or no memory. A run that nothing refers to is then freed. */
static struct prompt *create_in(struct token_run *run, size_t count, const char *salt)
{
    struct prompt *tokens = run ? malloc(sizeof *tokens + strlen(salt) + 1) : NULL;
    if (!tokens) {
        free(run && run->references == 0 ? run : NULL);
        return NULL;
    }
    *tokens = (struct prompt){1, run, run->ids, count};
    memcpy(tokens->salt, salt, strlen(salt) + 1);
    run->references++;
    return tokens;
}

struct prompt *prompt_create(const void *ids, size_t count, const char *salt, struct error *error)
{
    struct prompt *tokens = create_in(create_run(ids, count, count), count, salt ? salt : "");
    if (!tokens)
        error_set(error, RECURD_NO_MEMORY, "no memory for %zu token ids", count);
    return tokens;
}

struct prompt *prompt_share(struct prompt *tokens, const struct prompt *earlier)
{
    struct token_run *run = tokens && earlier ? earlier->run : NULL;
    if (!run || run == tokens->run ||
        memcmp(run->ids, tokens->ids, size_min(run->count, tokens->count) * sizeof(int32_t)) != 0)
        return prompt_retain(tokens);
    if (tokens->count > run->capacity) {
        run = create_run(tokens->ids, tokens->count, tokens->count + tokens->count / 2);
    } else if (tokens->count > run->count) {
        memcpy(run->ids + run->count, tokens->ids + run->count,
               (tokens->count - run->count) * sizeof(int32_t));
        run->count = tokens->count;
    }
    struct prompt *shared = create_in(run, tokens->count, tokens->salt);
    return shared ? shared : prompt_retain(tokens);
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

static bool begins(const struct prompt *start, const struct prompt *whole)
{
    return strcmp(start->salt, whole->salt) == 0 &&
           memcmp(start->ids, whole->ids, start->count * sizeof(int32_t)) == 0;
}

bool prompt_equal(const struct prompt *a, const struct prompt *b)
{
    return a && b && a->count == b->count && begins(a, b);
}

static uint64_t first_hash(const struct prefixes *prefixes, const struct model *model,
                           const struct prompt *tokens)
{
    return XXH3_64bits_withSeed(tokens->salt, strlen(tokens->salt),
                                prefixes->seed + model->instance);
}

static uint64_t next_hash(uint64_t hash, int32_t id)
{
    hash = (hash ^ (uint32_t)id) * 0x9e3779b97f4a7c15U;
    return hash ^ hash >> 32;
}

void prefixes_add(struct prefixes *prefixes, struct prefix_entry *entry, const struct model *model,
                  const struct prompt *tokens)
{
    uint64_t hash = first_hash(prefixes, model, tokens);
    for (size_t i = 0; i < tokens->count; i++)
        hash = next_hash(hash, tokens->ids[i]);
    *entry = (struct prefix_entry){.model = model, .tokens = tokens};
    table_add(&prefixes->table, &entry->link, hash & prefixes->hash_mask);
    prefixes->lengths[tokens->count % PREFIX_LENGTH_CLASSES]++;
}

void prefixes_remove(struct prefixes *prefixes, struct prefix_entry *entry)
{
    if (!entry->tokens)
        return;
    table_remove(&prefixes->table, &entry->link);
    prefixes->lengths[entry->tokens->count % PREFIX_LENGTH_CLASSES]--;
    entry->tokens = NULL;
}

/* From `link` on, the first entry of its hash that has this model and length. */
static struct prefix_entry *candidate(struct table_link *link, const struct model *model,
                                      size_t length)
{
    for (; link; link = table_next(link)) {
        struct prefix_entry *entry = TABLE_ENTRY(link, struct prefix_entry, link);
        if (entry->model == model && entry->tokens->count == length)
            return entry;
    }
    return NULL;
}

static struct prefix_entry *longest_candidate(const struct prefixes *prefixes,
                                              const struct model *model,
                                              const struct prompt *prompt, size_t most)
{
    struct prefix_entry *longest = NULL;
    uint64_t hash = first_hash(prefixes, model, prompt);
    for (size_t length = 1; length <= most; length++) {
        hash = next_hash(hash, prompt->ids[length - 1]);
        if (prefixes->lengths[length % PREFIX_LENGTH_CLASSES] == 0)
            continue;
        struct prefix_entry *found =
            candidate(table_first(&prefixes->table, hash & prefixes->hash_mask), model, length);
        longest = found ? found : longest;
    }
    return longest;
}

/* Ids are compared once, for the longest candidate. Only a collision takes a second pass. */
struct prefix_entry *prefixes_find(const struct prefixes *prefixes, const struct model *model,
                                   const struct prompt *prompt)
{
    struct prefix_entry *found = longest_candidate(prefixes, model, prompt, prompt->count);
    while (found && !begins(found->tokens, prompt)) {
        const size_t length = found->tokens->count;
        found = candidate(table_next(&found->link), model, length);
        if (!found)
            found = longest_candidate(prefixes, model, prompt, length - 1);
    }
    return found;
}
