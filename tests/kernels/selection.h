/* The environment variables that choose which cases run. test_kernels.c lists them. */
#ifndef TESTS_KERNELS_SELECTION_H
#define TESTS_KERNELS_SELECTION_H

#include <stdbool.h>

bool is_set(const char *variable);

/* Whether it has no patterns, or `name` matches one, with `margin` added at both of its ends. */
bool is_selected(const char *variable, const char *name, const char *margin);

#endif
