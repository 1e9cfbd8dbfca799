/*
 * recurd-faulty is the daemon on a CPU device that a test can hold up or break. The two share this
 * struct, through the file that FAULTS_VARIABLE names.
 */
#ifndef TESTS_OPERATIONS_FAULTS_H
#define TESTS_OPERATIONS_FAULTS_H

#include <stdint.h>

#define FAULTS_VARIABLE "RECURD_TEST_FAULTS"

enum fault {
    FAULT_NONE,
    FAULT_LAUNCHES, /* launches fail, but the device lives */
    FAULT_LOST      /* so does every event, as in a CUDA context after a fault */
};

struct faults {
    _Atomic uint32_t launches;  /* queued so far */
    _Atomic uint32_t permitted; /* a launch past this many waits in its stream */
    _Atomic int fault;
};

#endif
