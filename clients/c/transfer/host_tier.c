#include "clients/c/transfer/host_tier.h"

#include "kernels/cpu/huge_pages.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    BLOCK_BYTES = HUGE_PAGES_BLOCK_BYTES
};

struct host_tier {
    struct client_extension extension;
    struct tether *tether; /* it has a reference */
    struct device *device;
    char *base; /* NULL if the daemon does not lend */
    size_t bytes;
    bool *pinned; /* for each block */
    bool has_failed;
};

static void destroy(struct client_extension *extension)
{
    struct host_tier *self = (struct host_tier *)extension;
    for (size_t offset = 0; self->base && offset < self->bytes; offset += BLOCK_BYTES)
        if (self->pinned[offset / BLOCK_BYTES])
            device_unpin(self->device, self->base + offset);
    if (self->base)
        munmap(self->base, self->bytes);
    tether_drop(self->tether);
    free(self->pinned);
    free(self);
}

static void drop(recurd_client *client)
{
    destroy(client->host_tier);
    client->host_tier = NULL;
}

void host_tier_drop_if_dead(recurd_client *client)
{
    if (client->host_tier && tether_is_cut(((struct host_tier *)client->host_tier)->tether))
        drop(client);
}

/* Returns false if asking again might succeed. */
static bool map(struct host_tier *self, recurd_client *client)
{
    struct error error;
    int descriptor = -1;
    const struct map_pool_reply *reply = client_ask(
        client, COMMAND_MAP_HOST, &(struct map_host_request){self->tether->token}, &error);
    if (!reply || tether_take(self->tether, reply->descriptor, &descriptor, &error))
        return error.status == RECURD_UNSUPPORTED || error.status == RECURD_DENIED;
    self->bytes = size_round_up((size_t)reply->bytes, (size_t)sysconf(_SC_PAGESIZE));
    self->pinned = calloc(self->bytes / BLOCK_BYTES + 1, sizeof *self->pinned);
    void *base = self->pinned ? huge_pages_map(descriptor, self->bytes, PROT_READ) : MAP_FAILED;
    close(descriptor);
    if (base != MAP_FAILED) {
        self->base = base;
        madvise(base, self->bytes, MADV_DONTFORK);
        madvise(base, self->bytes, MADV_DONTDUMP);
    }
    return true;
}

struct host_tier *host_tier_obtain(recurd_client *client, struct tether *tether,
                                   struct device *device)
{
    struct host_tier *self = (struct host_tier *)client->host_tier;
    if (self && self->tether == tether && self->device == device)
        return self->base && !self->has_failed ? self : NULL;
    if (self)
        drop(client);
    self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (struct host_tier){{destroy}, tether, device};
    tether->references++;
    client->host_tier = &self->extension;
    if (map(self, client))
        return self->base ? self : NULL;
    drop(client);
    return NULL;
}

char *host_tier_reach(struct host_tier *tier, struct loan loan)
{
    const size_t start = (size_t)loan.offset;
    const size_t end = start + (size_t)loan.bytes;
    struct error error;
    tier->has_failed |= end > tier->bytes;
    for (size_t i = start / BLOCK_BYTES; !tier->has_failed && i * BLOCK_BYTES < end; i++) {
        const size_t offset = i * BLOCK_BYTES;
        tier->pinned[i] =
            tier->pinned[i] || !device_pin(tier->device, tier->base + offset,
                                           size_min(BLOCK_BYTES, tier->bytes - offset), &error);
        tier->has_failed = !tier->pinned[i];
    }
    return tier->has_failed ? NULL : tier->base + start;
}

/* A GPU refuses a copy across two pinned blocks. */
recurd_status host_tier_copy(const struct host_tier *tier, struct device_stream *stream, char *to,
                             struct loan loan, struct error *error)
{
    const size_t start = (size_t)loan.offset;
    const size_t end = start + (size_t)loan.bytes;
    for (size_t at = start, bytes; at < end; at += bytes) {
        bytes = size_min(end - at, BLOCK_BYTES - at % BLOCK_BYTES);
        if (device_copy(stream, to + (at - start), tier->base + at, bytes, error))
            return error->status;
    }
    return RECURD_OK;
}
