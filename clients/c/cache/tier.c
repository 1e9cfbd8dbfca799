/* The calls that steer sequences between tiers: pin, offload and prefetch. */
#include "clients/c/client.h"

const char *recurd_sequence_tier(const recurd_sequence *sequence)
{
    return sequence->tier;
}

recurd_status recurd_pin(recurd_sequence *sequence, bool pinned)
{
    struct pin_request request = {.pinned = pinned};
    return sequence_run(sequence, COMMAND_PIN, &request, &request.id, &request.epoch, NULL);
}

recurd_status recurd_offload(recurd_sequence *sequence, const char *tier)
{
    struct offload_request request = {.tier = tier};
    return sequence_run(sequence, COMMAND_OFFLOAD, &request, &request.id, &request.epoch, NULL);
}

recurd_status recurd_prefetch(recurd_client *client, const char *const *ids, size_t count,
                              uint32_t flags)
{
    struct error error;
    if (!ids && count > 0)
        return client_refuse_null();
    if (client_check_flags(flags, RECURD_PREFETCH_WAIT, &error))
        return client_fail(&error);
    const struct prefetch_request request = {{(const void *)ids, count}, flags != 0};
    return client_run(client, COMMAND_PREFETCH, &request, NULL);
}
