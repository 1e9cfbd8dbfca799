/*
 * Runs a grid. Lanes that diverge go on separately, the one furthest behind first, and join when
 * they reach the same instruction. A warp runs until it must wait, which puts warps as far out of
 * step as their barriers allow.
 */
#include "tests/emulator/block.h"

#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xmmintrin.h>

enum {
    BRANCHES_PER_TURN = 1 << 16 /* so that a warp which spins lets the others run */
};

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("emulator: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void *grow(void *array, int count, size_t element_bytes)
{
    if (count == 0 ? !array : count >= 64 && (count & (count - 1)) == 0)
        array = reallocarray(array, count ? 2 * count : 64, element_bytes);
    if (!array)
        die("out of memory");
    return array;
}

void instruction_print(const struct program *program, const struct instruction *in)
{
    fprintf(stderr, "    %.*s\n", (int)strcspn(in->text, ";\n"), in->text);
    for (int i = in->origin; i >= 0; i = program->origins[i].caller)
        fprintf(stderr, "      at %s:%d\n", program->files[program->origins[i].file],
                program->origins[i].line);
}

void fault(const struct warp *warp, int lane, const char *format, ...)
{
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    const struct program *program = warp->block->grid->program;
    fprintf(stderr, "emulator: thread %d of block (%u, %u, %u): %s\n", warp->index * LANES + lane,
            *warp->rows[ROW_CTAID], *warp->rows[ROW_CTAID + 1], *warp->rows[ROW_CTAID + 2],
            message);
    instruction_print(program, warp->current);
    die("the kernel was %s", program->name);
}

static void execute(struct warp *warp, const struct instruction *in)
{
    if (in->mode) {
        _mm_setcsr(_MM_MASK_MASK | in->mode);
        in->run(warp, in);
        _mm_setcsr(_MM_MASK_MASK);
    } else {
        in->run(warp, in);
    }
    if (in->saturates) {
        float clamped[LANES];
        memcpy(clamped, OPERAND(0), sizeof clamped);
        EACH_LANE (lane)
            clamped[lane] = clamped[lane] > 1 ? 1 : clamped[lane] > 0 ? clamped[lane] : 0;
        write_row(warp, in->operands[0], (const uint32_t *)clamped);
    }
}

static uint32_t awaited_lanes(const struct warp *warp, const struct instruction *in)
{
    if (in->flow == FLOW_WARP)
        return warp->alive;
    const uint32_t *members = OPERAND(in->count - 1);
    uint32_t all = 0, named = 0;
    EACH_LANE (lane) {
        all |= members[lane] & -(warp->active >> lane & 1);
        named |= members[lane] & 1U << lane;
    }
    if (warp->active & ~named)
        fault(warp, __builtin_ctz(warp->active & ~named), "its mask leaves out its own lane");
    return all & warp->alive;
}

static void move_lanes(struct warp *warp, uint32_t lanes, int to)
{
    EACH_LANE (lane)
        warp->next[lane] = lanes >> lane & 1 ? to : warp->next[lane];
}

/* Runs lanes that are together at `at`, until they part, wait, or reach others at `until`. */
static void run_lanes(struct warp *warp, uint32_t lanes, int at, int until, int *branches)
{
    const struct instruction *code = warp->block->grid->program->code;
    while (at < until && !warp->at_barrier) {
        const struct instruction *in = warp->current = &code[at++];
        warp->active = lanes;
        if (in->guard)
            warp->active &= true_lanes(warp->rows[in->guard]) ^ -(uint32_t)in->negated;
        if (!warp->active)
            continue;
        if (in->flow == FLOW_BRANCH) {
            if (--*branches > 0 && warp->active == warp->alive) {
                at = in->target;
                continue;
            }
            move_lanes(warp, warp->active, in->target);
            lanes &= ~warp->active;
            break;
        }
        if (in->flow == FLOW_EXIT) {
            warp->alive &= ~warp->active;
            warp->parked = 0; /* they may have been waiting for these */
            break;
        }
        if (in->flow != FLOW_NEXT && awaited_lanes(warp, in) & ~warp->active) {
            move_lanes(warp, warp->active, at - 1);
            warp->parked |= warp->active;
            lanes &= ~warp->active;
            break;
        }
        execute(warp, in);
    }
    move_lanes(warp, lanes, at);
}

static void take_turn(struct warp *warp)
{
    for (int branches = BRANCHES_PER_TURN; branches > 0 && warp->alive && !warp->at_barrier;) {
        const uint32_t ready = warp->alive & ~warp->parked;
        if (!ready)
            fault(warp, __builtin_ctz(warp->active),
                  "lanes %#010x wait here for lanes that wait elsewhere", warp->active);
        int at = INT_MAX, until = INT_MAX;
        uint32_t lanes = 0;
        EACH_OF (lane, ready)
            at = warp->next[lane] < at ? warp->next[lane] : at;
        EACH_OF (lane, warp->alive) {
            lanes |= (uint32_t)(warp->next[lane] == at) << lane;
            until = warp->next[lane] > at && warp->next[lane] < until ? warp->next[lane] : until;
        }
        warp->parked &= ~lanes;
        run_lanes(warp, lanes, at, until, &branches);
    }
    if (!warp->alive) {
        if (warp->store_count > 0)
            fault(warp, 0, "it ends while a tensor copy may still read shared memory");
        warp->block->alive &= ~(1U << warp->index);
        for (int i = 0; i < BARRIERS; i++)
            barrier_check(warp->block, &warp->block->barriers[i]);
    }
}

static void run_block(struct block *block, bool reversed)
{
    while (block->alive) {
        bool moved = false;
        for (int i = 0; i < block->warp_count; i++) {
            struct warp *warp = &block->warps[reversed ? block->warp_count - 1 - i : i];
            if (warp->alive && !warp->at_barrier) {
                take_turn(warp);
                moved = true;
            }
        }
        if (moved)
            continue;
        EACH_OF (i, block->alive) {
            fprintf(stderr, "  warp %u waits at\n", i);
            instruction_print(block->grid->program, block->warps[i].current);
        }
        fault(&block->warps[__builtin_ctz(block->alive)], 0,
              "deadlock: every warp is at a barrier");
    }
}

static void set_coordinates(row *rows, int lane, size_t index, const unsigned *sizes)
{
    for (int axis = 0; axis < 3; index /= sizes[axis++]) {
        rows[axis][lane] = (uint32_t)(index % sizes[axis]);
        rows[axis + 3][lane] = sizes[axis];
    }
}

static void *poisoned(size_t bytes)
{
    void *memory = aligned_alloc(sizeof(row), (bytes / sizeof(row) + 1) * sizeof(row));
    if (!memory)
        die("out of memory");
    return memset(memory, POISON, bytes);
}

static void create_warp(struct block *block, int index)
{
    const struct program *program = block->grid->program;
    row *rows = poisoned(program->rows * sizeof(row));
    block->warps[index] = (struct warp){.rows = rows,
                                        .block = block,
                                        .index = index,
                                        .local = poisoned(LANES * program->local_bytes)};
    memset(rows, 0, FIXED_ROWS * sizeof(row));
    for (int lane = 0; lane < LANES; lane++) {
        set_coordinates(&rows[ROW_TID], lane, index * LANES + lane, block->grid->threads);
        rows[ROW_DYNAMIC_SHARED][lane] = (uint32_t)program->shared_end;
        rows[ROW_LANE][lane] = lane;
        rows[ROW_LOWER_LANES][lane] = (1U << lane) - 1;
        for (int i = 0; i < program->constant_count; i++) {
            const struct constant constant = program->constants[i];
            rows[constant.row][lane] = (uint32_t)constant.value;
            rows[constant.row + 1][lane] = (uint32_t)(constant.value >> 32);
        }
    }
}

static void start_block(struct block *block, size_t index, int threads)
{
    memset(block->shared, POISON, block->shared_end);
    races_start_block(block);
    memset(block->barriers, 0, sizeof block->barriers);
    for (int i = 0; i < block->warp_count; i++, threads -= LANES) {
        struct warp *warp = &block->warps[i];
        warp->alive = threads < LANES ? (1U << threads) - 1 : ALL_LANES;
        warp->transfer_count = warp->operand_count = 0;
        move_lanes(warp, ALL_LANES, 0);
        for (int lane = 0; lane < LANES; lane++)
            set_coordinates(&warp->rows[ROW_CTAID], lane, index, block->grid->blocks);
        block->alive |= 1U << i;
    }
}

static bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value && *value != '0';
}

void grid_run(const struct grid *grid)
{
    const bool reversed = is_set("RECURD_EMULATOR_REVERSE");
    const int threads = (int)(grid->threads[0] * grid->threads[1] * grid->threads[2]);
    const size_t blocks = (size_t)grid->blocks[0] * grid->blocks[1] * grid->blocks[2];
    struct block block = {.grid = grid,
                          .warp_count = (threads + LANES - 1) / LANES,
                          .shared_end = grid->program->shared_end + grid->dynamic_shared_bytes};
    block.shared = poisoned(block.shared_end);
    if (is_set("RECURD_EMULATOR_RACES"))
        block.lines = races_create(block.shared_end);
    for (int i = 0; i < block.warp_count; i++)
        create_warp(&block, i);
    _mm_setcsr(_MM_MASK_MASK);
    for (size_t i = 0; i < blocks; i++) {
        start_block(&block, reversed ? blocks - 1 - i : i, threads);
        run_block(&block, reversed);
        while (block.mbarrier_count > 0)
            free(block.mbarriers[--block.mbarrier_count].transfers);
    }
    for (int i = 0; i < block.warp_count; i++) {
        free(block.warps[i].rows);
        free(block.warps[i].local);
        free(block.warps[i].transfers);
        free(block.warps[i].stores);
        free(block.warps[i].operands);
    }
    free(block.mbarriers);
    free(block.shared);
    free(block.lines);
}
