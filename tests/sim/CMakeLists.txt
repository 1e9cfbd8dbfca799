add_library(recurd_machine STATIC bucket.c drive.c machine.c plain.c)
target_link_libraries(recurd_machine PUBLIC recurd_cache recurd_reference)

recurd_add_test(test_sim SOURCES actions.c oracle.c pages.c recount.c restarts.c rows.c sim.c test_sim.c
                LIBRARIES recurd_machine)
recurd_add_test(test_fleet SOURCES rig.c test_fleet.c LIBRARIES recurd_machine)
recurd_add_test(test_policies SOURCES rig.c test_policies.c LIBRARIES recurd_machine)
