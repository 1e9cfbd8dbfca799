/* The limits of cgroups, read from made-up /proc and /sys folders. */
#include "kernels/cpu/host.h"
#include "tests/support/testing.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define V1 "sys/fs/cgroup/memory"
#define V2 "sys/fs/cgroup"

static char root[64];

static void put(const char *name, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static int set_up(void **state)
{
    (void)state;
    snprintf(root, sizeof root, "/tmp/recurd-test-XXXXXX");
    assert_non_null(mkdtemp(root));
    put("proc/meminfo", "MemTotal: 8 kB\nMemAvailable: 6 kB\n");
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    return remove_tree(root);
}

static void a_nested_version_1_group_has_the_tightest_limit_above_it(void **state)
{
    (void)state;
    put("proc/self/cgroup", "5:pids:/other\n4:memory:/jobs/a/b\n1:cpu,cpuacct:/jobs/a\n0::/\n");
    put(V1 "/memory.limit_in_bytes", "9223372036854771712\n");
    put(V1 "/other/memory.limit_in_bytes", "1\n");
    put(V1 "/jobs/a/b/memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(host_total_bytes(root), 8192);
    assert_int_equal(host_free_bytes(root), 6144);
    put(V1 "/jobs/memory.limit_in_bytes", "3000\n");
    assert_int_equal(host_free_bytes(root), 3000);
    put(V1 "/jobs/a/b/memory.limit_in_bytes", "2000\n");
    assert_int_equal(host_total_bytes(root), 2000);
    put(V2 "/cpu/jobs/a/cpu.cfs_quota_us", "50000\n");
    put(V2 "/cpu/jobs/a/cpu.cfs_period_us", "100000\n");
    assert_int_equal(host_processors(root), 1);
}

static void a_container_finds_its_group_below_the_one_that_is_mounted(void **state)
{
    (void)state;
    put("proc/self/cgroup", "4:memory:/docker/1f2e/inner\n");
    put(V1 "/memory.limit_in_bytes", "4000\n");
    assert_int_equal(host_free_bytes(root), 4000);
    put(V1 "/inner/memory.limit_in_bytes", "1000\n");
    assert_int_equal(host_free_bytes(root), 1000);
}

static void a_version_2_group_inherits_its_limit(void **state)
{
    (void)state;
    put("proc/self/cgroup", "0::/a/b\n");
    put(V2 "/a/b/memory.max", "max\n");
    put(V2 "/a/memory.max", "5000\n");
    assert_int_equal(host_free_bytes(root), 5000);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_nested_version_1_group_has_the_tightest_limit_above_it),
        TEST(a_container_finds_its_group_below_the_one_that_is_mounted),
        TEST(a_version_2_group_inherits_its_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
