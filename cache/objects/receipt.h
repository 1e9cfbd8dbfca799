/*
 * Proof that a request was accepted, kept by each layer that it changed, so that a repeat gets the
 * first answer instead of being applied again. Loop thread only.
 * If a reply is too large or too old to keep, the repeat is told only that it was applied.
 */
#ifndef CACHE_OBJECTS_RECEIPT_H
#define CACHE_OBJECTS_RECEIPT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

struct receipt {
    TAILQ_ENTRY(receipt) link; /* while it has a reply */
    struct receipt_book *book;
    uint64_t digest; /* of the request's bytes */
    int64_t references;
    bool answered;
    void *reply; /* NULL before the answer, and once newer replies have pushed it out */
    size_t reply_bytes;
};

/* Bounds the memory that replies take, by forgetting the oldest. */
struct receipt_book {
    TAILQ_HEAD(, receipt) replies;
    size_t kept_bytes;
    size_t max_bytes;
};

void receipt_book_init(struct receipt_book *book, size_t max_bytes);

/* Returns a receipt with one reference, or NULL if there is no memory. */
struct receipt *receipt_create(struct receipt_book *book, uint64_t digest);
struct receipt *receipt_retain(struct receipt *receipt);
void receipt_release(struct receipt *receipt);

/* Takes `reply`, which came from malloc() or is NULL. */
void receipt_answer(struct receipt *receipt, void *reply, size_t reply_bytes);

#endif
