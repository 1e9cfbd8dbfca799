#include "cache/objects/receipt.h"

#include <assert.h>
#include <stdlib.h>

void receipt_book_init(struct receipt_book *book, size_t max_bytes)
{
    *book = (struct receipt_book){.max_bytes = max_bytes};
    TAILQ_INIT(&book->replies);
}

struct receipt *receipt_create(struct receipt_book *book, uint64_t digest)
{
    struct receipt *receipt = malloc(sizeof *receipt);
    if (receipt)
        *receipt = (struct receipt){.book = book, .digest = digest, .references = 1};
    return receipt;
}

struct receipt *receipt_retain(struct receipt *receipt)
{
    receipt->references++;
    return receipt;
}

static void forget_reply(struct receipt *receipt)
{
    TAILQ_REMOVE(&receipt->book->replies, receipt, link);
    receipt->book->kept_bytes -= receipt->reply_bytes;
    free(receipt->reply);
    receipt->reply = NULL;
}

void receipt_release(struct receipt *receipt)
{
    if (!receipt || --receipt->references > 0)
        return;
    if (receipt->reply)
        forget_reply(receipt);
    free(receipt);
}

void receipt_answer(struct receipt *receipt, void *reply, size_t reply_bytes)
{
    struct receipt_book *book = receipt->book;
    assert(!receipt->answered);
    receipt->answered = true;
    if (!reply)
        return;

    receipt->reply = reply;
    receipt->reply_bytes = reply_bytes;
    TAILQ_INSERT_TAIL(&book->replies, receipt, link);
    book->kept_bytes += reply_bytes;
    while (book->kept_bytes > book->max_bytes)
        forget_reply(TAILQ_FIRST(&book->replies));
}
