/*
 * The device memory that holds running sequences: one fixed range of addresses, backed as far as
 * it has been used. It begins with the slot table, which gives each slot's offset from the base, so
 * that kernels find slots of any size from their indices alone.
 * Taking a slot fails if no gap or no index is free. Backing it fails with RECURD_FULL if other
 * programs have taken the device's memory.
 */
#ifndef CACHE_MEMORY_POOL_H
#define CACHE_MEMORY_POOL_H

#include "cache/memory/extents.h"
#include "kernels/device.h"

#include <pthread.h>
#include <stdint.h>

enum {
    POOL_ALIGNMENT = 256
};

struct slot {
    int32_t index;
    struct extent extent;
};

struct pool {
    struct device_arena *arena;
    char *base; /* a device address, and that of the slot table */
    size_t block_bytes;
    size_t reserved_bytes;
    size_t start_bytes;    /* of the slot table, after which the slots lie */
    size_t capacity_bytes; /* for slots */
    size_t reached_bytes;  /* the blocks that any slot has ever touched */
    size_t ceded_bytes;    /* of the rest, given up to shared buffers */
    int32_t slot_count;

    struct extents extents;
    int32_t *free_indices;
    int32_t free_count;

    pthread_mutex_t backing; /* guards the arena's growth, and the next */
    size_t backed_bytes;
};

/* The pool takes at most `bytes`. A small one has fewer than `max_slots` entries in its table. */
recurd_status pool_init(struct pool *pool, struct device *device, size_t bytes, int32_t max_slots,
                        struct error *error);
void pool_destroy(struct pool *pool);

/* Bookkeeping alone, on the loop's thread. Returns false if there is no room. */
bool pool_take(struct pool *pool, size_t bytes, struct slot *slot);

/* Nothing queued on the device may still use the slot. */
void pool_release(struct pool *pool, const struct slot *slot);

/* Gives up budget that the pool has never used, for a shared buffer; and takes it back. */
recurd_status pool_cede(struct pool *pool, size_t bytes, struct error *error);
void pool_regain(struct pool *pool, size_t bytes);

static inline size_t pool_free_bytes(const struct pool *pool)
{
    return pool->extents.free_bytes - pool->ceded_bytes;
}

/* Where the table has the slot's offset, which must be written before a kernel uses the slot. */
static inline int64_t *pool_entry(const struct pool *pool, const struct slot *slot)
{
    return (int64_t *)(void *)pool->base + slot->index;
}

/* Any thread may call these two, and they may wait for the device. */
recurd_status pool_back(struct pool *pool, const struct slot *slot, struct error *error);
recurd_status pool_export(struct pool *pool, size_t offset, struct device_block *block,
                          struct error *error);

/* It never waits, so it is also false while another thread backs or exports a block. */
bool pool_is_backed(struct pool *pool, const struct slot *slot);

#endif
