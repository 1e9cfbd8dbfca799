/* What libFuzzer calls in each target. A target aborts if a property does not hold. */
#ifndef TESTS_FUZZ_FUZZ_H
#define TESTS_FUZZ_FUZZ_H

#include "protocol/base/error.h"

#include <assert.h>
#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

/* Whether a call succeeded. One that failed must have said why. */
static inline int fuzz_passed(recurd_status status, const struct error *error)
{
    assert(status == RECURD_OK || (error->status == status && error->message[0]));
    return status == RECURD_OK;
}

#endif
