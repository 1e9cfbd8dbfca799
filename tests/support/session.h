/* A daemon with a client connected to it, and the steps that most tests through it share. */
#ifndef TESTS_SUPPORT_SESSION_H
#define TESTS_SUPPORT_SESSION_H

#include "protocol/ops/op.h"
#include "tests/support/daemon.h"
#include "tests/support/testing.h"

#include <recurd/recurd.h>

struct session {
    struct daemon daemon;
    recurd_client *client;
    recurd_sequence *handles[512];
    size_t handle_count;
};

#define OPTIONS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* For what does not depend on the device, since a GPU takes a second to open. */
#define ON_CPU "--device", "cpu"

/* Two grouped heads, with K != V. */
extern const struct op_shape session_small_shape;

struct session *session_start(const char *const *options);
void session_stop(struct session *session);

/* A cmocka set-up and tear-down, with the default options. */
int session_set_up(void **state);
int session_tear_down(void **state);

recurd_layer session_layer(const struct op_shape *shape);

/* Defines a model of equal layers, named after its shape. The caller releases the handle. */
recurd_model *session_define(recurd_client *client, const struct op_shape *shape, size_t layers);
recurd_model *session_define_deterministic(recurd_client *client, const struct op_shape *shape,
                                           size_t layers);

/* Opens a sequence of such a model. The session keeps the handle. A NULL id makes one up. */
recurd_sequence *session_open(struct session *session, const struct op_shape *shape, size_t layers,
                              const char *id);
recurd_sequence *session_open_in(struct session *session, recurd_model *model, const char *id);

recurd_daemon_info session_info(struct session *session);
bool session_on_gpu(struct session *session);

/* Asks until `holds` is true of the daemon. If that takes 20 s, the test fails for lack of `what`.
 */
void session_await(struct session *session, bool (*holds)(struct session *session),
                   const char *what);

/* The daemon's listing of one sequence, without its strings. */
recurd_sequence_info session_listed(struct session *session, const char *id);

/* Gives a layer a zero state at position 0. */
void session_clear(recurd_sequence *sequence, const struct op_shape *shape, size_t layer);

/* Asks the daemon, rather than the handle. */
int64_t session_position(recurd_sequence *sequence, size_t layer);

/* The caller frees the result. */
float *session_state(recurd_sequence *sequence, const struct op_shape *shape, size_t layer);
size_t session_state_bytes(const struct op_shape *shape);

/* Layer 0 of both holds the same bits. */
void session_assert_same_state(recurd_sequence *a, recurd_sequence *b,
                               const struct op_shape *shape);

void session_check(recurd_status got, recurd_status wanted, const char *cause, const char *file,
                   int line);

#define assert_ok(call) session_check(call, RECURD_OK, NULL, __FILE__, __LINE__)

/* The call fails with this status, and its message holds `cause`. */
#define assert_fails(call, status, cause) session_check(call, status, cause, __FILE__, __LINE__)

#endif
