/*
 * Hopper's copy engine (TMA): tensor maps, and copies of their boxes, or of plain bytes.
 * A load arrives when a warp waits at its barrier, and a store leaves when its thread waits for it.
 */
#include "tests/emulator/mbarriers.h"

#include <cuda.h>

enum {
    MAX_RANK = 5,
    UNIT = 16 /* bytes that a swizzle keeps together */
};

/* What this card keeps in a CUtensorMap. */
struct tensor_map {
    uint64_t address;
    uint64_t sizes[MAX_RANK];
    uint64_t strides[MAX_RANK]; /* in bytes; the first is the size of an element */
    uint16_t box[MAX_RANK];
    uint16_t rank;
    uint16_t swizzle_bytes; /* UNIT if there is no swizzle */
};
_Static_assert(sizeof(struct tensor_map) <= sizeof(CUtensorMap), "it must fit");

struct box {
    struct tensor_map map;
    int32_t corner[MAX_RANK];
    uint32_t shared;
    const struct instruction *instruction;
    int lane;
    uint32_t group; /* of a store */
};

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
CUresult cuTensorMapEncodeTiled(CUtensorMap *encoded, CUtensorMapDataType type, cuuint32_t rank,
                                void *data, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    (void)promotion;
    if ((type != CU_TENSOR_MAP_DATA_TYPE_UINT16 && type != CU_TENSOR_MAP_DATA_TYPE_UINT32) ||
        interleave || fill || swizzle > CU_TENSOR_MAP_SWIZZLE_128B)
        die("a tensor map has a type, interleaving, filling or swizzle that is not emulated");
    struct tensor_map map = {.address = (uintptr_t)data,
                             .strides = {type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4},
                             .rank = (uint16_t)rank,
                             .swizzle_bytes = (uint16_t)(UNIT << swizzle)};
    const uint64_t row_bytes = box[0] * map.strides[0];
    bool valid = rank >= 1 && rank <= MAX_RANK && (uintptr_t)encoded % 64 == 0 &&
                 map.address % UNIT == 0 && row_bytes % UNIT == 0;
    if (swizzle && row_bytes != map.swizzle_bytes)
        die("a box with rows of another width than its swizzle is not emulated");
    for (unsigned axis = 0; valid && axis < rank; axis++) {
        map.sizes[axis] = sizes[axis];
        map.box[axis] = (uint16_t)box[axis];
        if (axis > 0)
            map.strides[axis] = strides[axis - 1];
        valid = sizes[axis] >= 1 && sizes[axis] <= 1ULL << 32 && box[axis] >= 1 &&
                box[axis] <= 256 && steps[axis] == 1 &&
                (axis == 0 || (map.strides[axis] % UNIT == 0 && map.strides[axis] >> 40 == 0));
    }
    memcpy(encoded, &map, sizeof map);
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* The operands from `first` on are a map and the coordinates of the box's corner. */
static struct box read_box(struct warp *warp, const struct instruction *in, int lane, int first,
                           int map_offset, uint32_t shared)
{
    struct box box = {.shared = shared, .instruction = in, .lane = lane};
    const uint64_t map = wide_lane(OPERAND(first), lane) + map_offset;
    if ((map & WINDOW_MASK) != PARAMETER_WINDOW || map % 64 ||
        map - PARAMETER_WINDOW + sizeof(CUtensorMap) > warp->block->grid->program->parameter_bytes)
        fault(warp, lane, "its tensor map is not an aligned parameter of the kernel");
    memcpy(&box.map, warp->block->grid->parameters + (map - PARAMETER_WINDOW), sizeof box.map);
    if (box.map.rank != in->count - 2 - first)
        fault(warp, lane, "its tensor map has %d axes", box.map.rank);
    if (shared % 128)
        fault(warp, lane, "its shared address %#x is not aligned to 128 bytes", shared);
    for (int axis = 0; axis < box.map.rank; axis++)
        box.corner[axis] = (int32_t)OPERAND(first + 1 + axis)[lane];
    return box;
}

/* Plain bytes are the box of a tensor with one axis. Their number is the third operand. */
static struct box plain_box(struct warp *warp, const struct instruction *in, int lane, int global,
                            uint32_t shared)
{
    const uint64_t address = wide_lane(OPERAND(global), lane) + in->offsets[global];
    const uint32_t bytes = OPERAND(2)[lane];
    if ((address | shared | bytes) % UNIT)
        fault(warp, lane, "its addresses and its size are not multiples of 16 bytes");
    const struct tensor_map map = {address, {bytes / UNIT}, {UNIT}, {(uint16_t)(bytes / UNIT)}, 1,
                                   UNIT};
    return (struct box){map, .shared = shared, .instruction = in, .lane = lane};
}

static int count_units(const struct box *box)
{
    int bytes = (int)box->map.strides[0];
    for (int axis = 0; axis < box->map.rank; axis++)
        bytes *= box->map.box[axis];
    return bytes / UNIT;
}

/* Of 16 bytes of a box. */
struct unit {
    char *shared, *global;
    size_t bytes; /* that lie inside the tensor */
};

static struct unit locate_unit(struct warp *warp, const struct box *box, int index)
{
    const struct tensor_map *map = &box->map;
    const uint32_t shared = swizzled(box->shared + index * UNIT, map->swizzle_bytes);
    struct unit unit = {memory_shared(warp, box->lane, shared, UNIT), NULL, UNIT};
    uint64_t address = map->address, rest = index * (UNIT / map->strides[0]);
    for (int axis = 0; axis < map->rank; rest /= map->box[axis++]) {
        const uint64_t coordinate = (int64_t)box->corner[axis] + rest % map->box[axis];
        if (coordinate >= map->sizes[axis])
            return (struct unit){.shared = unit.shared};
        if (axis == 0 && (map->sizes[0] - coordinate) * map->strides[0] < UNIT)
            unit.bytes = (map->sizes[0] - coordinate) * map->strides[0];
        address += coordinate * map->strides[axis];
    }
    unit.global = memory_global(warp, box->lane, address, unit.bytes);
    return unit;
}

static void load_boxes(struct warp *warp, const struct instruction *in, bool plain)
{
    EACH_OF (lane, warp->active) {
        const uint32_t shared = OPERAND(0)[lane] + in->offsets[0];
        const struct box box = plain ? plain_box(warp, in, (int)lane, 1, shared)
                                     : read_box(warp, in, (int)lane, 1, in->offsets[1], shared);
        struct mbarrier *barrier =
            mbarrier_at(warp, box.lane, OPERAND(in->count - 1)[lane] + in->offsets[2]);
        for (int i = 0, count = count_units(&box); i < count; i++) {
            const struct unit unit = locate_unit(warp, &box, i);
            char data[UNIT] = {0};
            if (unit.global)
                memcpy(data, unit.global, unit.bytes);
            mbarrier_send(warp, box.lane, barrier, unit.shared, data);
        }
        mbarrier_publish(warp, barrier);
    }
}

static void queue_stores(struct warp *warp, const struct instruction *in, bool plain)
{
    EACH_OF (lane, warp->active) {
        struct box *box = APPEND(warp->stores, warp->store_count);
        const uint32_t shared = OPERAND(plain ? 1 : in->count - 1)[lane] + in->offsets[1];
        *box = plain ? plain_box(warp, in, (int)lane, 0, shared)
                     : read_box(warp, in, (int)lane, 0, in->offsets[0], shared);
        box->group = warp->store_groups[lane];
        for (int i = 0, count = count_units(box); warp->block->lines && i < count; i++)
            races_check(warp, box->lane, locate_unit(warp, box, i).shared, UNIT, false);
    }
}

static void await_stores(struct warp *warp, const struct instruction *in)
{
    int kept = 0;
    for (int i = 0; i < warp->store_count; i++) {
        const struct box *box = &warp->stores[i];
        if (!(warp->active >> box->lane & 1) ||
            warp->store_groups[box->lane] - box->group <= *OPERAND(0)) {
            warp->stores[kept++] = *box;
            continue;
        }
        warp->current = box->instruction;
        for (int j = 0, count = count_units(box); j < count; j++) {
            const struct unit unit = locate_unit(warp, box, j);
            races_check(warp, box->lane, unit.shared, UNIT, false);
            if (unit.global)
                memcpy(unit.global, unit.shared, unit.bytes);
        }
    }
    warp->store_count = kept;
}

INSTRUCTION("cp.async.bulk.commit_group", FLOW_NEXT)
{
    EACH_OF (lane, warp->active)
        warp->store_groups[lane]++;
}

/* clang-format off */
INSTRUCTION("cp.async.bulk.tensor.mbarrier::complete_tx::bytes", FLOW_NEXT) { load_boxes(warp, in, false); }
INSTRUCTION("cp.async.bulk.mbarrier::complete_tx::bytes", FLOW_NEXT) { load_boxes(warp, in, true); }
INSTRUCTION("cp.async.bulk.tensor.bulk_group", FLOW_NEXT) { queue_stores(warp, in, false); }
INSTRUCTION("cp.async.bulk.bulk_group", FLOW_NEXT) { queue_stores(warp, in, true); }
INSTRUCTION("cp.async.bulk.wait_group", FLOW_NEXT) { await_stores(warp, in); }
INSTRUCTION("cp.async.bulk.wait_group.read", FLOW_NEXT) { await_stores(warp, in); }

/* There is no cache. */
INSTRUCTION("cp.async.bulk.prefetch", FLOW_NEXT) {}
INSTRUCTION("cp.async.bulk.prefetch.tensor", FLOW_NEXT) {}
INSTRUCTION("prefetch.tensormap", FLOW_NEXT) {}
/* clang-format on */
