/* The one list of cases, and the kernels that each is run on. */
#ifndef TESTS_KERNELS_CASES_H
#define TESTS_KERNELS_CASES_H

#include "kernels/advance.h"
#include "kernels/reference/synth.h"

enum case_types {
    F32 = 1 << RECURD_F32,
    F16 = 1 << RECURD_F16,
    BF16 = 1 << RECURD_BF16,
    HALVES = F16 | BF16,
    ANY_TYPE = F32 | HALVES
};

enum case_flag {
    /* Tensors */
    NARROW_GATES = 1 << 0, /* g, beta and the parameters have q's type rather than fp32 */
    NO_GATE = 1 << 1,
    NO_BETA = 1 << 2,
    NO_DT_BIAS = 1 << 3,
    STRIDED = 1 << 4,    /* gaps between tokens */
    UNALIGNED = 1 << 5,  /* odd gaps, and an odd first element */
    SPARE_ROWS = 1 << 6, /* the tensors go on past the last sequence */

    /* States */
    NO_INITIAL = 1 << 7,
    NO_FINAL = 1 << 8,
    IN_PLACE = 1 << 9,
    POOL = 1 << 10,       /* scattered slots with progress records, some slots unused */
    SLOT_TABLE = 1 << 11, /* ... that a table places */

    /* Launches */
    REPLAY = 1 << 12,      /* in a graph that last ran with other slots and lengths */
    REPEAT = 1 << 13,      /* 1,000 times on a GPU */
    FAR_OFFSETS = 1 << 14, /* slots and tokens lie past 2^31 elements; GPU only */

    /* What must hold besides the bounds */
    CORRECTS = 1 << 15,    /* a split needs h0 correction */
    WARMS_UP = 1 << 16,    /* a split of a chunked kernel uses warmup */
    CAREFUL = 1 << 17,     /* a chunked kernel takes its precise branch */
    NOT_CAREFUL = 1 << 18, /* ... or never does */
    FP32_STATE = 1 << 19,  /* a kernel without tensor cores keeps the state within fp32's bound */
    HARD = 1 << 20,        /* the bounds for hard inputs apply */

    BRIEF = 1 << 21, /* on the short list for sanitizers */

    CHUNK_STATES = 1 << 22,
    DETERMINISTIC =
        1 << 23 /* each sequence is also run alone and in pieces; needs POOL, IN_PLACE */
};

/* What a sequence of the batch is. */
enum case_role {
    ROLE_ORDINARY = '.',
    ROLE_PADDING = '-',      /* slot -1 */
    ROLE_PADDING_HIGH = '+', /* a slot past the last */
    ROLE_ALL_NAN = 'N',      /* every input is NaN */
    ROLE_ONE_NAN = 'n',      /* one element of the last token's v is */
    ROLE_OVERFLOW = 'x'      /* keys so long that the state overflows */
};

struct kernel_case {
    const char *name;
    const char *lengths;
    unsigned types;
    int32_t heads[2]; /* key and value */
    int32_t dims[2];  /* K and V; 128 if 0 */
    unsigned flags;
    const char *roles;          /* a case_role per sequence, repeated as needed */
    struct op_options options;  /* the scale is K^-1/2 if 0 */
    struct synth_recipe recipe; /* the name gives the seed */
};

struct case_family {
    const char *name;
    const char *behaviour;
    const struct kernel_case *cases;
    size_t count;
};

struct variant {
    const char *name;
    struct advance_choice choice;
};

enum {
    CASE_FAMILY_COUNT = 13,
    VARIANT_COUNT = 8
};

extern const struct case_family case_families[CASE_FAMILY_COUNT];
extern const struct variant variants[VARIANT_COUNT];

#endif
