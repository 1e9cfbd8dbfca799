/* The commands that ask about the daemon: ping, info and stats. */
#include "clients/cli/command.h"
#include "clients/cli/print.h"
#include "protocol/base/clock.h"

recurd_status command_ping(struct invocation *invocation, struct error *error)
{
    const int64_t start_ns = clock_now_ns();
    if (command_check(recurd_ping(invocation->client), error))
        return error->status;
    const json_int_t elapsed_us = (clock_now_ns() - start_ns) / 1000;
    invocation->result =
        json_pack("{s:s, s:o, s:I}", "status", "ok", "url",
                  print_string(recurd_url(invocation->client)), "round_trip_us", elapsed_us);
    return RECURD_OK;
}

static bool count_lost(void *count, const recurd_sequence_info *info)
{
    *(json_int_t *)count += info->lost;
    return true;
}

recurd_status command_info(struct invocation *invocation, struct error *error)
{
    recurd_daemon_info daemon = {.size = sizeof daemon};
    json_int_t lost = 0;
    if (command_check(recurd_info(invocation->client, &daemon), error) ||
        command_check(recurd_list(invocation->client, NULL, count_lost, &lost), error))
        return error->status;
    json_t *result = json_object();
#define TEXT(field) json_object_set_new(result, #field, print_string(daemon.field))
#define NUMBER(field) json_object_set_new(result, #field, json_integer(daemon.field))
    TEXT(version);
    TEXT(device);
    TEXT(device_name);
    TEXT(fallback_cause);
    NUMBER(uptime_ms);
    NUMBER(connections);
    NUMBER(models);
    NUMBER(sequences);
    NUMBER(max_sequences);
    NUMBER(max_message_bytes);
    NUMBER(budget_bytes);
    NUMBER(overhead_bytes);
    NUMBER(slot_bytes);
    NUMBER(free_bytes);
    NUMBER(requests);
    NUMBER(failures);
    NUMBER(launches);
    NUMBER(launched_rows);
    NUMBER(tokens);
    NUMBER(leases);
    json_object_set_new(result, "lost_sequences", json_integer(lost));
    NUMBER(buffers);
    NUMBER(device_buffer_bytes);
    NUMBER(host_buffer_bytes);
    json_object_set_new(result, "mps", json_boolean(daemon.mps));
    invocation->result = result;
    return RECURD_OK;
}

static void add_counter(void *result, const char *name, int64_t value)
{
    json_object_set_new(result, name, json_integer(value));
}

recurd_status command_stats(struct invocation *invocation, struct error *error)
{
    invocation->result = json_object();
    return command_check(recurd_stats(invocation->client, add_counter, invocation->result), error);
}
