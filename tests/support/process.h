/* A child that runs one of recurd's programs, and dies with the test. A failure fails the test. */
#ifndef TESTS_SUPPORT_PROCESS_H
#define TESTS_SUPPORT_PROCESS_H

#include <limits.h>
#include <stddef.h>
#include <sys/types.h>

struct process {
    pid_t pid;
    int output_fd;
    char output[1 << 16]; /* its standard output and error so far, together */
    size_t output_bytes;
};

/* Programs are beside the test, or in RECURD_BIN_DIR. */
void process_find_program(const char *name, char path[PATH_MAX]);

/* `arguments` ends with NULL. The first names a program. */
void process_start(struct process *process, const char *const *arguments);

/* Reads until a whole line holds `text`, and returns where; NULL if the process ends first. */
const char *process_await_line(struct process *process, const char *text);

/* Reads to the end. Returns the exit status, or 128 plus the signal that ended the process. */
int process_wait(struct process *process);

#endif
