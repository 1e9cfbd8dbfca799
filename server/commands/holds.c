/* The commands on whole checkpoints, which this daemon refuses so far. */
#include "server/request/request.h"

static recurd_status refuse(struct request *request)
{
    return error_set(&request->error, RECURD_UNSUPPORTED, "this daemon has no pages");
}

const struct handler handle_layout = {.accept = refuse};
const struct handler handle_match = {.accept = refuse};
const struct handler handle_get_part = {.accept = refuse};
const struct handler handle_offer = {.accept = refuse};
const struct handler handle_put_part = {.accept = refuse};
const struct handler handle_put = {.accept = refuse};
const struct handler handle_release = {.accept = refuse};
