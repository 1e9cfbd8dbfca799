/* The command line of `recurd-bench kernels`. */
#ifndef CLIENTS_BENCH_KERNELS_SETTINGS_H
#define CLIENTS_BENCH_KERNELS_SETTINGS_H

#include "clients/bench/kernels/case_file.h"
#include "kernels/advance.h"

/* Strings point into argv. */
struct kernel_settings {
    struct case_list list; /* prefills first; the caller frees it, after a failure too */
    const char *device;
    struct advance_choice choice;
    recurd_dtype dtype;
    double forgetting; /* the share of value heads whose gate is not 0 */
    double tflops;     /* 0 if no floors are wanted */
    bool l2norm;
    bool rings;     /* a decode's slots have them, where the device can defer its writes */
    int32_t drafts; /* 0, or the tokens that a decode drafts and commits in place of a step */
    int32_t seed;
    int32_t samples; /* 0 leaves it to the time that a run takes */
    int32_t check_heads;
    const char *dump_folder;
    bool stages;
    bool json;
    bool list_only;
    bool help;
};

extern const char kernel_settings_help[];

recurd_status kernel_settings_parse(int argc, char **argv, struct kernel_settings *settings,
                                    struct error *error);

#endif
