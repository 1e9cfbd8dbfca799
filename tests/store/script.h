/* An HTTP server on loopback that gives prepared answers, in order, and keeps what it was asked. */
#ifndef TESTS_STORE_SCRIPT_H
#define TESTS_STORE_SCRIPT_H

#include <pthread.h>
#include <stddef.h>

enum {
    SCRIPT_MAX_STEPS = 16
};

struct script_step {
    int code; /* 0 hangs up without an answer */
    const char *body;
    const char *headers; /* each ends with CRLF; an ETag and a date are always sent */
};

struct script {
    struct script_step steps[SCRIPT_MAX_STEPS];
    char asked[SCRIPT_MAX_STEPS][2048]; /* the start of each request */
    size_t asked_count;
    char url[64];
    int listener;
    pthread_t thread;
};

/* The answers are dated 2026-01-01T12:00:00Z. */
void script_start(struct script *script, const struct script_step *steps, size_t count);
void script_stop(struct script *script);

#endif
