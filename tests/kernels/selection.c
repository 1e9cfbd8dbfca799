#include "tests/kernels/selection.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value && strcmp(value, "0") != 0;
}

bool is_selected(const char *variable, const char *name, const char *margin)
{
    const char *list = getenv(variable);
    if (!list || !*list)
        return true;
    while (*list) {
        const size_t length = strcspn(list, ", ");
        char pattern[128];
        snprintf(pattern, sizeof pattern, "%s%.*s%s", margin, (int)length, list, margin);
        if (length > 0 && fnmatch(pattern, name, FNM_CASEFOLD) == 0)
            return true;
        list += length + (list[length] != '\0');
    }
    return false;
}
