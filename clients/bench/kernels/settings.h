/* The flags of `recurd-bench kernels`, and the list of cases that follows from them. */
#ifndef CLIENTS_BENCH_KERNELS_SETTINGS_H
#define CLIENTS_BENCH_KERNELS_SETTINGS_H

#include "clients/bench/harness/subcommand.h"
#include "clients/bench/kernels/case_file.h"

enum defer_mode {
    DEFER_OFF,  /* a decode's slots have no rings */
    DEFER_AUTO, /* they have, and large batches use them */
    DEFER_ON
};

struct kernel_settings {
    struct options options;

    /* What becomes the list. */
    const char *file;
    const char *lengths;
    bool decode;
    struct counts batches;
    unsigned operators;    /* 1 << op_kind */
    struct case_list list; /* prefills first */

    const char *device;
    struct advance_choice choice;
    enum defer_mode defer;
    double forgetting; /* the share of value heads whose gate is not 0 */
    bool l2norm;
    int32_t drafts;  /* 0, or the tokens that a decode drafts and commits in place of a step */
    int32_t samples; /* 0 leaves it to the time that a run takes */
    int32_t check_heads;

    double tflops; /* 0 if no floors are wanted */
    const char *dump_folder;
    bool stages;
    bool list_only;
};

extern const struct flag kernel_flags[];

/* Makes the list. Fails if flags contradict each other, or if a case is not valid. */
recurd_status kernel_settings_prepare(void *context, struct error *error);
void kernel_settings_release(void *settings);

#endif
