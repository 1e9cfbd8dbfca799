/*
 * A benchmark's use of a daemon. The session connects, defines a model under a name that no other
 * run has, and removes that model at the end. It fails if the daemon cannot be reached or refuses
 * the model.
 */
#ifndef CLIENTS_BENCH_HARNESS_SESSION_H
#define CLIENTS_BENCH_HARNESS_SESSION_H

#include "clients/bench/harness/inputs.h"
#include "clients/bench/harness/report.h"

/* Set `model`, and clear the rest. A session needs closing after a failure too. */
struct session {
    struct model model;
    struct inputs inputs; /* all zero until the owner generates them; the session frees them */

    char name[48];   /* of the model, and the prefix of its sequences' ids */
    const char *url; /* NULL for the default */
    recurd_client *client;
    recurd_daemon_info daemon;
    recurd_model *handle;
    struct device *device; /* NULL until session_open_device() */
};

/* A disconnected session may connect again, and then keeps its model's name. */
recurd_status session_connect(struct session *session, const char *url, struct error *error);
void session_disconnect(struct session *session);

/* Defines the model, with the parameters among the inputs. */
recurd_status session_define(struct session *session, struct error *error);

/* Disconnects. `undefine` should be false if the daemon has stopped answering. */
void session_close(struct session *session, bool undefine);

/* Opens the daemon's device in this process, unless it is open already. */
recurd_status session_open_device(struct session *session, const char *name, struct error *error);

/* Adds the device and the model to a report, and prints them by this pattern. */
void session_describe(const struct session *session, const struct report *report);
extern const char session_description[];

struct sequence_id {
    char text[96];
};

/* The id of one member of a numbered group of sequences. */
struct sequence_id session_sequence_id(const struct session *session, uint64_t group,
                                       int32_t member);

/* Deletes a group's sequences. Returns false if the daemon has stopped answering. */
bool session_delete(const struct session *session, recurd_client *client, uint64_t group,
                    int32_t members);

/* Passes on the status of a call of librecurd, and copies its message if it failed. */
static inline recurd_status check_call(recurd_status status, struct error *error)
{
    if (status)
        error_set(error, status, "%s", recurd_last_error());
    return status;
}

#endif
