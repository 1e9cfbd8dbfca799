/*
 * What a state directory remembers about a store, in its folder store/:
 *
 *   runs           the label of each start of a daemon here, synced before the label is used
 *   NAME/HASH      a link for each sequence that has been in that store: its file and its object
 *   NAME/pending/  the notes of pending.h
 *
 * Links are not synced. Losing one costs an upload, or hides that the sequence was deleted.
 * Only opening the notes can fail.
 */
#ifndef CACHE_REMOTE_NOTES_H
#define CACHE_REMOTE_NOTES_H

#include "cache/remote/label.h"
#include "protocol/base/error.h"

#include <stdbool.h>

struct notes {
    int folder;
    int pending_folder;
    struct label run;
    char *runs; /* NULL unless the notes are open */
};

recurd_status notes_open(struct notes *notes, const char *state_dir, const struct label *store,
                         struct error *error);
void notes_close(struct notes *notes);

bool notes_ran_here(const struct notes *notes, const char *run);

void notes_remember(const struct notes *notes, const char *id, int file, const char *object);
void notes_forget(const struct notes *notes, const char *id);
bool notes_know(const struct notes *notes, const char *id);

/* Whether `file` was remembered as `object`, or as any if that is NULL. */
bool notes_match(const struct notes *notes, const char *id, int file, const char *object);

#endif
