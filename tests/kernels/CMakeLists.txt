add_library(recurd_test_trials STATIC compare.c expectation.c pieces.c pool.c problem.c rig.c selection.c
            trial.c)
target_link_libraries(recurd_test_trials PUBLIC recurd_kernels recurd_reference)

recurd_add_test(test_kernels TIMEOUT 1200 SOURCES test_kernels.c cases.c cases_engine.c cases_layer.c cases_operators.c
                worker.c
                LIBRARIES recurd_test_trials)
set_tests_properties(test_kernels PROPERTIES COST 1000) # the longest test starts first
if(RECURD_EMULATOR)
  set_tests_properties(test_kernels PROPERTIES ENVIRONMENT RECURD_EMULATOR_RACES=1)
endif()
recurd_add_test(test_gradients TIMEOUT 1200 SOURCES test_gradients.c gradient_trial.c cases.c cases_engine.c
                cases_layer.c cases_operators.c
                LIBRARIES recurd_test_trials recurd_backward)
if(RECURD_EMULATOR)
  set_tests_properties(test_gradients PROPERTIES ENVIRONMENT
                       "RECURD_EMULATOR_CARD=hopper;RECURD_TEST_KERNELS=recurrent,portable+cp,hopper")
endif()
recurd_add_test(test_ops SOURCES test_ops.c LIBRARIES recurd_test_trials librecurd)
recurd_add_test(test_rings SOURCES rings/test_rings.c rings/scene.c LIBRARIES recurd_test_trials)
recurd_add_test(test_reference SOURCES test_reference.c LIBRARIES recurd_reference)
