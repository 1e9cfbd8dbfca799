recurd_add_test(test_cpu SOURCES test_cpu.c LIBRARIES recurd_kernels recurd_reference)
recurd_add_test(test_device SOURCES test_device.c LIBRARIES recurd_kernels)
recurd_add_test(test_dtype SOURCES test_dtype.c LIBRARIES recurd_descriptors)
