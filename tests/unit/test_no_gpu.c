/* Which failures to find a GPU let "auto" take the CPU. */
#include "kernels/no_gpu.h"
#include "tests/support/testing.h"

static void assert_explained(struct no_gpu found, recurd_status status, const char *cause)
{
    struct error error;
    found.runtime_version = 13000;
    assert_int_equal(no_gpu_explain(&found, &error), status);
    assert_contains(error.message, cause);
}

static void a_machine_without_a_gpu_may_use_the_cpu(void **state)
{
    (void)state;
    assert_explained((struct no_gpu){.failure = "insufficient"}, RECURD_NOT_FOUND,
                     "no NVIDIA driver");
    assert_explained((struct no_gpu){.driver_version = 13010}, RECURD_NOT_FOUND, "no NVIDIA GPU");
}

static void gpus_may_be_hidden_on_purpose(void **state)
{
    (void)state;
    assert_explained((struct no_gpu){13000, .has_device_files = true, .visible_devices = ""},
                     RECURD_NOT_FOUND, "hides");
    assert_explained((struct no_gpu){12040, .failure = "insufficient", .visible_devices = "-1"},
                     RECURD_NOT_FOUND, "hides");
}

static void a_driver_that_is_too_old_is_an_error(void **state)
{
    (void)state;
    assert_explained((struct no_gpu){12040, .failure = "insufficient", .has_device_files = true},
                     RECURD_DEVICE, "supports CUDA 12.4, but this build needs CUDA 13");
}

static void a_gpu_that_cannot_be_reached_is_an_error(void **state)
{
    (void)state;
    assert_explained((struct no_gpu){.has_device_files = true}, RECURD_DEVICE, "libcuda.so.1");
    assert_explained((struct no_gpu){13000, .failure = "version mismatch"}, RECURD_DEVICE,
                     "version mismatch");
    assert_explained((struct no_gpu){13000, .has_device_files = true}, RECURD_DEVICE,
                     "/dev/nvidia");
    assert_explained((struct no_gpu){13000, .has_device_files = true, .visible_devices = "7"},
                     RECURD_DEVICE, "\"7\", which names none");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_machine_without_a_gpu_may_use_the_cpu),
        cmocka_unit_test(gpus_may_be_hidden_on_purpose),
        cmocka_unit_test(a_driver_that_is_too_old_is_an_error),
        cmocka_unit_test(a_gpu_that_cannot_be_reached_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
