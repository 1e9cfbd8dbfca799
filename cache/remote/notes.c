#include "cache/remote/notes.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    NOTE_BYTES = 256
};

/* Makes a folder that survives a power cut, and returns it in place of `parent`; or -1. */
static int enter(int parent, const char *name)
{
    if (parent < 0)
        return -1;
    const bool made = (mkdirat(parent, name, 0700) == 0 || errno == EEXIST) && fsync(parent) == 0;
    const int folder = made ? openat(parent, name, O_DIRECTORY | O_CLOEXEC) : -1;
    close(parent);
    return folder;
}

static bool add_run(struct notes *notes, int file)
{
    struct stat info;
    if (dprintf(file, "%s\n", notes->run.text) < 0 || fsync(file) != 0 || fstat(file, &info) != 0)
        return false;
    const size_t length = (size_t)info.st_size;
    char *runs = calloc(length + 1, 1);
    if (!runs || pread(file, runs, length, 0) != info.st_size) {
        free(runs);
        return false;
    }
    for (char *hole = runs; (hole = memchr(hole, '\0', length - (size_t)(hole - runs)));)
        *hole = '\n'; /* a power cut can leave zeros */
    notes->runs = runs;
    return true;
}

recurd_status notes_open(struct notes *notes, const char *state_dir, const struct label *store,
                         struct error *error)
{
    *notes = (struct notes){.run = label_draw()};
    const int top = enter(open(state_dir, O_DIRECTORY | O_CLOEXEC), "store");
    const int file =
        top < 0 ? -1 : openat(top, "runs", O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    notes->folder = enter(top, store->text); /* which also syncs the name of that file */
    notes->pending_folder = enter(fcntl(notes->folder, F_DUPFD_CLOEXEC, 0), "pending");
    const bool added = file >= 0 && notes->pending_folder >= 0 && add_run(notes, file);
    if (!added)
        error_set(error, RECURD_STORAGE, "cannot write in %s/store: %s", state_dir,
                  strerror(errno));
    if (file >= 0)
        close(file);
    if (!added && notes->folder >= 0)
        close(notes->folder);
    if (!added && notes->pending_folder >= 0)
        close(notes->pending_folder);
    return added ? RECURD_OK : RECURD_STORAGE;
}

void notes_close(struct notes *notes)
{
    if (notes->runs) {
        close(notes->folder);
        close(notes->pending_folder);
    }
    free(notes->runs);
    notes->runs = NULL;
}

bool notes_ran_here(const struct notes *notes, const char *run)
{
    return strlen(run) == LABEL_DIGITS && strstr(notes->runs, run);
}

/* A state file is never rewritten, but may be renamed. */
static bool describe(int file, const char *object, char note[NOTE_BYTES])
{
    struct stat info;
    return fstat(file, &info) == 0 &&
           snprintf(note, NOTE_BYTES, "%ju %jd %jd.%09ld %s", (uintmax_t)info.st_ino,
                    (intmax_t)info.st_size, (intmax_t)info.st_mtim.tv_sec, info.st_mtim.tv_nsec,
                    object) < NOTE_BYTES;
}

void notes_remember(const struct notes *notes, const char *id, int file, const char *object)
{
    char note[NOTE_BYTES];
    const struct label name = label_of_text(id);
    const struct label draft = label_draw();
    if (describe(file, object, note) && symlinkat(note, notes->folder, draft.text) == 0)
        renameat(notes->folder, draft.text, notes->folder, name.text);
}

void notes_forget(const struct notes *notes, const char *id)
{
    const struct label name = label_of_text(id);
    if (unlinkat(notes->folder, name.text, 0) == 0)
        fsync(notes->folder); /* or a new sequence of that id could pass for a deleted one */
}

static bool recall(const struct notes *notes, const char *id, char note[NOTE_BYTES])
{
    const struct label name = label_of_text(id);
    const ssize_t length = readlinkat(notes->folder, name.text, note, NOTE_BYTES - 1);
    note[length < 0 ? 0 : length] = '\0';
    return length > 0;
}

bool notes_know(const struct notes *notes, const char *id)
{
    char note[NOTE_BYTES];
    return recall(notes, id, note);
}

bool notes_match(const struct notes *notes, const char *id, int file, const char *object)
{
    char note[NOTE_BYTES];
    char wanted[NOTE_BYTES];
    return recall(notes, id, note) && describe(file, object ? object : "", wanted) &&
           strncmp(note, wanted, object ? NOTE_BYTES : strlen(wanted)) == 0;
}
