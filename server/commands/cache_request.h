/*
 * What the commands that become the cache's operations have in common. Each finds its sequence,
 * checks the caller's claim, starts the operation, and answers from its `done`. A failure at any
 * point fills the request's error.
 */
#ifndef SERVER_COMMANDS_CACHE_REQUEST_H
#define SERVER_COMMANDS_CACHE_REQUEST_H

#include "cache/cache.h"
#include "server/request/request.h"

/* `epoch` may be 0. */
recurd_status cache_request_find(struct request *request, const char *id, uint64_t epoch,
                                 struct sequence **sequence);

/* Checks a claim on every layer. A leased sequence is found only through its holder's tether. */
recurd_status cache_request_find_claimed(struct request *request, const struct claim *claim,
                                         uint64_t tether, struct sequence **sequence);

recurd_status cache_request_find_model(struct request *request, const char *name,
                                       const char *revision, struct model **model);

/* The same, as `request->model`, which cannot be undefined until the request is over. */
recurd_status cache_request_enter_model(struct request *request, const char *name,
                                        const char *revision);

/* The prompt that a request's fields make; or NULL. Any thread may call this. */
struct prompt *cache_request_read_prompt(struct request *request, struct wire_bytes tokens,
                                         const char *salt, const struct wire_list *context);

/* One of the tether's buffers, with a reference; or NULL. */
struct buffer *cache_request_take_buffer(struct request *request, uint64_t tether, int64_t number);

/* Takes the result's failure, if any, as the request's. Returns the request. */
struct request *cache_request_note(void *context, const struct cache_result *result);

/* A `done`, for a request whose reply has no body. */
void cache_request_answer(void *context, const struct cache_result *result);

/* For a handler's `fetch`. The query's tenant is filled in, and `prompt` may be NULL. */
bool cache_request_consult_store(struct request *request, struct store_query query,
                                 struct prompt *prompt);

/* The rest is for commands that give a sequence a new epoch. */

/* The sequence of that id if this very request gave it its epoch; or NULL. */
struct sequence *cache_request_repeated(const struct request *request, const char *id);
recurd_status cache_request_answer_again(struct request *request, const struct sequence *repeated);

/* Finds the sequence that gives way, which has the epoch `replaces`; or NULL if that is 0. */
recurd_status cache_request_find_replaced(struct request *request, const struct model *model,
                                          const char *id, uint64_t replaces,
                                          struct sequence **sequence);

/* Once the operation has started, with the receipt that the request was issued before. */
recurd_status cache_request_keep_receipt(struct request *request, struct sequence *sequence);

void cache_request_answer_epoch(void *context, const struct cache_result *result);

#endif
