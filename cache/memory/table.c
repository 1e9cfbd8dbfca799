#include "cache/memory/table.h"

#include <stdlib.h>

enum {
    FIRST_BUCKETS = 64
};

recurd_status table_init(struct table *table, struct error *error)
{
    *table = (struct table){calloc(FIRST_BUCKETS, sizeof(struct table_link *)), FIRST_BUCKETS};
    return table->buckets ? RECURD_OK : error_set(error, RECURD_NO_MEMORY, "no memory for a table");
}

void table_destroy(struct table *table)
{
    free((void *)table->buckets);
}

static struct table_link **bucket_of(const struct table *table, uint64_t hash)
{
    return &table->buckets[hash & (table->bucket_count - 1)];
}

static void link_in(struct table *table, struct table_link *link)
{
    struct table_link **bucket = bucket_of(table, link->hash);
    link->next = *bucket;
    *bucket = link;
}

/* Without memory, the chains just get longer. */
static void grow(struct table *table)
{
    const size_t count = 2 * table->bucket_count;
    struct table grown = {calloc(count, sizeof(struct table_link *)), count, table->count};
    if (!grown.buckets)
        return;
    for (size_t i = 0; i < table->bucket_count; i++) {
        for (struct table_link *link = table->buckets[i], *next; link; link = next) {
            next = link->next;
            link_in(&grown, link);
        }
    }
    table_destroy(table);
    *table = grown;
}

void table_add(struct table *table, struct table_link *link, uint64_t hash)
{
    if (++table->count > table->bucket_count)
        grow(table);
    link->hash = hash;
    link_in(table, link);
}

void table_remove(struct table *table, struct table_link *link)
{
    struct table_link **place = bucket_of(table, link->hash);
    while (*place != link)
        place = &(*place)->next;
    *place = link->next;
    table->count--;
}

static struct table_link *seek(struct table_link *link, uint64_t hash)
{
    while (link && link->hash != hash)
        link = link->next;
    return link;
}

struct table_link *table_first(const struct table *table, uint64_t hash)
{
    return seek(*bucket_of(table, hash), hash);
}

struct table_link *table_next(const struct table_link *link)
{
    return seek(link->next, link->hash);
}

/* The cursor counts with its bits reversed, so the halves of a bucket that splits stay together. */
struct table_link *table_scan(const struct table *table, int64_t *cursor)
{
    size_t bucket = (size_t)*cursor & (table->bucket_count - 1);
    struct table_link *first = table->buckets[bucket];
    size_t bit = table->bucket_count / 2;
    for (; bucket & bit; bit /= 2)
        bucket ^= bit;
    *cursor = (int64_t)(bucket | bit);
    return first;
}
