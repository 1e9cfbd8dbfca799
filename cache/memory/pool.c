#include "cache/memory/pool.h"

#include "protocol/base/size.h"

#include <assert.h>
#include <stdlib.h>

enum {
    BYTES_PER_TABLE_ENTRY = 1024 /* keeps the table under 1% of a small pool */
};

recurd_status pool_init(struct pool *pool, struct device *device, size_t bytes, int32_t max_slots,
                        struct error *error)
{
    const size_t block_bytes = device_describe(device)->block_bytes;
    const size_t reserved = bytes / block_bytes * block_bytes;
    *pool = (struct pool){.block_bytes = block_bytes,
                          .reserved_bytes = reserved,
                          .backing = PTHREAD_MUTEX_INITIALIZER};
    if (reserved == 0)
        return error_set(error, RECURD_INVALID, "%s is left for the pool, which needs at least %s",
                         size_text(bytes).text, size_text(block_bytes).text);

    const size_t slots = size_min((size_t)max_slots, reserved / BYTES_PER_TABLE_ENTRY);
    const size_t table_bytes = size_round_up(slots * sizeof(int64_t), POOL_ALIGNMENT);
    pool->slot_count = (int32_t)slots;
    pool->start_bytes = table_bytes;
    pool->capacity_bytes = reserved - table_bytes;
    pool->reached_bytes = size_round_up(table_bytes, block_bytes);
    pool->free_indices = calloc(slots, sizeof *pool->free_indices);
    if (!pool->free_indices)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %zu slots", slots);
    for (int32_t index = pool->slot_count - 1; index >= 0; index--)
        pool->free_indices[pool->free_count++] = index;

    const struct extent range = {table_bytes, pool->capacity_bytes};
    if (extents_init(&pool->extents, range, slots, error) ||
        device_arena_create(device, reserved, &pool->arena, error))
        return error->status;
    pool->base = device_arena_base(pool->arena);
    return RECURD_OK;
}

void pool_destroy(struct pool *pool)
{
    if (pool->arena)
        device_arena_destroy(pool->arena);
    extents_destroy(&pool->extents);
    free(pool->free_indices);
}

/* Gaps are taken lowest first, so if this one reaches into what was ceded, no other would do. */
static bool take_extent(struct pool *pool, size_t bytes, struct extent *extent)
{
    if (!extents_take(&pool->extents, bytes, extent))
        return false;
    const size_t end = size_round_up(extent->offset + bytes, pool->block_bytes);
    if (end > pool->reserved_bytes - pool->ceded_bytes) {
        extents_give_back(&pool->extents, *extent);
        return false;
    }
    pool->reached_bytes = end > pool->reached_bytes ? end : pool->reached_bytes;
    return true;
}

bool pool_take(struct pool *pool, size_t bytes, struct slot *slot)
{
    assert(bytes % POOL_ALIGNMENT == 0);
    if (pool->free_count == 0 || !take_extent(pool, bytes, &slot->extent))
        return false;
    slot->index = pool->free_indices[--pool->free_count];
    return true;
}

void pool_release(struct pool *pool, const struct slot *slot)
{
    assert(pool->free_count < pool->slot_count);
    extents_give_back(&pool->extents, slot->extent);
    pool->free_indices[pool->free_count++] = slot->index;
}

recurd_status pool_cede(struct pool *pool, size_t bytes, struct error *error)
{
    const size_t untouched = pool->reserved_bytes - pool->reached_bytes - pool->ceded_bytes;
    if (bytes > untouched)
        return error_set(error, RECURD_FULL,
                         "the buffer needs %s, but other buffers and the pool, which never "
                         "shrinks, leave %s; free a buffer, or raise --device-memory",
                         size_text(bytes).text, size_text(untouched).text);
    pool->ceded_bytes += bytes;
    return RECURD_OK;
}

void pool_regain(struct pool *pool, size_t bytes)
{
    assert(bytes <= pool->ceded_bytes);
    pool->ceded_bytes -= bytes;
}

recurd_status pool_back(struct pool *pool, const struct slot *slot, struct error *error)
{
    const size_t end = size_round_up(slot->extent.offset + slot->extent.bytes, pool->block_bytes);
    recurd_status status = RECURD_OK;
    pthread_mutex_lock(&pool->backing);
    if (end > pool->backed_bytes) {
        status = device_arena_grow(pool->arena, end, error);
        pool->backed_bytes = status ? pool->backed_bytes : end;
    }
    pthread_mutex_unlock(&pool->backing);
    if (status == RECURD_NO_MEMORY)
        error->status = RECURD_FULL;
    return status ? error_wrap(error, "the pool cannot grow to %s", size_text(end).text) : status;
}

bool pool_is_backed(struct pool *pool, const struct slot *slot)
{
    if (pthread_mutex_trylock(&pool->backing) != 0)
        return false;
    const bool backed = slot->extent.offset + slot->extent.bytes <= pool->backed_bytes;
    pthread_mutex_unlock(&pool->backing);
    return backed;
}

recurd_status pool_export(struct pool *pool, size_t offset, struct device_block *block,
                          struct error *error)
{
    pthread_mutex_lock(&pool->backing);
    const recurd_status status =
        offset < pool->backed_bytes
            ? device_arena_export(pool->arena, offset, block, error)
            : error_set(error, RECURD_INVALID,
                        "the pool has no block at %zu: it is backed up to %zu", offset,
                        pool->backed_bytes);
    pthread_mutex_unlock(&pool->backing);
    return status;
}
