/* Loads, stores, atomics and asynchronous copies, each checked for its range and alignment. */
#include "tests/emulator/block.h"
#include "tests/emulator/numbers.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

static struct range allocation_near(struct block *block, uint64_t address)
{
    for (int i = 0; i < KNOWN_RANGES; i++)
        if (address - block->known[i].start < block->known[i].bytes)
            return block->known[i];
    return block->known[block->known_count++ % KNOWN_RANGES] = allocation_find(address);
}

/* The memory that an address may belong to. Each lane has its own, `stride` apart, or 0. */
static struct range range_near(struct warp *warp, uint64_t address, enum space space, bool writes,
                               size_t *stride)
{
    struct block *block = warp->block;
    const struct program *program = block->grid->program;
    const uint64_t window = space == SPACE_GLOBAL ? DEVICE_WINDOW : address & WINDOW_MASK;
    *stride = window == LOCAL_WINDOW ? program->local_bytes : 0;
    if (window == SHARED_WINDOW)
        return (struct range){window + SHARED_START, block->shared_end - SHARED_START,
                              block->shared + SHARED_START};
    if (window == LOCAL_WINDOW)
        return (struct range){window, program->local_bytes, warp->local};
    if (window == PARAMETER_WINDOW && !writes)
        return (struct range){window, program->parameter_bytes, (char *)block->grid->parameters};
    return allocation_near(block, address);
}

static _Noreturn void refuse(const struct warp *warp, int lane, uint64_t address, size_t bytes)
{
    static const char *const windows[8] = {"host",      "device", "shared", "local",
                                           "parameter", "wild",   "wild",   "wild"};
    fault(warp, lane, "an access of %zu bytes at %s address %#" PRIx64 " is %s", bytes,
          windows[address >> 52 & 7], (uint64_t)(address & ~WINDOW_MASK),
          address % bytes ? "misaligned" : "out of range");
}

void memory_locate(struct warp *warp, const uint32_t *base, int offset, enum space space,
                   size_t bytes, bool writes, char **places)
{
    uint64_t addresses[LANES];
    EACH_LANE (lane)
        addresses[lane] = space == SPACE_SHARED ? SHARED_WINDOW + (uint32_t)(base[lane] + offset)
                                                : wide_lane(base, lane) + offset;
    /* Nearly always, all the lanes are in the first one's range. */
    for (uint32_t left = warp->active; left;) {
        const int first = __builtin_ctz(left);
        size_t stride;
        const struct range range = range_near(warp, addresses[first], space, writes, &stride);
        const uint64_t starts = range.bytes < bytes ? 0 : range.bytes - bytes + 1;
        uint64_t found = 0;
        for (uint64_t lane = 0; lane < LANES; lane++)
            found |= (uint64_t)((addresses[lane] - range.start < starts) &
                                ((addresses[lane] & (bytes - 1)) == 0))
                     << lane;
        if (!(found >> first & 1))
            refuse(warp, first, addresses[first], bytes);
        if (found == ALL_LANES && stride == 0)
            EACH_LANE (lane)
                places[lane] = range.host + (addresses[lane] - range.start);
        else
            EACH_OF (lane, left & (uint32_t)found)
                places[lane] = range.host + (addresses[lane] - range.start) + lane * stride;
        left &= ~(uint32_t)found;
    }
    if (space != SPACE_GLOBAL)
        races_check_lanes(warp, places, bytes, writes);
}

char *memory_shared(struct warp *warp, int lane, uint32_t address, size_t bytes)
{
    if (address < SHARED_START || address + bytes > warp->block->shared_end || address % bytes)
        refuse(warp, lane, SHARED_WINDOW + address, bytes);
    return warp->block->shared + address;
}

char *memory_global(struct warp *warp, int lane, uint64_t address, size_t bytes)
{
    const struct range range = allocation_near(warp->block, address);
    if (!range_holds(range, address, bytes))
        refuse(warp, lane, address, bytes);
    return range.host + (address - range.start);
}

static inline __attribute__((always_inline)) void
load(struct warp *warp, const struct instruction *in, size_t bytes, bool is_signed)
{
    char *places[LANES];
    memory_locate(warp, OPERAND(in->vector), in->offsets[0], in->space, bytes * in->vector, false,
                  places);
    const bool wide = in->wide;
    for (int i = 0; i < in->vector; i++) {
        uint32_t *to = OPERAND(i);
        EACH_OF (lane, warp->active) {
            uint64_t value = 0;
            memcpy(&value, places[lane] + i * bytes, bytes);
            if (is_signed)
                value = (int64_t)(value << (64 - 8 * bytes)) >> (64 - 8 * bytes);
            to[lane] = (uint32_t)value;
            if (wide)
                to[lane + LANES] = (uint32_t)(value >> 32);
        }
    }
}

static inline __attribute__((always_inline)) void store(struct warp *warp,
                                                        const struct instruction *in, size_t bytes)
{
    char *places[LANES];
    memory_locate(warp, OPERAND(0), in->offsets[0], in->space, bytes * in->vector, true, places);
    for (int i = 0; i < in->vector; i++) {
        const uint32_t *from = OPERAND(1 + i);
        EACH_OF (lane, warp->active) {
            const uint64_t value = bytes == 8 ? wide_lane(from, (int)lane) : from[lane];
            memcpy(places[lane] + i * bytes, &value, bytes);
        }
    }
}

static pthread_mutex_t atomics = PTHREAD_MUTEX_INITIALIZER;

/* `red` is `atom` without its first operand, the result. */
static void update(struct warp *warp, const struct instruction *in, int first, size_t bytes,
                   uint64_t (*combine)(uint64_t, uint64_t, uint64_t))
{
    char *places[LANES];
    row old[2] = {0};
    /* As with reads, any number may come at once. */
    memory_locate(warp, OPERAND(first), in->offsets[0], in->space, bytes, false, places);
    pthread_mutex_lock(&atomics);
    EACH_OF (lane, warp->active) {
        uint64_t value = 0;
        memcpy(&value, places[lane], bytes);
        old[0][lane] = (uint32_t)value;
        old[1][lane] = (uint32_t)(value >> 32);
        value = combine(value, wide_lane(OPERAND(first + 1), (int)lane),
                        wide_lane(OPERAND(first + 2), (int)lane));
        memcpy(places[lane], &value, bytes);
    }
    pthread_mutex_unlock(&atomics);
    for (size_t i = 0; first && i < bytes / 4; i++)
        write_row(warp, in->operands[0] + (int)i, old[i]);
}

/* clang-format off */
#define ACCESS(T)                                                                                  \
    INSTRUCTION("ld." #T, FLOW_NEXT) { load(warp, in, sizeof(T), *#T == 's'); }                    \
    INSTRUCTION("st." #T, FLOW_NEXT) { store(warp, in, sizeof(T)); }
#define ACCESSES(width) ACCESS(b##width) ACCESS(u##width) ACCESS(s##width)
ACCESSES(8) ACCESSES(16) ACCESSES(32) ACCESSES(64) ACCESS(f32) ACCESS(f64)

#define ATOMIC(name, T, formula)                                                                   \
    static uint64_t name##_##T(uint64_t old, uint64_t first, uint64_t second)                      \
    {                                                                                              \
        __attribute__((unused)) const T a = get_##T((T##_bits)old), b = get_##T((T##_bits)first),  \
                                        c = get_##T((T##_bits)second);                             \
        return put_##T(formula);                                                                   \
    }                                                                                              \
    INSTRUCTION("atom." #name "." #T, FLOW_NEXT) { update(warp, in, 1, sizeof(T), name##_##T); }   \
    INSTRUCTION("red." #name "." #T, FLOW_NEXT) { update(warp, in, 0, sizeof(T), name##_##T); }
#define COUNTING(T) ATOMIC(add, T, a + b) ATOMIC(min, T, a < b ? a : b) ATOMIC(max, T, a > b ? a : b)
#define BITWISE(T)                                                                                 \
    ATOMIC(and, T, a & b) ATOMIC(or, T, a | b) ATOMIC(xor, T, a ^ b)                               \
    ATOMIC(exch, T, b) ATOMIC(cas, T, a == b ? c : a)
COUNTING(s32) COUNTING(u32) COUNTING(s64) COUNTING(u64) BITWISE(b32) BITWISE(b64)
ATOMIC(add, f32, a + b) ATOMIC(add, f64, a + b)
ATOMIC(inc, u32, a >= b ? 0 : a + 1) ATOMIC(dec, u32, a == 0 || a > b ? b : a - 1)

/* Accesses happen in order, and there is no cache. */
INSTRUCTION("membar", FLOW_NEXT) {}
INSTRUCTION("fence", FLOW_NEXT) {}
INSTRUCTION("fence.proxy.async", FLOW_NEXT) {}
INSTRUCTION("griddepcontrol.launch_dependents", FLOW_NEXT) {}
INSTRUCTION("griddepcontrol.wait", FLOW_NEXT) {}
INSTRUCTION("prefetch", FLOW_NEXT) {}
INSTRUCTION("nanosleep.u32", FLOW_NEXT) {}
/* clang-format on */

/* The destination holds NaN from now until the thread waits for the copy. */
INSTRUCTION("cp.async", FLOW_NEXT)
{
    char *to[LANES], *from[LANES];
    const uint32_t bytes = *OPERAND(2), lanes = warp->active;
    const uint32_t *taken = OPERAND(in->count > 3 ? 3 : 2);
    memory_locate(warp, OPERAND(0), in->offsets[0], SPACE_SHARED, bytes, true, to);
    EACH_OF (lane, lanes) {
        const uint64_t source = wide_lane(OPERAND(1), (int)lane) + in->offsets[1];
        if (taken[lane] > bytes)
            fault(warp, (int)lane, "it takes %u bytes for a copy of %u", taken[lane], bytes);
        if (taken[lane] == 0)
            warp->active &= ~(1U << lane);
        else if (source % bytes ||
                 !range_holds(allocation_near(warp->block, source), source, taken[lane]))
            refuse(warp, (int)lane, source, bytes);
    }
    memory_locate(warp, OPERAND(1), in->offsets[1], SPACE_GLOBAL, 1, false, from);
    EACH_OF (lane, lanes) {
        struct transfer *transfer = APPEND(warp->transfers, warp->transfer_count);
        *transfer = (struct transfer){to[lane], {0}, (int)bytes, (int)lane, warp->groups[lane]};
        if (taken[lane])
            memcpy(transfer->data, from[lane], taken[lane]);
        memset(to[lane], POISON, bytes);
    }
}

static void commit_transfers(struct warp *warp)
{
    EACH_OF (lane, warp->active)
        warp->groups[lane]++;
}

static void await_transfers(struct warp *warp, uint32_t groups_left)
{
    int kept = 0;
    for (int i = 0; i < warp->transfer_count; i++) {
        const struct transfer transfer = warp->transfers[i];
        if (warp->active >> transfer.lane & 1 &&
            warp->groups[transfer.lane] - transfer.group > groups_left) {
            races_check(warp, transfer.lane, transfer.to, transfer.bytes, true);
            memcpy(transfer.to, transfer.data, transfer.bytes);
        } else {
            warp->transfers[kept++] = transfer;
        }
    }
    warp->transfer_count = kept;
}

INSTRUCTION("cp.async.commit_group", FLOW_NEXT)
{
    commit_transfers(warp);
}

INSTRUCTION("cp.async.wait_group", FLOW_NEXT)
{
    await_transfers(warp, *OPERAND(0));
}

INSTRUCTION("cp.async.wait_all", FLOW_NEXT)
{
    commit_transfers(warp);
    await_transfers(warp, 0);
}

INSTRUCTION("trap", FLOW_NEXT)
{
    fault(warp, __builtin_ctz(warp->active), "it trapped");
}

/* Prints one conversion of a format, and returns where the next argument may start. */
static size_t print_argument(const char *conversion, const char *arguments, size_t offset)
{
    const char letter = conversion[strlen(conversion) - 1];
    const bool real = strchr("aefgAEFG", letter), wide = real || strpbrk(conversion, "lzps");
    const size_t bytes = wide ? 8 : 4;
    uint64_t value = 0;
    offset = (offset + bytes - 1) / bytes * bytes;
    memcpy(&value, arguments + offset, bytes);
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    if (real)
        printf(conversion, get_f64(value));
    else
        printf(conversion, letter == 's' ? (uintptr_t)allocation_on_host(value) : value);
    return offset + bytes;
}

/* The operands are local variables, which point to the format and to its arguments. */
INSTRUCTION("vprintf", FLOW_NEXT)
{
    EACH_OF (lane, warp->active) {
        const char *local = warp->local + lane * warp->block->grid->program->local_bytes;
        const char *format = allocation_on_host(*(const uint64_t *)(local + *OPERAND(0)));
        for (size_t offset = *(const uint32_t *)(local + *OPERAND(1)); *format; format++) {
            if (*format != '%' || *++format == '%') {
                putchar(*format);
                continue;
            }
            char conversion[32];
            const int length = (int)strcspn(format, "acdefgiopsuxAEFGX");
            snprintf(conversion, sizeof conversion, "%%%.*s", length + 1, format);
            offset = print_argument(conversion, local, offset);
            format += length;
        }
    }
    fflush(stdout);
}
