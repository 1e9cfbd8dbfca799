/*
 * Finding room in a tier. What was used least recently moves down, or is simply dropped if a lower
 * tier has it already. When no tier can take it, the checkpoint that is worth least is evicted.
 *
 * These are for the steps of an errand. They return CACHE_WAIT while room is being made.
 */
#ifndef CACHE_ENGINE_EVICT_H
#define CACHE_ENGINE_EVICT_H

#include "cache/engine/cache_op.h"

/* In the memory of the device or the host. `keep` is NULL, or an image that must stay where it is.
 */
recurd_status room_take(struct errand *errand, enum tier tier, size_t bytes,
                        const struct image *keep, struct place *place);

/* For an image, in either: on the device if it has room to spare, and else preferably on the host.
 */
recurd_status room_take_memory(struct errand *errand, const struct image *image,
                               const struct image *keep, struct place *place);

/* Makes sure that a file of the image would be within the disk's budget. */
recurd_status room_make_on_disk(struct errand *errand, const struct image *image,
                                const struct image *keep);
bool room_is_on_disk(const struct cache *cache, const struct image *image);

/* Starts to copy an image to a place that was taken for it. */
recurd_status room_copy(struct errand *errand, struct image *image, struct place place);

/*
 * Starts to write a file of the move's source, or of its target from its spans. The header
 * describes `move.described` if that is set. The file is scratch, but synced if asked.
 */
recurd_status room_write(struct errand *errand, struct move move, const struct sequence *owner,
                         bool synced);

/* The same for a spill. */
recurd_status room_spill(struct errand *errand, struct image *image);

/*
 * Starts to give a new checkpoint's image its first copy, in any tier, from the move's two spans.
 * The first comes from the move's source, if it has one.
 */
recurd_status room_assemble(struct errand *errand, struct checkpoint *checkpoint, struct move move);

/* Makes sure that an image is in some memory, unless it is blank or turns out to be lost. */
recurd_status room_raise(struct errand *errand, struct image *image);

/* Makes sure that an image from before a restart has been read, or has turned out to be lost. */
recurd_status room_verify(struct errand *errand, struct image *image);

#endif
