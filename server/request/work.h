/*
 * Takes a request off the loop and back. `work` runs on a thread, and a failure there or on the way
 * becomes the request's error. `finish` then runs on the loop, and answers or resumes the request.
 */
#ifndef SERVER_REQUEST_WORK_H
#define SERVER_REQUEST_WORK_H

#include "server/request/request.h"

/* For work that only computes, or reads files. */
void work_in_pool(struct request *request, request_work_fn *work, request_finish_fn *finish);

/* On the buffers' worker, whose transfer it may use. */
void work_on_buffers(struct request *request, request_work_fn *work, request_finish_fn *finish);

/* In the turn of the task, whose tickets this takes. `work` may be NULL. */
recurd_status work_in_turn(struct request *request, struct cache_task task, request_work_fn *work,
                           request_finish_fn *finish);

/* For such work. */
struct transfer *work_transfer(const struct request *request);

/* Answers a request that repeats the one that made `receipt`, once that has been answered. */
recurd_status work_repeat(struct request *request, struct receipt *receipt,
                          const struct sequence *sequence, int32_t layer);

#endif
