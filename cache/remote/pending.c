#include "cache/remote/pending.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DRAFT ".new"

static json_t *load(const struct store *store, const char *name)
{
    const int descriptor = openat(store->notes.pending_folder, name, O_RDONLY | O_CLOEXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "r");
    json_t *note = file ? json_loadf(file, 0, NULL) : NULL;
    if (file)
        fclose(file);
    else if (descriptor >= 0)
        close(descriptor);
    return note;
}

void pending_save(const struct pending *pending)
{
    const int folder = pending->store->notes.pending_folder;
    const struct label name = label_of_text(pending->key);
    if (json_array_size(pending->entries) == 0) {
        unlinkat(folder, name.text, 0);
        return;
    }
    char draft[sizeof name.text + sizeof DRAFT];
    snprintf(draft, sizeof draft, "%s" DRAFT, name.text);
    json_t *note = json_pack("{ss sO}", "head", pending->key, "entries", pending->entries);
    char *text = json_dumps(note, JSON_COMPACT);
    const int file =
        text ? openat(folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600) : -1;
    if (file >= 0 && write(file, text, strlen(text)) == (ssize_t)strlen(text) &&
        fdatasync(file) == 0 && renameat(folder, draft, folder, name.text) == 0)
        fsync(folder);
    else
        unlinkat(folder, draft, 0);
    if (file >= 0)
        close(file);
    free(text);
    json_decref(note);
}

static bool is_open(const struct store *store, const char *key)
{
    const struct pending *other = LIST_FIRST(&store->pendings);
    while (other && strcmp(other->key, key) != 0)
        other = LIST_NEXT(other, link);
    return other != NULL;
}

void pending_open(struct store *store, const char *key, struct pending *pending)
{
    *pending = (struct pending){.store = store, .key = key};
    pthread_mutex_lock(&store->lock);
    while (is_open(store, key))
        pthread_cond_wait(&store->changed, &store->lock);
    LIST_INSERT_HEAD(&store->pendings, pending, link);
    pthread_mutex_unlock(&store->lock);

    json_t *note = load(store, label_of_text(key).text);
    json_t *entries = json_object_get(note, "entries");
    pending->entries = json_is_array(entries) ? json_incref(entries) : json_array();
    json_decref(note);
}

void pending_close(struct pending *pending)
{
    struct store *store = pending->store;
    json_decref(pending->entries);
    pthread_mutex_lock(&store->lock);
    LIST_REMOVE(pending, link);
    pthread_cond_broadcast(&store->changed);
    pthread_mutex_unlock(&store->lock);
}

/* An object's name is drawn for one upload, so it identifies the entry. */
static void add_entry(const struct pending *pending, json_t *entry)
{
    for (size_t i = 0; i < json_array_size(pending->entries); i++)
        if (json_equal(json_object_get(json_array_get(pending->entries, i), "object"),
                       json_object_get(entry, "object")))
            return;
    json_array_append(pending->entries, entry);
}

void pending_add(struct pending *pending, json_t *former, json_t *upload)
{
    add_entry(pending, former);
    add_entry(pending, upload);
    pending_save(pending);
}

bool pending_exists(const struct store *store, const char *key)
{
    return faccessat(store->notes.pending_folder, label_of_text(key).text, F_OK, 0) == 0;
}

recurd_status pending_list(struct store *store, pending_visit_fn *visit, const void *context,
                           struct error *error)
{
    struct dirent **files = NULL;
    const int count = scandirat(store->notes.pending_folder, ".", &files, NULL, NULL);
    if (count < 0)
        return error_set(error, RECURD_STORAGE, "cannot list the unfinished uploads: %s",
                         strerror(errno));
    recurd_status status = RECURD_OK;
    for (int i = 0; i < count; i++) {
        const bool is_note = !status && strlen(files[i]->d_name) == LABEL_DIGITS;
        json_t *note = is_note ? load(store, files[i]->d_name) : NULL;
        const char *key = json_string_value(json_object_get(note, "head"));
        if (key && strchr(key, '/'))
            status = visit(store, key, context, error);
        json_decref(note);
        free(files[i]);
    }
    free((void *)files);
    return status;
}
