/* A choice of kernel and split, as callers spell it. */
#ifndef KERNELS_CHOICE_H
#define KERNELS_CHOICE_H

#include "kernels/advance.h"

/* NULL means "auto" for either. The choice's other fields are left alone. */
recurd_status choice_read(const char *kernel, const char *context_parallel,
                          struct advance_choice *choice, struct error *error);

/* A deterministic model's kernel depends on nothing but the tokens, so none can be forced on it. */
recurd_status choice_check_model(const struct advance_choice *choice, struct error *error);

#endif
