recurd_add_test(test_kernels TIMEOUT 1200
  SOURCES test_kernels.c cases.c compare.c expectation.c problem.c rig.c trial.c worker.c
  LIBRARIES recurd_kernels recurd_reference)
