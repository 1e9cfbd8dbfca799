recurd_add_test(test_s3 SOURCES test_s3.c script.c LIBRARIES recurd_store)
recurd_add_test(test_keys SOURCES test_keys.c script.c LIBRARIES recurd_store)
recurd_add_test(test_sharing SOURCES memory_s3.c test_sharing.c LIBRARIES recurd_store recurd_reference deps::jansson)
