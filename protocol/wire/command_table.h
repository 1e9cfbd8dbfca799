/* What each command's messages are made of. */
#ifndef PROTOCOL_WIRE_COMMAND_TABLE_H
#define PROTOCOL_WIRE_COMMAND_TABLE_H

#include "protocol/wire/command.h"

struct request_head {
    const char *command;
    int64_t deadline_ms;
};

struct reply_head {
    const char *status;
    const char *message;
};

struct command_spec {
    const char *name;
    const struct wire_type *request;
    const struct wire_type *reply;
};

extern const struct command_spec command_table[COMMAND_COUNT];
extern const struct wire_type *const command_request_head, *const command_reply_head,
                                                               *const command_advance_entry;

#endif
