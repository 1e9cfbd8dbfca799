add_executable(recurd-faulty ../../server/main.c ../../server/preflight.c faulty_device.c)
target_link_libraries(recurd-faulty PRIVATE recurd_server)
target_link_options(recurd-faulty PRIVATE LINKER:--wrap=device_open)
install(TARGETS recurd-faulty COMPONENT tests EXCLUDE_FROM_ALL)

recurd_add_test(test_access SOURCES test_access.c LIBRARIES recurd_test_callers recurd_server)
recurd_add_test(test_overload ALONE SOURCES test_overload.c LIBRARIES recurd_test_callers)
add_dependencies(test_overload recurd-faulty)
