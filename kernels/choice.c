#include "kernels/choice.h"

#include <string.h>

static recurd_status read_split(const char *name, enum advance_split *split, struct error *error)
{
    static const char *const names[] = {
        [ADVANCE_SPLIT_AUTO] = "auto", [ADVANCE_SPLIT_OFF] = "off", [ADVANCE_SPLIT_ON] = "on"};
    for (*split = ADVANCE_SPLIT_AUTO; *split <= ADVANCE_SPLIT_ON; ++*split)
        if (!name || strcmp(name, names[*split]) == 0)
            return RECURD_OK;
    return error_set(error, RECURD_INVALID,
                     "context_parallel is \"%.64s\", but must be auto, on or off", name);
}

static recurd_status read_kernel(const char *name, enum advance_kernel *kernel, struct error *error)
{
    for (*kernel = ADVANCE_KERNEL_AUTO; *kernel < ADVANCE_KERNEL_COUNT; ++*kernel)
        if (!name || strcmp(name, advance_kernel_name(*kernel)) == 0)
            return RECURD_OK;
    error_set(error, RECURD_INVALID, "there is no kernel \"%.64s\"", name);
    for (size_t i = 0; i < ADVANCE_KERNEL_COUNT; i++)
        error_offer(error, i, advance_kernel_name((enum advance_kernel)i));
    return RECURD_INVALID;
}

recurd_status choice_read(const char *kernel, const char *context_parallel,
                          struct advance_choice *choice, struct error *error)
{
    if (read_split(context_parallel, &choice->split, error))
        return error->status;
    return read_kernel(kernel, &choice->kernel, error);
}

recurd_status choice_check_model(const struct advance_choice *choice, struct error *error)
{
    if (choice->deterministic &&
        (choice->kernel != ADVANCE_KERNEL_AUTO || choice->split == ADVANCE_SPLIT_ON))
        return error_set(error, RECURD_INVALID,
                         "the model is deterministic, so neither a kernel nor context parallelism "
                         "can be forced");
    return RECURD_OK;
}
