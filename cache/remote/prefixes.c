/* Published checkpoints. They have no owner: whoever computes one computes the same. */
#include "cache/remote/store.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct search {
    const struct store_prefix *prefix;
    char folder[S3_KEY_BYTES / 2];
    struct store_match *match;
    size_t count; /* of the tokens whose key follows; a listing gives equal lengths together */
    char key[S3_KEY_BYTES];
};

static void name_folder(struct search *search)
{
    const struct store_prefix *prefix = search->prefix;
    const struct label parts[] = {label_of_text(prefix->tenant), label_of_text(prefix->model.name),
                                  label_of_text(prefix->model.revision),
                                  label_of_text(prefix->salt ? prefix->salt : "")};
    const struct label scope = label_of_bytes(parts, sizeof parts);
    snprintf(search->folder, sizeof search->folder, "prefixes/%s/", scope.text);
}

static void name_key(struct search *search, size_t count)
{
    const struct label tokens = label_of_bytes(search->prefix->tokens, count * sizeof(int32_t));
    snprintf(search->key, sizeof search->key, "%s%zu-%s.safetensors", search->folder, count,
             tokens.text);
    search->count = count;
}

recurd_status store_publish(struct store *store, const struct store_prefix *prefix, int file,
                            struct error *error)
{
    struct stat info;
    if (fstat(file, &info) != 0)
        return error_set(error, RECURD_STORAGE, "the local file: %s", strerror(errno));
    struct search search = {prefix};
    name_folder(&search);
    name_key(&search, prefix->token_count);
    return s3_upload(store->s3, search.key, file, info.st_size, error);
}

static recurd_status consider(void *context, const struct s3_entry *entry, struct error *error)
{
    (void)error;
    struct search *search = context;
    const size_t count = strtoull(entry->key + strlen(search->folder), NULL, 10);
    if (count <= search->match->token_count || count > search->prefix->token_count)
        return RECURD_OK;
    if (count != search->count)
        name_key(search, count);
    if (strcmp(entry->key, search->key) == 0) {
        *search->match = (struct store_match){count, entry->bytes};
        memcpy(search->match->key, search->key, sizeof search->key);
    }
    return RECURD_OK;
}

recurd_status store_match(struct store *store, const struct store_prefix *prefix,
                          struct store_match *match, struct error *error)
{
    struct search search = {prefix, .match = match};
    *match = (struct store_match){0};
    name_folder(&search);
    return s3_list(store->s3, search.folder, consider, &search, error);
}
