/*
 * Takes each request that the transport receives through the stages of request.h, and calls its
 * command's handler. Intake, admission and the input fence each answer "go" or "wait", and hand a
 * waiting request back when they are asked for the next one; none of them calls the pipeline.
 *
 * A caller has one request at a time between intake and acceptance, so its requests are accepted in
 * the order sent. A failure, or a deadline that passes, at any stage refuses the request.
 */
#ifndef SERVER_REQUEST_PIPELINE_H
#define SERVER_REQUEST_PIPELINE_H

#include "server/request/request.h"

struct pipeline {
    struct services *services;
    struct intake intake;
    struct admission admission;
    struct input_fence input_fence;
};

/* The services must be open. Returns the calls by which the transport feeds the pipeline. */
struct transport_events pipeline_init(struct pipeline *pipeline, struct services *services,
                                      const struct access_policy *access, struct heap *heap);

/* Resumes the requests whose wait is over; true if any. Call it after scheduler_pump(). */
bool pipeline_pump(struct pipeline *pipeline);

#endif
