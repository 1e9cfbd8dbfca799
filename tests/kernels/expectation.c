#include "tests/kernels/expectation.h"

#include <stdlib.h>
#include <string.h>

enum {
    PREFILL_TOKENS = 1000, /* surely worth a chunked kernel, and long enough to cut */
    LONG_TOKENS = 16384    /* surely worth cutting, with the few heads that such cases have */
};

bool expectation_is_chunked(enum advance_kernel kernel)
{
    return kernel == ADVANCE_KERNEL_PORTABLE || kernel == ADVANCE_KERNEL_HOPPER;
}

static bool suits_portable(const struct op_shape *shape)
{
    return shape->key_dim <= 128 || (shape->kind != OP_KDA && shape->kind != OP_RWKV7);
}

static bool suits_hopper(const struct problem *problem)
{
    const struct op_shape *shape = &problem->advance.shape;
    const struct op_descriptor *op = op_describe(shape->kind);
    const char *small = getenv("RECURD_TEST_SMALL_GPU");
    if ((small && strcmp(small, "1") == 0) || (shape->key_dim | shape->value_dim) % 8 ||
        problem->advance.options.householders > 1 ||
        (op->channel_gates && problem->dtype != RECURD_BF16))
        return false;
    if (shape->key_dim <= 64)
        return op->rank_two || (op->channel_gates && !op->delta);
    return shape->key_dim <= 128 && !op->rank_two;
}

static bool takes(const struct device_info *device, const struct problem *problem,
                  enum advance_kernel kernel)
{
    if (problem->accepted && expectation_is_chunked(kernel))
        return false;
    switch (kernel) {
    case ADVANCE_KERNEL_CPU:
        return device->kind == DEVICE_CPU;
    case ADVANCE_KERNEL_RECURRENT:
        return device->kind == DEVICE_CUDA;
    case ADVANCE_KERNEL_PORTABLE:
        return device->compute_capability >= 80 && problem->dtype != RECURD_F32 &&
               suits_portable(&problem->advance.shape);
    case ADVANCE_KERNEL_HOPPER:
        return device->compute_capability == 90 && problem->dtype != RECURD_F32 &&
               suits_hopper(problem) && !problem_has(problem, UNALIGNED);
    default:
        return true;
    }
}

bool expectation_must_plan(const struct device_info *device, const struct problem *problem,
                           struct advance_choice choice)
{
    return takes(device, problem, choice.kernel) &&
           (choice.split != ADVANCE_SPLIT_ON || problem->lengths.longest >= PREFILL_TOKENS);
}

/* ADVANCE_KERNEL_AUTO where the choice is a matter of tuning. */
static enum advance_kernel best_kernel(const struct device_info *device,
                                       const struct problem *problem)
{
    if (device->kind == DEVICE_CPU)
        return ADVANCE_KERNEL_CPU;
    if (problem->lengths.longest == 1 || !takes(device, problem, ADVANCE_KERNEL_PORTABLE))
        return ADVANCE_KERNEL_RECURRENT;
    if (problem->lengths.longest < PREFILL_TOKENS)
        return ADVANCE_KERNEL_AUTO;
    return takes(device, problem, ADVANCE_KERNEL_HOPPER) ? ADVANCE_KERNEL_HOPPER
                                                         : ADVANCE_KERNEL_PORTABLE;
}

const char *expectation_plan_fault(const struct device_info *device, const struct problem *problem,
                                   struct advance_choice choice, const struct advance_plan *plan)
{
    const bool forced = choice.kernel != ADVANCE_KERNEL_AUTO;
    const enum advance_kernel kernel = forced ? choice.kernel : best_kernel(device, problem);
    const int32_t longest = problem->lengths.longest;
    if (kernel != ADVANCE_KERNEL_AUTO && plan->kernel != kernel)
        return "wrong kernel";
    if (forced && expectation_is_chunked(kernel) && plan->recurrent_below > 1)
        return "leaves short sequences to another kernel";
    if (plan->context_parallel)
        return choice.split == ADVANCE_SPLIT_OFF || choice.deterministic
                   ? "split against the choice"
                   : NULL;
    if (choice.split == ADVANCE_SPLIT_ON && longest >= PREFILL_TOKENS)
        return "not split";
    if (!forced && device->kind == DEVICE_CUDA && longest >= LONG_TOKENS)
        return "not split";
    return NULL;
}

static bool has_steep_channels(const struct problem *problem)
{
    const char *gates = problem->source->recipe.gates;
    return op_describe(problem->advance.shape.kind)->channel_gates && gates &&
           strchr(gates, SYNTH_GATE_AT_ONCE);
}

const char *expectation_profile_fault(const struct problem *problem,
                                      const struct advance_plan *plan,
                                      const struct advance_profile *profile)
{
    const bool chunked = expectation_is_chunked(plan->kernel);
    if (!plan->context_parallel && profile->warmed_up + profile->corrected > 0)
        return "segments without a split";
    if (problem->dtype == RECURD_F32 && profile->warmed_up > 0)
        return "warmup in fp32";
    if (plan->context_parallel && problem_has(problem, CORRECTS) && profile->corrected == 0)
        return "no correction";
    if (plan->context_parallel && chunked && problem_has(problem, WARMS_UP) &&
        profile->warmed_up == 0)
        return "no warmup";
    /* Keys of a rank above 1 cancel within 64 tokens, but hardly within blocks of 16. */
    const bool takes_64 = plan->kernel == ADVANCE_KERNEL_HOPPER &&
                          !op_describe(problem->advance.shape.kind)->channel_gates;
    const bool notices = takes_64 || (chunked && problem->source->recipe.key_rank <= 1);
    if (notices && problem_has(problem, CAREFUL) && profile->careful_chunks == 0)
        return "no careful chunk";
    if (problem_has(problem, NOT_CAREFUL) && !has_steep_channels(problem) &&
        profile->careful_chunks > 0)
        return "needlessly careful";
    return NULL;
}
