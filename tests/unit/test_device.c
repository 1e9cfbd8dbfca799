/* The contract of device.h and the checks of advance.h, on RECURD_TEST_DEVICE. */
#include "kernels/advance.h"
#include "tests/support/testing.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    BYTES = (3 << 20) + 5,
    SHARED_BYTES = 64 << 10,
    TIMEOUT_MS = 60000
};

static struct error error;

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != RECURD_OK)                                                                   \
            fail_msg("%s", error.message);                                                         \
    } while (0)

struct rig {
    struct device *device;
    struct device_stream *stream;
    struct device_event *event;
    uint8_t *local; /* [BYTES] each */
    uint8_t *pinned;
};

static int open_rig(void **state)
{
    static struct rig rig;
    const char *spec = getenv("RECURD_TEST_DEVICE");
    assert_ok(device_open(spec && *spec ? spec : "auto", &rig.device, &error));
    assert_ok(device_stream_create(rig.device, &rig.stream, &error));
    assert_ok(device_event_create(rig.device, &rig.event, &error));
    assert_ok(device_alloc(rig.device, DEVICE_MEMORY_LOCAL, BYTES, (void **)&rig.local, &error));
    assert_ok(device_alloc(rig.device, DEVICE_MEMORY_PINNED, BYTES, (void **)&rig.pinned, &error));
    *state = &rig;
    return 0;
}

static int close_rig(void **state)
{
    struct rig *rig = *state;
    if (!rig)
        return 0;
    device_stream_destroy(rig->stream);
    device_event_destroy(rig->event);
    device_free(rig->device, DEVICE_MEMORY_LOCAL, rig->local);
    device_free(rig->device, DEVICE_MEMORY_PINNED, rig->pinned);
    device_close(rig->device);
    return 0;
}

static void finish(struct rig *rig)
{
    assert_ok(device_event_record(rig->event, rig->stream, &error));
    assert_ok(device_event_wait(rig->event, TIMEOUT_MS, &error));
}

static void assert_filled(const uint8_t *bytes, size_t count, int byte)
{
    size_t same = 0;
    while (same < count && bytes[same] == byte)
        same++;
    assert_int_equal(same, count);
}

static void assert_refused(recurd_status status, const char *cause)
{
    assert_int_equal(status, RECURD_INVALID);
    assert_contains(error.message, cause);
}

static void a_device_describes_itself(void **state)
{
    const struct rig *rig = *state;
    const struct device_info *info = device_describe(rig->device);
    assert_contains(info->id, info->kind == DEVICE_CPU ? "cpu" : "cuda:");
    assert_true(info->name[0] && info->processors > 0 && info->free_bytes > info->block_bytes);
    assert_int_equal((uintptr_t)rig->local % 256, 0);
    assert_int_equal((uintptr_t)rig->pinned % 256, 0);
}

static void only_auto_falls_back_to_the_cpu(void **state)
{
    (void)state;
    struct device *device;
    assert_refused(device_open("gpu", &device, &error), "\"gpu\"");
    assert_refused(device_open("cuda:", &device, &error), "cuda:N");
    assert_refused(device_open("cuda:-1", &device, &error), "cuda:N");
    assert_int_not_equal(device_open("cuda:9999", &device, &error), RECURD_OK);
    assert_ok(device_open("auto", &device, &error));
    const struct device_info *info = device_describe(device);
    assert_int_equal(info->fallback_cause[0] != '\0', info->kind == DEVICE_CPU);
    device_close(device);
}

static void small_work_does_not_overtake_large(void **state)
{
    struct rig *rig = *state;
    for (uint8_t round = 1; round < 20; round++) {
        assert_ok(device_fill(rig->stream, rig->local, round, BYTES, &error));
        assert_ok(device_fill(rig->stream, rig->local + BYTES - 3, 0xee, 3, &error));
        assert_ok(device_copy(rig->stream, rig->pinned, rig->local, BYTES, &error));
        finish(rig);
        assert_filled(rig->pinned, BYTES - 3, round);
        assert_filled(rig->pinned + BYTES - 3, 3, 0xee);
    }
}

static void polling_sees_work_finish_and_events_time_it(void **state)
{
    struct rig *rig = *state;
    struct device_event *start;
    assert_ok(device_event_create(rig->device, &start, &error));
    assert_ok(device_event_record(start, rig->stream, &error));
    assert_ok(device_fill(rig->stream, rig->local, 0x51, BYTES, &error));
    assert_ok(device_copy(rig->stream, rig->pinned, rig->local, BYTES, &error));
    assert_ok(device_event_record(rig->event, rig->stream, &error));
    for (bool done = false; !done;)
        assert_ok(device_event_poll(rig->event, &done, &error));
    assert_filled(rig->pinned, BYTES, 0x51);
    double elapsed_us = 0;
    assert_ok(device_event_elapsed(start, rig->event, &elapsed_us, &error));
    assert_true(elapsed_us > 0);
    device_event_destroy(start);
}

static void destroying_a_stream_waits_for_its_work(void **state)
{
    struct rig *rig = *state;
    enum {
        STREAMS = 3,
        PART = BYTES / STREAMS
    };
    struct device_stream *streams[STREAMS];
    for (size_t i = 0; i < STREAMS; i++) {
        const size_t at = i * PART;
        assert_ok(device_stream_create(rig->device, &streams[i], &error));
        assert_ok(device_fill(streams[i], rig->local + at, (uint8_t)(0x70 + i), PART, &error));
        assert_ok(device_copy(streams[i], rig->pinned + at, rig->local + at, PART, &error));
        struct device_event *unheeded; /* an event may go before the stream reaches it */
        assert_ok(device_event_create(rig->device, &unheeded, &error));
        assert_ok(device_event_record(unheeded, streams[i], &error));
        device_event_destroy(unheeded);
    }
    for (size_t i = 0; i < STREAMS; i++) {
        device_stream_destroy(streams[i]);
        assert_filled(rig->pinned + i * PART, PART, (int)(0x70 + i));
    }
}

static void a_graph_runs_when_launched_and_not_before(void **state)
{
    struct rig *rig = *state;
    struct device_graph *graph;
    memset(rig->pinned, 1, 200);
    assert_ok(device_graph_begin(rig->stream, &error));
    assert_ok(device_copy(rig->stream, rig->local, rig->pinned, 100, &error));
    assert_ok(device_fill(rig->stream, rig->local, 9, 10, &error));
    assert_ok(device_copy(rig->stream, rig->pinned + 100, rig->local, 100, &error));
    assert_ok(device_graph_end(rig->stream, &graph, &error));
    finish(rig);
    assert_filled(rig->pinned, 200, 1);
    for (int byte = 2; byte < 5; byte++) {
        memset(rig->pinned, byte, 100);
        assert_ok(device_graph_launch(graph, rig->stream, &error));
        finish(rig);
        assert_filled(rig->pinned + 100, 10, 9);
        assert_filled(rig->pinned + 110, 90, byte);
    }
    device_graph_destroy(graph);
}

static void an_arena_grows_in_place_up_to_its_reservation(void **state)
{
    struct rig *rig = *state;
    const size_t block = device_describe(rig->device)->block_bytes;
    struct device_arena *arena;
    assert_refused(device_arena_create(rig->device, block + 1, &arena, &error), "multiple");
    assert_ok(device_arena_create(rig->device, 4096 * block, &arena, &error));
    uint8_t *base = device_arena_base(arena);
    assert_ok(device_arena_grow(arena, block, &error));
    assert_ok(device_fill(rig->stream, base, 3, block, &error));
    assert_ok(device_arena_grow(arena, 3 * block, &error));
    assert_ok(device_arena_grow(arena, block, &error));
    assert_refused(device_arena_grow(arena, 4097 * block, &error), "cannot hold");
    assert_ptr_equal(device_arena_base(arena), base);
    assert_ok(device_fill(rig->stream, base + block, 4, 2 * block, &error));
    assert_ok(device_copy(rig->stream, rig->pinned, base + block - 50, 100, &error));
    finish(rig);
    assert_filled(rig->pinned, 50, 3);
    assert_filled(rig->pinned + 50, 50, 4);
    device_arena_destroy(arena);
}

static void a_device_is_found_again_by_its_uuid(void **state)
{
    const struct device_info *info = device_describe(((struct rig *)*state)->device);
    print_message("%s is %s, %s MPS\n", info->id, info->uuid, info->mps ? "with" : "without");
    assert_int_equal(strlen(info->uuid), info->kind == DEVICE_CPU ? strlen("cpu") : 40);
    struct device *again;
    assert_ok(device_open(info->uuid, &again, &error));
    assert_string_equal(device_describe(again)->id, info->id);
    device_close(again);
    assert_int_not_equal(device_open("GPU-00000000-0000-0000-0000-000000000000", &again, &error),
                         RECURD_OK);
}

static void no_call_leaves_a_context_current(void **state)
{
    struct rig *rig = *state;
    const struct device_info *info = device_describe(rig->device);
    if (info->kind != DEVICE_CUDA || strcmp(info->name, "emulator") == 0)
        skip_because("needs a GPU");
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    assert_non_null(driver);
    int (*get_current)(void **);
    *(void **)&get_current = dlsym(driver, "cuCtxGetCurrent");
    assert_ok(device_fill(rig->stream, rig->local, 1, 1, &error));
    finish(rig);
    void *context = rig;
    assert_int_equal(get_current(&context), 0);
    assert_null(context);
    dlclose(driver);
}

static void import_the_rest(struct device_arena *from, struct device_arena *to)
{
    while (device_arena_backed_bytes(to) < device_arena_backed_bytes(from)) {
        struct device_block block;
        assert_ok(device_arena_export(from, device_arena_backed_bytes(to), &block, &error));
        assert_true(fcntl(block.descriptor, F_GETFD) & FD_CLOEXEC);
        assert_ok(device_arena_import(to, &block, &error));
        assert_refused(device_arena_import(to, &block, &error), "does not continue");
        close(block.descriptor);
    }
}

static void imported_blocks_are_the_same_memory_and_outlive_their_owner(void **state)
{
    struct rig *rig = *state;
    const size_t block = device_describe(rig->device)->block_bytes;
    struct device_arena *owner;
    struct device_arena *guest;
    assert_ok(device_arena_create(rig->device, 8 * block, &owner, &error));
    assert_ok(device_arena_create(rig->device, 8 * block, &guest, &error));
    assert_ok(device_arena_grow(owner, block, &error));
    assert_ok(device_arena_grow(owner, 3 * block, &error));
    import_the_rest(owner, guest);
    assert_ok(device_arena_grow(owner, 4 * block, &error));
    import_the_rest(owner, guest);

    struct device_block none;
    assert_refused(device_arena_export(owner, 4 * block, &none, &error), "no block starts");
    assert_refused(device_arena_export(guest, 0, &none, &error), "imported");
    assert_refused(device_arena_grow(guest, 5 * block, &error), "imported");

    uint8_t *owned = device_arena_base(owner);
    uint8_t *seen = device_arena_base(guest);
    assert_true(device_locate(rig->device, seen + 3 * block).reachable);
    for (size_t i = 0; i < 4; i++)
        assert_ok(device_fill(rig->stream, owned + i * block, (uint8_t)(i + 1), block, &error));
    finish(rig);
    device_arena_destroy(owner);
    for (size_t i = 0; i < 4; i++) {
        assert_ok(device_copy(rig->stream, rig->pinned, seen + i * block, 100, &error));
        finish(rig);
        assert_filled(rig->pinned, 100, (int)i + 1);
    }
    device_arena_destroy(guest);
}

static void a_block_cannot_shrink_and_a_plain_file_is_no_block(void **state)
{
    const struct rig *rig = *state;
    const size_t bytes = device_describe(rig->device)->block_bytes;
    struct device_arena *arena;
    struct device_block block = {memfd_create("plain", MFD_CLOEXEC), 0, bytes};
    assert_int_equal(ftruncate(block.descriptor, (off_t)bytes), 0);
    assert_ok(device_arena_create(rig->device, bytes, &arena, &error));
    assert_int_not_equal(device_arena_import(arena, &block, &error), RECURD_OK);
    assert_contains(error.message, "cannot import");
    close(block.descriptor);

    assert_ok(device_arena_grow(arena, bytes, &error));
    assert_ok(device_arena_export(arena, 0, &block, &error));
    assert_int_equal(ftruncate(block.descriptor, 0), -1);
    close(block.descriptor);
    device_arena_destroy(arena);
}

/* Zeroed memory of the kind that two processes share. */
static void *map_shared(size_t bytes)
{
    const int memfd = memfd_create("shared", MFD_CLOEXEC);
    assert_int_equal(ftruncate(memfd, (off_t)bytes), 0);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    close(memfd);
    return memory;
}

static void pinning_brings_mapped_memory_within_reach(void **state)
{
    struct rig *rig = *state;
    const struct device_info *info = device_describe(rig->device);
    const bool on_cpu = info->kind == DEVICE_CPU;
    assert_string_equal(device_locate(rig->device, rig->local + 9).name,
                        on_cpu ? "host memory" : info->id);
    uint8_t *memory = map_shared(SHARED_BYTES);
    assert_string_equal(device_locate(rig->device, memory).name, "host memory");
    assert_int_equal(device_locate(rig->device, memory).reachable, on_cpu);
    assert_refused(device_pin(rig->device, memory + 4, SHARED_BYTES, &error), "whole pages");
    assert_ok(device_pin(rig->device, memory, SHARED_BYTES, &error));
    assert_true(device_locate(rig->device, memory + 9).reachable);
    assert_ok(device_fill(rig->stream, rig->local, 6, SHARED_BYTES, &error));
    assert_ok(device_copy(rig->stream, memory, rig->local, SHARED_BYTES, &error));
    finish(rig);
    assert_filled(memory, SHARED_BYTES, 6);
    device_unpin(rig->device, memory);
    assert_int_equal(device_locate(rig->device, memory).reachable, on_cpu);
    munmap(memory, SHARED_BYTES);
}

static void a_flag_holds_its_stream_and_no_other(void **state)
{
    struct rig *rig = *state;
    uint32_t *flags = map_shared(SHARED_BYTES);
    struct device_stream *held;
    struct device_event *released;
    assert_ok(device_pin(rig->device, flags, SHARED_BYTES, &error));
    assert_ok(device_stream_create(rig->device, &held, &error));
    assert_ok(device_event_create(rig->device, &released, &error));

    flags[0] = UINT32_MAX; /* is before 1, since the count wraps */
    assert_ok(device_flag_wait(held, &flags[0], 1, &error));
    assert_ok(device_flag_write(held, &flags[1], 7, &error));
    assert_ok(device_event_record(released, held, &error));
    assert_ok(device_flag_write(rig->stream, &flags[2], 8, &error));
    assert_ok(device_event_record(rig->event, rig->stream, &error));
    const recurd_status other = device_event_wait(rig->event, 3000, &error);
    const recurd_status early = device_event_wait(released, 20, &error);
    __atomic_store_n(&flags[0], 2, __ATOMIC_RELEASE); /* before any assertion can leave it held */
    assert_int_equal(other, RECURD_OK);
    assert_int_equal(early, RECURD_TIMEOUT);
    assert_ok(device_event_wait(released, 3000, &error));
    assert_int_equal(flags[1], 7);
    assert_int_equal(flags[2], 8);

    device_event_destroy(released);
    device_stream_destroy(held);
    device_unpin(rig->device, flags);
    munmap(flags, SHARED_BYTES);
}

static void a_borrowed_stream_joins_its_owners_graph(void **state)
{
    struct rig *rig = *state;
    struct device_stream borrowed;
    struct device_graph *graph;
    memset(rig->pinned, 0, 100);
    assert_ok(device_graph_begin(rig->stream, &error));
    assert_ok(device_stream_borrow(rig->device, rig->stream->native, &borrowed, &error));
    const bool recording = device_stream_is_recording(&borrowed);
    const bool reachable = device_locate(rig->device, rig->local).reachable;
    assert_ok(device_fill(&borrowed, rig->local, 5, 100, &error));
    assert_ok(device_copy(&borrowed, rig->pinned, rig->local, 100, &error));
    assert_ok(device_graph_end(rig->stream, &graph, &error));
    assert_true(recording && reachable && !device_stream_is_recording(&borrowed));
    finish(rig);
    assert_filled(rig->pinned, 100, 0);
    assert_ok(device_graph_launch(graph, &borrowed, &error));
    finish(rig);
    assert_filled(rig->pinned, 100, 5);
    device_graph_destroy(graph);
}

static void the_null_stream_can_be_borrowed(void **state)
{
    struct rig *rig = *state;
    struct device_stream stream;
    assert_ok(device_stream_borrow(rig->device, NULL, &stream, &error));
    assert_false(device_stream_is_recording(&stream));
    assert_ok(device_fill(&stream, rig->local, 0x33, BYTES, &error));
    assert_ok(device_copy(&stream, rig->pinned, rig->local, BYTES, &error));
    if (device_describe(rig->device)->kind == DEVICE_CPU) {
        assert_refused(device_stream_borrow(rig->device, rig->pinned, &stream, &error), "NULL");
    } else {
        assert_ok(device_event_record(rig->event, &stream, &error));
        assert_ok(device_event_wait(rig->event, TIMEOUT_MS, &error));
    }
    assert_filled(rig->pinned, BYTES, 0x33);
}

static struct advance small_advance(const struct rig *rig)
{
    const struct advance_tensor tensor = {rig->local, RECURD_F32, 64};
    return (struct advance){
        .shape = {OP_GATED_DELTA_RULE, 2, 4, 16, 16},
        .options = {.scale = 1, .householders = 1},
        .inputs = {[OP_Q] = tensor, [OP_K] = tensor, [OP_V] = tensor},
        .sequences = 1,
        .tokens = 2,
        .longest = 2,
    };
}

static void a_malformed_advance_is_refused_with_its_cause(void **state)
{
    const struct rig *rig = *state;
    const char *const causes[] = {"value_heads", "key_dim",     "needs v", "k is bf16",
                                  "aligned",     "stride of 3", "needs g", "-1 tokens"};
    struct advance bad[COUNT(causes)];
    for (size_t i = 0; i < COUNT(bad); i++)
        bad[i] = small_advance(rig);
    bad[0].shape.value_heads = 3;
    bad[1].shape.key_dim = OP_MAX_HEAD_DIM + 1;
    bad[2].inputs[OP_V].data = NULL;
    bad[3].inputs[OP_K].dtype = RECURD_BF16;
    bad[4].inputs[OP_Q].data = rig->local + 2;
    bad[5].inputs[OP_V].token_stride = 3;
    bad[6].options.gate_in_kernel = true;
    bad[7].tokens = -1;
    struct advance_plan plan;
    for (size_t i = 0; i < COUNT(bad); i++)
        assert_refused(
            advance_plan(rig->device, &bad[i], (struct advance_choice){0}, &plan, &error),
            causes[i]);
}

static void only_an_advance_of_no_sequences_needs_no_bounds(void **state)
{
    struct rig *rig = *state;
    struct advance advance = small_advance(rig);
    struct advance_plan plan;
    assert_ok(advance_plan(rig->device, &advance, (struct advance_choice){0}, &plan, &error));
    assert_refused(advance_launch(rig->stream, &advance, &plan, NULL, &error), "cu_seqlens");
    advance.sequences = 0;
    assert_ok(advance_launch(rig->stream, &advance, &plan, NULL, &error));
    finish(rig);
}

static void a_plan_is_named_for_its_kernel_and_its_split(void **state)
{
    (void)state;
    struct advance_plan plan = {.kernel = ADVANCE_KERNEL_HOPPER};
    assert_string_equal(advance_plan_name(&plan), "hopper");
    plan.context_parallel = true;
    assert_string_equal(advance_plan_name(&plan), "hopper+cp");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_device_describes_itself),
        cmocka_unit_test(only_auto_falls_back_to_the_cpu),
        cmocka_unit_test(small_work_does_not_overtake_large),
        cmocka_unit_test(polling_sees_work_finish_and_events_time_it),
        cmocka_unit_test(destroying_a_stream_waits_for_its_work),
        cmocka_unit_test(a_graph_runs_when_launched_and_not_before),
        cmocka_unit_test(an_arena_grows_in_place_up_to_its_reservation),
        cmocka_unit_test(a_device_is_found_again_by_its_uuid),
        cmocka_unit_test(no_call_leaves_a_context_current),
        cmocka_unit_test(imported_blocks_are_the_same_memory_and_outlive_their_owner),
        cmocka_unit_test(a_block_cannot_shrink_and_a_plain_file_is_no_block),
        cmocka_unit_test(pinning_brings_mapped_memory_within_reach),
        cmocka_unit_test(a_flag_holds_its_stream_and_no_other),
        cmocka_unit_test(a_borrowed_stream_joins_its_owners_graph),
        cmocka_unit_test(the_null_stream_can_be_borrowed),
        cmocka_unit_test(a_malformed_advance_is_refused_with_its_cause),
        cmocka_unit_test(only_an_advance_of_no_sequences_needs_no_bounds),
        cmocka_unit_test(a_plan_is_named_for_its_kernel_and_its_split),
    };
    return cmocka_run_group_tests(tests, open_rig, close_rig);
}
