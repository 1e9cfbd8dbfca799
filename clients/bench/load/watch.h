/* The daemon's process, as the system sees it. That needs an ipc address and its PID namespace. */
#ifndef CLIENTS_BENCH_LOAD_WATCH_H
#define CLIENTS_BENCH_LOAD_WATCH_H

#include <jansson.h>
#include <sys/types.h>

/* 0 if it cannot be seen from here. */
pid_t watch_find(const char *url);

/* Adds "resident_bytes" and "descriptors" to `figures`, as far as they can be read. */
void watch_sample(pid_t daemon, json_t *figures);

#endif
