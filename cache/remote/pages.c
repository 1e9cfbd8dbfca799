#include "cache/remote/pages.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define CLOSED "closed."
#define DATA "data."
#define REFERENCE "ref."

enum {
    MOST_COPIES = 4 /* that are noted of one page; a later collection finds the others */
};

/* An entry of a head. Its strings belong to the JSON. */
struct entry {
    const char *name;
    const char *copy;
    const char *reference;
    json_int_t bytes;
};

static bool is_label(const char *text, size_t room)
{
    return strlen(text) < room && text[strspn(text, "0123456789abcdef-")] == '\0';
}

static bool read_entry(const json_t *json, struct entry *entry)
{
    return json_unpack((json_t *)json, "[sssI]", &entry->name, &entry->copy, &entry->reference,
                       &entry->bytes) == 0 &&
           is_label(entry->name, IO_PAGE_NAME_BYTES) && is_label(entry->copy, IO_NAME_BYTES) &&
           is_label(entry->reference, IO_NAME_BYTES) && entry->bytes > 0;
}

/* An object from the pages' names to their entries; or NULL if there is no memory. */
static json_t *index_entries(const json_t *entries)
{
    json_t *index = json_object();
    for (size_t i = 0; index && i < json_array_size(entries); i++) {
        struct entry entry;
        if (read_entry(json_array_get(entries, i), &entry) &&
            json_object_set(index, entry.name, json_array_get(entries, i)) != 0) {
            json_decref(index);
            return NULL;
        }
    }
    return index;
}

static recurd_status lack_memory(struct error *error)
{
    return error_set(error, RECURD_NO_MEMORY, "no memory for a list of pages");
}

static struct s3_item *add_key(struct s3_batch *batch, const char *page, const char *kind,
                               const char *label)
{
    struct s3_item *item = &batch->items[batch->count++];
    snprintf(item->key, sizeof item->key, "pages/%.64s/%s%.64s", page, kind, label);
    return item;
}

/* The label, if the key is of that kind; else NULL. */
static const char *label_of(const char *key, const char *kind)
{
    const char *name = strrchr(key, '/') + 1;
    const bool fits =
        strncmp(name, kind, strlen(kind)) == 0 && is_label(name + strlen(kind), IO_NAME_BYTES);
    return fits ? name + strlen(kind) : NULL;
}

bool pages_is_reference(const char *key)
{
    return label_of(key, REFERENCE) != NULL;
}

/* Listing a page's folder */

struct folder {
    bool is_used;
    size_t count;
    struct copy {
        char label[IO_NAME_BYTES];
        bool is_closed;
        int64_t bytes;
    } copies[MOST_COPIES];
};

/* The marks come first, so a copy whose mark found no room finds none either. */
static recurd_status note_object(void *folders, const struct s3_entry *entry, struct error *error)
{
    (void)error;
    struct folder *folder = (struct folder *)folders + entry->item;
    const char *closed = label_of(entry->key, CLOSED);
    const char *label = closed ? closed : label_of(entry->key, DATA);
    folder->is_used = pages_is_reference(entry->key);
    if (!label)
        return folder->is_used ? S3_ENOUGH : RECURD_OK;
    size_t i = 0;
    while (i < folder->count && strcmp(folder->copies[i].label, label) != 0)
        i++;
    if (i == folder->count && i < MOST_COPIES) {
        folder->copies[i] = (struct copy){"", closed != NULL, entry->bytes};
        snprintf(folder->copies[folder->count++].label, IO_NAME_BYTES, "%s", label);
    }
    return RECURD_OK;
}

static recurd_status list_folders(struct store *store, const struct s3_batch *batch,
                                  struct folder folders[S3_BATCH_ITEMS], struct error *error)
{
    memset(folders, 0, S3_BATCH_ITEMS * sizeof *folders);
    return s3_list_each(store->s3, batch, note_object, folders, error);
}

/* Files */

static recurd_status open_file(const struct store_state *state, const struct store_page *page,
                               bool creates, struct s3_item *item, struct error *error)
{
    struct stat info = {.st_size = page->bytes};
    int failure = state->io->open_handle(state->io->context, page->file, creates, &item->file);
    item->file = failure ? -1 : item->file;
    if (!failure && !creates && fstat(item->file, &info) != 0)
        failure = errno;
    item->bytes = info.st_size;
    return failure ? error_set(error, RECURD_STORAGE, "cannot open %s: %s", page->file,
                               strerror(failure))
                   : RECURD_OK;
}

static void close_files(const struct store_state *state, const struct s3_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i].file >= 0)
            state->io->close_handle(state->io->context, batch->items[i].file);
}

/* Uploading */

/* A batch of the pages that a head does not list yet. */
struct page_upload {
    LIST_ENTRY(page_upload) link;
    const struct store_state *state;
    const char *label;
    const char *reference; /* the text of each */
    json_t *index;         /* which gains their entries */
    size_t count;
    const struct store_page *pages[S3_BATCH_ITEMS];
};

static bool overlaps_another(const struct store *store, const struct page_upload *self)
{
    const struct page_upload *other = NULL;
    LIST_FOREACH (other, &store->page_uploads, link)
        for (size_t i = 0; i < self->count * other->count; i++)
            if (strcmp(self->pages[i % self->count]->name, other->pages[i / self->count]->name) ==
                0)
                return true;
    return false;
}

/* Uses the first copy that is open, or adds the page's file to those that are to be sent. */
static recurd_status choose_copy(const struct page_upload *self, const struct store_page *page,
                                 const struct folder *folder, struct s3_batch *lacking,
                                 struct error *error)
{
    const struct copy *copy = folder->copies;
    while (copy < folder->copies + folder->count && copy->is_closed)
        copy++;
    struct s3_item *own = copy == folder->copies + folder->count
                              ? add_key(lacking, page->name, DATA, self->label)
                              : NULL;
    if (own && open_file(self->state, page, false, own, error))
        return error->status;
    json_t *entry = json_pack("[sssI]", page->name, own ? self->label : copy->label, self->label,
                              (json_int_t)(own ? own->bytes : copy->bytes));
    return json_object_set_new(self->index, page->name, entry) ? lack_memory(error) : RECURD_OK;
}

static recurd_status send_lacking(struct store *store, const struct page_upload *self,
                                  struct error *error)
{
    struct s3_batch references = {0};
    struct s3_batch names = {0};
    struct s3_batch lacking = {0};
    struct folder folders[S3_BATCH_ITEMS];
    for (size_t i = 0; i < self->count; i++) {
        add_key(&references, self->pages[i]->name, REFERENCE, self->label);
        add_key(&names, self->pages[i]->name, "", "");
    }
    bool failed = s3_put_each(store->s3, &references, self->reference, error) ||
                  list_folders(store, &names, folders, error);
    for (size_t i = 0; !failed && i < self->count; i++)
        failed = choose_copy(self, self->pages[i], &folders[i], &lacking, error);
    failed = failed || s3_upload_each(store->s3, &lacking, error);
    close_files(self->state, &lacking);
    return failed ? error->status : RECURD_OK;
}

static recurd_status upload_batch(struct store *store, struct page_upload *self,
                                  struct error *error)
{
    pthread_mutex_lock(&store->lock);
    while (overlaps_another(store, self))
        pthread_cond_wait(&store->changed, &store->lock);
    LIST_INSERT_HEAD(&store->page_uploads, self, link);
    pthread_mutex_unlock(&store->lock);

    const recurd_status status = send_lacking(store, self, error);

    pthread_mutex_lock(&store->lock);
    LIST_REMOVE(self, link);
    pthread_cond_broadcast(&store->changed);
    pthread_mutex_unlock(&store->lock);
    self->count = 0;
    return status;
}

json_t *pages_plan(const struct stored_json *head, const char *label,
                   const struct store_state *state)
{
    json_t *index = index_entries(json_object_get(head->fields, "pages"));
    json_t *entries = json_array();
    for (size_t i = 0; i < state->page_count; i++)
        if (!json_object_get(index, state->pages[i].name))
            json_array_append_new(entries,
                                  json_pack("[sssi]", state->pages[i].name, label, label, 1));
    json_decref(index);
    return entries;
}

recurd_status pages_upload(struct store *store, const struct stored_json *head, const char *label,
                           const struct store_state *state, json_t *entries, struct error *error)
{
    char reference[S3_KEY_BYTES + 32];
    snprintf(reference, sizeof reference, "{\"format\": 2, \"head\": \"%s\"}", head->key);
    struct page_upload batch = {.state = state,
                                .label = label,
                                .reference = reference,
                                .index = index_entries(json_object_get(head->fields, "pages"))};
    recurd_status status = batch.index ? RECURD_OK : lack_memory(error);
    for (size_t i = 0; !status && i < state->page_count; i++) {
        if (!json_object_get(batch.index, state->pages[i].name))
            batch.pages[batch.count++] = &state->pages[i];
        if (batch.count == S3_BATCH_ITEMS || (batch.count > 0 && i + 1 == state->page_count))
            status = upload_batch(store, &batch, error);
    }
    for (size_t i = 0; !status && i < state->page_count; i++)
        if (json_array_append(entries, json_object_get(batch.index, state->pages[i].name)) != 0)
            status = lack_memory(error);
    json_decref(batch.index);
    return status;
}

/* Downloading */

recurd_status pages_read(const json_t *entries, struct store_state *state, struct error *error)
{
    free(state->pages);
    state->page_count = 0;
    state->pages = calloc(json_array_size(entries) + 1, sizeof *state->pages);
    if (!state->pages)
        return lack_memory(error);
    for (size_t i = 0; i < json_array_size(entries); i++) {
        struct entry entry;
        if (!read_entry(json_array_get(entries, i), &entry))
            return error_set(error, RECURD_DAMAGED, "its list of pages is not what recurd wrote");
        struct store_page *page = &state->pages[state->page_count++];
        snprintf(page->name, sizeof page->name, "%s", entry.name);
        snprintf(page->source, sizeof page->source, "%s", entry.copy);
        page->bytes = entry.bytes;
    }
    return RECURD_OK;
}

recurd_status store_fetch_pages(struct store *store, const struct store_state *state,
                                struct error *error)
{
    const struct store_page *page = state->pages;
    const struct store_page *end = page + state->page_count;
    bool failed = false;
    while (!failed && page < end) {
        struct s3_batch batch = {0};
        for (; !failed && page < end && batch.count < S3_BATCH_ITEMS; page++)
            failed =
                *page->file && open_file(state, page, true,
                                         add_key(&batch, page->name, DATA, page->source), error);
        failed = failed || s3_download_each(store->s3, &batch, error);
        for (size_t i = 0; !failed && i < batch.count; i++)
            failed = store_sync_download(batch.items[i].file, batch.items[i].bytes, error);
        close_files(state, &batch);
    }
    return failed ? error->status : RECURD_OK;
}

/* Removing */

/* The key of that kind for copy number `copy` of each page that has one, and no reference. */
static struct s3_batch name_copies(const struct s3_batch *names, const struct folder *folders,
                                   size_t copy, const char *kind)
{
    struct s3_batch batch = {0};
    for (size_t i = 0; i < names->count; i++)
        if (!folders[i].is_used && copy < folders[i].count)
            add_key(&batch, names->items[i].key + strlen("pages/"), kind,
                    folders[i].copies[copy].label);
    return batch;
}

recurd_status pages_collect(struct store *store, const struct s3_batch *names, struct error *error)
{
    struct folder found[S3_BATCH_ITEMS];
    struct folder again[S3_BATCH_ITEMS];
    if (list_folders(store, names, found, error))
        return error->status;
    for (size_t copy = 0; copy < MOST_COPIES; copy++) {
        struct s3_batch marks = name_copies(names, found, copy, CLOSED);
        if (marks.count == 0)
            break;
        if (s3_put_each(store->s3, &marks, "closed", error) ||
            list_folders(store, names, again, error))
            return error->status;
        for (size_t i = 0; i < names->count; i++)
            found[i].is_used |= again[i].is_used;
        marks = name_copies(names, found, copy, CLOSED);
        const struct s3_batch copies = name_copies(names, found, copy, DATA);
        if (s3_delete_each(store->s3, &copies, error) || s3_delete_each(store->s3, &marks, error))
            return error->status;
    }
    return RECURD_OK;
}

static bool lists(const json_t *index, const char *name, const char *reference)
{
    struct entry entry;
    return read_entry(json_object_get(index, name), &entry) &&
           strcmp(entry.reference, reference) == 0;
}

recurd_status pages_release(struct store *store, const json_t *entries, const json_t *kept,
                            struct error *error)
{
    json_t *index = index_entries(kept);
    bool failed = !index && lack_memory(error);
    for (size_t next = 0; !failed && next < json_array_size(entries);) {
        struct s3_batch references = {0};
        struct s3_batch names = {0};
        for (; next < json_array_size(entries) && names.count < S3_BATCH_ITEMS; next++) {
            struct entry entry;
            if (!read_entry(json_array_get(entries, next), &entry) ||
                lists(index, entry.name, entry.reference))
                continue;
            add_key(&references, entry.name, REFERENCE, entry.reference);
            add_key(&names, entry.name, "", "");
        }
        failed =
            s3_delete_each(store->s3, &references, error) || pages_collect(store, &names, error);
    }
    json_decref(index);
    return failed ? error->status : RECURD_OK;
}

recurd_status pages_check_reference(struct store *store, const char *key, bool *is_live,
                                    struct error *error)
{
    char name[IO_PAGE_NAME_BYTES];
    struct stored_json reference = {0};
    struct stored_json head = {0};
    snprintf(name, sizeof name, "%s", key + strlen("pages/"));
    snprintf(reference.key, sizeof reference.key, "%s", key);
    recurd_status status = stored_json_read(store->s3, &reference, error);
    snprintf(head.key, sizeof head.key, "%s", stored_json_text(&reference, "head"));
    if (!status && *head.key)
        status = stored_json_read(store->s3, &head, error);
    json_t *index = index_entries(json_object_get(head.fields, "pages"));
    status = status || index ? status : lack_memory(error);
    *is_live = status || lists(index, name, label_of(key, REFERENCE));
    json_decref(index);
    stored_json_free(&head);
    stored_json_free(&reference);
    return *is_live ? status : s3_delete(store->s3, key, NULL, error);
}
