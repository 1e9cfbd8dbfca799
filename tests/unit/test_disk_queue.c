#include "server/io/disk_queue.h"
#include "tests/support/testing.h"

#include <stdio.h>

/* Skips the test where the system has no asynchronous I/O. */
static FILE *write_digits(struct disk_queue *queue)
{
    char digits[] = "0123456789";
    FILE *file = tmpfile();
    assert_non_null(file);
    const bool started =
        disk_queue_start(queue, &(struct disk_request){fileno(file), true, digits, 10, 100});
    if (!queue->context) {
        fclose(file);
        skip_because("needs the kernel's asynchronous I/O");
    }
    assert_true(started);
    assert_int_equal(disk_queue_await(queue), 10);
    return file;
}

static void test_a_read_past_the_end_tells_how_much_it_got(void **state)
{
    (void)state;
    struct disk_queue queue = {0};
    FILE *file = write_digits(&queue);
    char got[16] = "";
    assert_true(disk_queue_start(
        &queue, &(struct disk_request){fileno(file), false, got, sizeof got - 1, 106}));
    assert_int_equal(disk_queue_await(&queue), 4);
    assert_string_equal(got, "6789");
    disk_queue_close(&queue);
    fclose(file);
}

static void test_a_refused_request_leaves_the_queue_empty(void **state)
{
    (void)state;
    struct disk_queue queue = {0};
    FILE *file = write_digits(&queue);
    char got[4] = "";
    assert_false(disk_queue_start(&queue, &(struct disk_request){-1, false, got, 1, 100}));
    assert_true(disk_queue_start(&queue, &(struct disk_request){fileno(file), false, got, 3, 101}));
    assert_int_equal(disk_queue_await(&queue), 3);
    assert_string_equal(got, "123");
    disk_queue_close(&queue);
    fclose(file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_read_past_the_end_tells_how_much_it_got),
        cmocka_unit_test(test_a_refused_request_leaves_the_queue_empty),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
