/*
 * Removes the sequences and published prefixes that match a filter. Keys are hashes, so this lists
 * them all. It reads each sequence's head, and a state file's header where it needs to know more.
 * An object that is damaged, or that goes meanwhile, matches nothing.
 */
#include "cache/remote/head.h"

#include <endian.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    MOST_HEADER_BYTES = 100 << 20 /* the limit of safetensors */
};

struct erasing {
    struct store *store;
    const struct cache_filter *filter;
    struct cache_erased *erased;

    /* The prefixes in one folder of format 1 have the same tenant, model and salt. */
    char folder[S3_KEY_BYTES];
    bool folder_matches;
};

static recurd_status download_header(struct s3 *s3, const char *key, int64_t bytes, int file,
                                     json_t **header, struct error *error)
{
    uint64_t length = 0;
    if (bytes < (int64_t)sizeof length || s3_download(s3, key, file, sizeof length, error))
        return bytes < (int64_t)sizeof length ? RECURD_OK : error->status;
    length = read(file, &length, sizeof length) == sizeof length ? le64toh(length) : UINT64_MAX;
    if (length > MOST_HEADER_BYTES || length > (uint64_t)bytes - sizeof length)
        return RECURD_OK;
    if (s3_download(s3, key, file, (int64_t)(sizeof length + length), error))
        return error->status;
    *header = json_loadfd(file, 0, NULL);
    return RECURD_OK;
}

static bool has(const json_t *metadata, const char *name, const char *wanted)
{
    const char *text = json_string_value(json_object_get(metadata, name));
    return !wanted || strcmp(text ? text : "", wanted) == 0;
}

/* RECURD_NOT_FOUND if the object is no state file, or is gone. */
static recurd_status match_file(const struct erasing *self, const char *key, int64_t bytes,
                                bool *matches, struct error *error)
{
    const struct cache_filter *filter = self->filter;
    const int file = memfd_create("header", MFD_CLOEXEC);
    if (file < 0)
        return error_set(error, RECURD_NO_MEMORY, "no room for a header: %s", strerror(errno));
    json_t *header = NULL;
    const recurd_status status = download_header(self->store->s3, key, bytes, file, &header, error);
    close(file);
    const json_t *metadata = json_object_get(header, "__metadata__");
    const bool is_state = metadata != NULL;
    *matches = is_state && has(metadata, "tenant", filter->tenant) &&
               has(metadata, "model", filter->model) && has(metadata, "salt", filter->salt);
    json_decref(header);
    return status || is_state ? status : error_set(error, RECURD_NOT_FOUND, "it is no state file");
}

static recurd_status erase_prefix(void *context, const struct s3_entry *entry, struct error *error)
{
    struct erasing *self = context;
    const size_t length = (size_t)(strrchr(entry->key, '/') - entry->key);
    if (!store_prefix_is_flat(entry->key)) {
        *self->folder = '\0';
        self->folder_matches = store_prefix_matches(entry->key, self->filter);
    } else if (length != strlen(self->folder) || strncmp(entry->key, self->folder, length) != 0) {
        *self->folder = '\0';
        const recurd_status status =
            match_file(self, entry->key, entry->bytes, &self->folder_matches, error);
        if (status)
            return status == RECURD_NOT_FOUND ? RECURD_OK : status;
        snprintf(self->folder, sizeof self->folder, "%.*s", (int)length, entry->key);
    }
    if (!self->folder_matches)
        return RECURD_OK;
    return store_unpublish(self->store, entry->key, &self->erased->published_prefixes, error);
}

/* A head's id is "TENANT/ID". */
static bool match_head(const struct cache_filter *filter, const struct stored_json *head)
{
    const char *id = stored_json_text(head, "id");
    const char *start = filter->id_prefix ? filter->id_prefix : "";
    const size_t length = strlen(filter->tenant);
    return strncmp(id, filter->tenant, length) == 0 && id[length] == '/' &&
           strncmp(id + length + 1, start, strlen(start)) == 0 &&
           has(head->fields, "model", filter->model);
}

static recurd_status erase_if_matching(const struct erasing *self, const struct stored_json *head,
                                       struct error *error)
{
    bool matches = match_head(self->filter, head);
    if (matches && self->filter->salt) {
        const struct key key = head_neighbour(head, stored_json_text(head, "object"));
        if (match_file(self, key.text, json_integer_value(json_object_get(head->fields, "bytes")),
                       &matches, error))
            return error->status;
    }
    if (!matches || store_remove(self->store, stored_json_text(head, "id"), false, error))
        return matches ? error->status : RECURD_OK;
    self->erased->sequences++;
    return RECURD_OK;
}

/* A save may replace the state between the reads of the head and of its header. */
static recurd_status erase_sequence(void *context, const struct s3_entry *entry,
                                    struct error *error)
{
    const struct erasing *self = context;
    if (strcmp(strrchr(entry->key, '/'), "/head") != 0)
        return RECURD_OK;
    struct stored_json head = {0};
    snprintf(head.key, sizeof head.key, "%s", entry->key);
    recurd_status status = RECURD_NOT_FOUND;
    for (int round = 0; round < STORE_MOST_ROUNDS && status == RECURD_NOT_FOUND; round++) {
        status = stored_json_read(self->store->s3, &head, error);
        if (!status)
            status = erase_if_matching(self, &head, error);
    }
    stored_json_free(&head);
    return status == RECURD_NOT_FOUND || status == RECURD_DAMAGED ? RECURD_OK : status;
}

recurd_status store_erase(struct store *store, const struct cache_filter *filter,
                          struct cache_erased *erased, struct error *error)
{
    struct erasing self = {store, filter, erased};
    if (!filter->id_prefix && s3_list(store->s3, "prefixes/", erase_prefix, &self, error))
        return error->status;
    if (s3_list(store->s3, "sequences/", erase_sequence, &self, error))
        return error->status;
    return store_tidy_heads(store, filter, error); /* a failed upload may have left no head */
}
