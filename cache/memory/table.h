/*
 * A hash table whose entries carry their own links, so that adding one cannot fail. The caller
 * compares the keys of the entries that share a hash.
 */
#ifndef CACHE_MEMORY_TABLE_H
#define CACHE_MEMORY_TABLE_H

#include "protocol/base/error.h"

#include <stdint.h>

struct table_link {
    struct table_link *next;
    uint64_t hash;
};

struct table {
    struct table_link **buckets;
    size_t bucket_count; /* a power of two */
    size_t count;
};

#define TABLE_ENTRY(link, type, member) ((type *)(void *)((char *)(link)-offsetof(type, member)))

recurd_status table_init(struct table *table, struct error *error);
void table_destroy(struct table *table);

void table_add(struct table *table, struct table_link *link, uint64_t hash);
void table_remove(struct table *table, struct table_link *link);

/* The entries that have one hash, in turn; then NULL. */
struct table_link *table_first(const struct table *table, uint64_t hash);
struct table_link *table_next(const struct table_link *link);

/*
 * The entries of the next bucket, chained by `next`; or NULL. A scan starts with a cursor of 0, and
 * is over when that is 0 again. It meets no entry twice, even if the table grows meanwhile.
 */
struct table_link *table_scan(const struct table *table, int64_t *cursor);

#endif
