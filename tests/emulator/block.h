/* A running block. Its warps take turns, and an instruction runs for all of a warp's lanes at once.
 */
#ifndef TESTS_EMULATOR_BLOCK_H
#define TESTS_EMULATOR_BLOCK_H

#include "tests/emulator/allocations.h"
#include "tests/emulator/program.h"

#include <string.h>

#define ALL_LANES 0xffffffffU
#define POISON 0xff /* as bytes, a NaN of every type */

enum {
    MAX_WARPS = 32,
    BARRIERS = 16,
    KNOWN_RANGES = 16
};

typedef uint32_t row[LANES];

struct grid {
    const struct program *program;
    unsigned blocks[3], threads[3];
    size_t dynamic_shared_bytes;
    char parameters[];
};

/* A cp.async, or a part of a tensor copy, on its way. */
struct transfer {
    char *to;
    char data[16];
    int bytes, lane;
    uint32_t group;
};

enum vote {
    VOTE_NONE,
    VOTE_COUNT,
    VOTE_ANY,
    VOTE_ALL
};

struct warp {
    row *rows;
    struct block *block;
    int index;
    const struct instruction *current;
    uint32_t active; /* the lanes that execute it */
    uint32_t alive;
    uint32_t parked; /* wait for other lanes */
    int next[LANES]; /* each lane's instruction */
    bool at_barrier;
    enum vote vote; /* what it asks of that barrier */
    char *local;
    struct transfer *transfers;
    int transfer_count;
    row groups;                 /* of transfers, committed so far */
    uint32_t clocks[MAX_WARPS]; /* see races.c */
    struct box *stores;         /* tensor copies out of shared memory that have not been awaited */
    int store_count;
    row store_groups;
    struct operand *operands; /* in shared memory, of the wgmma that have not been awaited */
    int operand_count;
    uint32_t product_groups;
};

struct barrier {
    uint32_t arrived, waiting; /* sets of warps */
    uint32_t expected;         /* threads, or 0 for all */
    uint32_t voters, votes;
    uint32_t clocks[MAX_WARPS];
};

struct mbarrier {
    int expected, missing; /* arrivals: of each phase, and those that this one lacks */
    int missing_bytes;
    uint32_t parity;   /* of this phase */
    uint32_t sleepers; /* a set of warps */
    struct transfer *transfers;
    int transfer_count;
    uint32_t arrived_clocks[MAX_WARPS], completed_clocks[MAX_WARPS];
};

struct block {
    const struct grid *grid;
    struct warp warps[MAX_WARPS];
    int warp_count;
    uint32_t alive;
    struct barrier barriers[BARRIERS];
    struct mbarrier *mbarriers;
    int mbarrier_count;
    char *shared;
    size_t shared_end;
    struct line *lines;               /* see races.c; null unless races are looked for */
    struct range known[KNOWN_RANGES]; /* allocations that the grid has used */
    unsigned known_count;
};

/* Runs the blocks one after another. Any thread may call it. */
void grid_run(const struct grid *grid);

/* Lets the warps at a barrier go on, if all have come. */
void barrier_check(struct block *block, struct barrier *barrier);

/* Says what went wrong and where in the source, and aborts. */
_Noreturn void fault(const struct warp *warp, int lane, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Defines the handler of an opcode, less the modifiers that decode.c absorbs. A body follows. */
#define INSTRUCTION(opcode, flow) INSTRUCTION_NUMBERED(opcode, flow, __COUNTER__)
#define INSTRUCTION_NUMBERED(opcode, flow, number) INSTRUCTION_NAMED(opcode, flow, number)
#define INSTRUCTION_NAMED(opcode, flow, number)                                                    \
    static handler run_##number;                                                                   \
    __attribute__((constructor)) static void define_##number(void)                                 \
    {                                                                                              \
        decode_define(opcode, flow, run_##number);                                                 \
    }                                                                                              \
    static void run_##number(__attribute__((unused)) struct warp *warp,                            \
                             __attribute__((unused)) const struct instruction *in)

/* A loop that stays rolled up is one that the compiler vectorises. */
#define EACH_LANE(lane) _Pragma("GCC unroll 4") for (int(lane) = 0; (lane) < LANES; (lane)++)
#define EACH_OF(lane, set)                                                                         \
    for (uint32_t left_ = (set), (lane); left_ && ((lane) = __builtin_ctz(left_), 1);              \
         left_ &= left_ - 1)
#define OPERAND(index) (warp->rows[in->operands[index]])

static inline uint64_t wide_lane(const uint32_t *low, int lane)
{
    return low[lane] | (uint64_t)low[lane + LANES] << 32;
}

/* The lanes in which a predicate holds. */
static inline uint32_t true_lanes(const uint32_t *predicate)
{
    uint32_t set = 0;
    EACH_LANE (lane)
        set |= (predicate[lane] & 1) << lane;
    return set;
}

/* Sets a row in the active lanes. */
static inline void write_row(const struct warp *warp, int index, const uint32_t *restrict values)
{
    uint32_t *restrict to = warp->rows[index];
    const uint32_t active = warp->active;
    if (active == ALL_LANES)
        EACH_LANE (lane)
            to[lane] = values[lane];
    else
        EACH_LANE (lane) {
            const uint32_t keep = (active >> lane & 1) - 1;
            to[lane] = (to[lane] & keep) | (values[lane] & ~keep);
        }
}

/* Where the active lanes' addresses are on the host, once they are checked. */
void memory_locate(struct warp *warp, const uint32_t *base, int offset, enum space space,
                   size_t bytes, bool writes, char **places);

/* The history of this much shared memory, to be freed with free(). */
struct line *races_create(size_t shared_bytes);

/* Orders all that earlier blocks did before this one. */
void races_start_block(struct block *block);

/* The same for one lane, and with no race check. */
char *memory_shared(struct warp *warp, int lane, uint32_t address, size_t bytes);
char *memory_global(struct warp *warp, int lane, uint64_t address, size_t bytes);

/* Where TMA and wgmma keep a shared address, with a swizzle of 32, 64 or 128 bytes, or of 16. */
static inline uint32_t swizzled(uint32_t address, uint32_t width)
{
    return address ^ (address >> 3 & (width - 16));
}

/* Notes an access, which need not be to shared memory, and faults if it races with another. */
void races_check(const struct warp *warp, int lane, const char *place, size_t bytes, bool writes);

/* The same for an aligned access of up to 16 bytes by each active lane. */
void races_check_lanes(const struct warp *warp, char **places, size_t bytes, bool writes);
void races_merge(uint32_t *clocks, const uint32_t *others);

#endif
