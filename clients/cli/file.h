/*
 * Reads whole files, and writes one under a temporary name that is renamed once it is complete.
 * A failure names the path and the system's reason, and leaves an existing file as it was.
 */
#ifndef CLIENTS_CLI_FILE_H
#define CLIENTS_CLI_FILE_H

#include "protocol/base/error.h"

#include <limits.h>
#include <stdio.h>

/* Reads a file or a pipe to its end, or standard input for "-". The caller frees `*bytes`. */
recurd_status file_read(const char *path, void **bytes, size_t *size, struct error *error);

/* Fails if writing `output` would destroy `input`, or mix with what the program prints. */
recurd_status file_check_distinct(const char *input, const char *output, struct error *error);

/* A file that takes the place of its path only when it is complete. */
struct file_draft {
    FILE *stream;
    char path[PATH_MAX];
    char temporary[PATH_MAX + 32]; /* empty for a pipe or a device, which is written directly */
};

/* Opens the draft. Call it before the work, so that a bad path is found before anything changes. */
recurd_status file_begin(const char *path, struct file_draft *draft, struct error *error);

/* Fails if any write to the stream did. */
recurd_status file_commit(struct file_draft *draft, struct error *error);

/* Does nothing to a draft that is committed or all zero. */
void file_discard(struct file_draft *draft);

#endif
