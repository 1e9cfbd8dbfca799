/* The index of prefixes against a plain search, with its own hashes and with every hash equal. */
#include "cache/objects/prefix.h"
#include "kernels/reference/synth.h"
#include "tests/support/testing.h"

enum {
    MOST_TOKENS = 1100,
    ENTRIES = 150,
    ROUNDS = 3000
};

/* What a prompt is made from. Few values occur, so that prompts often begin alike. */
struct key {
    size_t model;
    size_t salt;
    size_t count;
    size_t odd_token;   /* the one id that is not 0, if there are that many */
    size_t image_start; /* likewise for an image */
    size_t image_tokens;
};

static const struct model ours = {.instance = 1};
static const struct model theirs = {.instance = 2};
static const struct model *const models[] = {&ours, &theirs};
static uint64_t throws;

static size_t below(size_t bound)
{
    return synth_bits(1, throws++) % bound;
}

static struct key draw_key(void)
{
    static const size_t places[] = {0, 255, 256, 700, MOST_TOKENS, MOST_TOKENS};
    struct key key = {below(8) == 0};
    key.salt = below(8) == 0;
    key.count = below(2) ? 1 + below(MOST_TOKENS) : 256 * (1 + below(4)) + below(3) - 1;
    key.odd_token = places[below(6)];
    key.image_start = places[below(6)];
    key.image_tokens = 100 << below(2);
    return key;
}

static struct prompt *make_prompt(struct key key)
{
    int32_t ids[MOST_TOKENS + 1] = {0};
    const struct context_span image = {(int64_t)key.image_start,
                                       (int64_t)(key.image_start + key.image_tokens), 1, "i"};
    ids[key.odd_token] = 1;
    return prompt_create_in((struct context){&image, 1}, ids, key.count, key.salt ? "s" : NULL,
                            &(struct error){0});
}

static size_t cut(size_t place, size_t count)
{
    return place < count ? place : count;
}

static bool begins(struct key whole, struct key start)
{
    const size_t count = start.count;
    return count <= whole.count && whole.model == start.model && whole.salt == start.salt &&
           cut(whole.odd_token, count) == cut(start.odd_token, count) &&
           cut(whole.image_start, count) == cut(start.image_start, count) &&
           cut(whole.image_start + whole.image_tokens, count) ==
               cut(start.image_start + start.image_tokens, count);
}

static void compare_with_a_plain_search(uint64_t hash_mask)
{
    static struct prefix_entry entries[ENTRIES];
    struct prompt *prompts[ENTRIES] = {0};
    struct key keys[ENTRIES];
    struct prefixes prefixes = {.seed = 7, .hash_mask = hash_mask};
    struct error error;
    size_t hits = 0;
    assert_false(table_init(&prefixes.table, &error) || table_init(&prefixes.anchors, &error));
    for (int round = 0; round < ROUNDS; round++) {
        const struct key key = draw_key();
        struct prompt *prompt = make_prompt(key);
        const struct prefix_entry *wanted = NULL;
        for (size_t i = 0; i < ENTRIES; i++)
            if (prompts[i] && begins(key, keys[i]) &&
                (!wanted || keys[i].count > wanted->tokens->count))
                wanted = &entries[i];
        const struct prefix_entry *guess = prefixes_guess(&prefixes, models[key.model], prompt);
        assert_true(guess == wanted || hash_mask == 0 || guess->tokens->context.count > 0);
        if (guess && prompt_ids_begin(prompt, guess->tokens))
            prompt_note_same_ids(prompt, guess->tokens);
        assert_ptr_equal(prefixes_find(&prefixes, models[key.model], prompt, key.count), wanted);
        hits += wanted != NULL;

        const bool is_new = !wanted || wanted->tokens->count < key.count;
        const size_t place = is_new ? below(ENTRIES) : (size_t)(wanted - entries);
        prefixes_remove(&prefixes, &entries[place]);
        prompt_release(prompts[place]);
        prefixes_add(&prefixes, &entries[place], models[key.model], prompt);
        prompts[place] = prompt;
        keys[place] = key;
    }
    assert_in_range(hits, ROUNDS / 4, ROUNDS - ROUNDS / 20);
    for (size_t i = 0; i < ENTRIES; i++) {
        prefixes_remove(&prefixes, &entries[i]);
        prompt_release(prompts[i]);
    }
    assert_int_equal(prefixes.table.count + prefixes.anchors.count, 0);
    table_destroy(&prefixes.table);
    table_destroy(&prefixes.anchors);
}

static void test_it_finds_the_longest_start(void **state)
{
    (void)state;
    compare_with_a_plain_search(UINT64_MAX);
}

static void test_no_other_model_salt_or_context_hits_when_every_hash_collides(void **state)
{
    (void)state;
    compare_with_a_plain_search(0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_it_finds_the_longest_start),
        cmocka_unit_test(test_no_other_model_salt_or_context_hits_when_every_hash_collides),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
