/* Small kernels in PTX that the emulator must run, or stop with the right message. */
#include "tests/emulator/block.h"
#include "tests/support/testing.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    THREADS = 64
};

/* Each thread has its number in t, a word of shared memory at s, and its result at out. */
#define KERNEL(body)                                                                               \
    ".func (.param .b32 y) twice(.param .b32 x) { .reg .b32 v; ld.param.b32 v, [x];"               \
    "  add.s32 v, v, v; st.param.b32 [y], v; ret; }"                                               \
    ".entry k(.param .u64 base) { .shared .align 256 .b8 words[256]; .reg .pred p;"                \
    "  .reg .b32 t, s, r; .reg .b64 out; mov.u32 t, %tid.x; mad.lo.u32 s, t, 4, words;"            \
    "  ld.param.u64 out, [base]; mad.wide.u32 out, t, 4, out;" body "st.global.u32 [out], r; }"

static struct {
    struct module *module;
    struct program *program;
} * loaded; /* they live for good */
static int loaded_count;

static void run(const char *ptx, uint32_t *results)
{
    struct module *module = module_scan(ptx);
    struct program *program = module_load(module, "k");
    *APPEND(loaded, loaded_count) = (__typeof__(*loaded)){module, program};
    const uint64_t base = allocation_create(THREADS * sizeof *results, 0);
    struct grid *grid = malloc(sizeof *grid + sizeof base);
    *grid = (struct grid){program, {1, 1, 1}, {THREADS, 1, 1}, 0};
    memcpy(grid->parameters, &base, sizeof base);
    grid_run(grid);
    memcpy(results, allocation_on_host(base), THREADS * sizeof *results);
    free(grid);
}

static void assert_stops(const char *ptx, const char *cause)
{
    FILE *log = tmpfile();
    const pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        dup2(fileno(log), STDERR_FILENO);
        run(ptx, (uint32_t[THREADS]){0});
        _exit(EXIT_SUCCESS);
    }
    int status = 0;
    char text[1024] = "";
    waitpid(child, &status, 0);
    const bool spoke = pread(fileno(log), text, sizeof text - 1, 0) > 0;
    fclose(log);
    if (status == 0 || !spoke || !strstr(text, cause))
        fail_msg("expected \"%s\", but got \"%s\"", cause, text);
}

static void lanes_that_diverge_meet_at_a_shuffle(void **state)
{
    (void)state;
    uint32_t results[THREADS];
    run(KERNEL("mov.u32 r, t; setp.lt.u32 p, t, 5; @p bra far;"
               "back: shfl.sync.bfly.b32 r, r, 16, 31, -1; bra end;"
               "far: { .param .b32 a; .param .b32 b; st.param.b32 [a], t; call (b), twice, (a);"
               "  ld.param.b32 r, [b]; } bra back; end:"),
        results);
    for (uint32_t i = 0; i < THREADS; i++)
        assert_int_equal(results[i ^ 16], i < 5 ? 2 * i : i);
}

static void a_copy_arrives_only_at_its_wait(void **state)
{
    (void)state;
#define COPY "st.global.u32 [out], t; cp.async.ca.shared.global [s], [out], 4;"
    uint32_t early[THREADS], late[THREADS];
    run(KERNEL(COPY "cp.async.commit_group; cp.async.wait_group 1; ld.shared.u32 r, [s];"), early);
    run(KERNEL(COPY "cp.async.commit_group; cp.async.wait_group 0; ld.shared.u32 r, [s];"), late);
    assert_int_equal(early[7], UINT32_MAX);
    assert_int_equal(late[7], 7);
}

static void bad_accesses_are_stopped(void **state)
{
    (void)state;
    assert_stops(KERNEL("ld.shared.v2.u32 {r, t}, [s];"), "misaligned");
    assert_stops(KERNEL("ld.shared.u32 r, [s+4];"), "shared address 0x500 is out of range");
    assert_stops(KERNEL("ld.global.u32 r, [out+4];"), "thread 63");
    assert_stops(KERNEL("st.param.u32 [base], t;"), "parameter address");
}

static void waits_that_cannot_end_are_stopped(void **state)
{
    (void)state;
    assert_stops(KERNEL("shr.u32 r, t, 5; bar.sync r, 64;"), "deadlock");
    assert_stops(KERNEL("setp.lt.u32 p, t, 5; @p bar.sync 0; bar.warp.sync -1;"), "wait elsewhere");
    assert_stops(KERNEL("shfl.sync.idx.b32 r, t, 0, 31, 1;"), "leaves out its own lane");
}

static void races_in_shared_memory_are_stopped(void **state)
{
    (void)state;
#define SWAP(wait, bit) "st.shared.u32 [s], t;" wait "xor.b32 s, s, " #bit "; ld.shared.u32 r, [s];"
    uint32_t results[THREADS];
    run(KERNEL(SWAP("bar.sync 0;", 128)), results);
    assert_int_equal(results[1], 33);
    assert_stops(KERNEL(SWAP("bar.warp.sync -1;", 128)), "for want of a barrier");
    assert_stops(KERNEL(SWAP("", 4)), "for want of __syncwarp()");
    assert_stops(KERNEL(SWAP("shfl.sync.idx.b32 r, t, 0, 31, -1;", 4)), "for want of __syncwarp()");
}

static void races_are_told_to_the_byte(void **state)
{
    (void)state;
#define AFTER_VECTORS(body) "and.b32 r, s, -16; ld.shared.v4.u32 {_, _, _, _}, [r];" body
    uint32_t results[THREADS];
    run(KERNEL(AFTER_VECTORS("bar.sync 0; add.u32 s, t, words; st.shared.u8 [s], t;"
                             "ld.shared.u8 r, [s];")),
        results);
    assert_int_equal(results[33], 33);
    assert_stops(KERNEL(AFTER_VECTORS("st.shared.u8 [s+3], t;")), "races with a read");
    assert_stops(KERNEL("st.shared.u8 [s+3], t;" AFTER_VECTORS("")), "races with a write");
}

static void an_mbarrier_orders_only_those_who_wait_for_it(void **state)
{
    (void)state;
#define HAND_OVER(arrivals, wait)                                                                  \
    ".shared .b64 done; setp.eq.u32 p, t, 0; @p mbarrier.init.shared.b64 [done], " #arrivals ";"   \
    "bar.sync 0; st.shared.u32 [s], t; mbarrier.arrive.shared.b64 _, [done];" wait                 \
    "xor.b32 s, s, 128; ld.shared.u32 r, [s];"
#define WAIT "{ again: mbarrier.try_wait.parity.shared.b64 p, [done], 0; @!p bra again; }"
    uint32_t results[THREADS];
    run(KERNEL(HAND_OVER(64, WAIT WAIT)), results);
    assert_int_equal(results[1], 33);
    assert_stops(KERNEL(HAND_OVER(64, "")), "for want of a barrier");
    assert_stops(KERNEL(HAND_OVER(65, WAIT)), "deadlock");
}

static void an_unknown_instruction_is_refused_by_name(void **state)
{
    (void)state;
    assert_stops(KERNEL("pmevent.mask 1;"), "instruction \"pmevent.mask\"");
}

int main(void)
{
    const struct CMUnitTest emulator[] = {
        cmocka_unit_test(lanes_that_diverge_meet_at_a_shuffle),
        cmocka_unit_test(a_copy_arrives_only_at_its_wait),
        cmocka_unit_test(bad_accesses_are_stopped),
        cmocka_unit_test(waits_that_cannot_end_are_stopped),
        cmocka_unit_test(races_in_shared_memory_are_stopped),
        cmocka_unit_test(races_are_told_to_the_byte),
        cmocka_unit_test(an_mbarrier_orders_only_those_who_wait_for_it),
        cmocka_unit_test(an_unknown_instruction_is_refused_by_name),
    };
    setenv("RECURD_EMULATOR_RACES", "1", 1);
    return cmocka_run_group_tests(emulator, NULL, NULL);
}
