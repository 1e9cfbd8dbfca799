/* The one list of cases, and the operators and kernels that each is run on, in both layouts. */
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

enum case_ops {
    RULE = 1 << OP_GATED_DELTA_RULE,
    PRODUCT = 1 << OP_GATED_DELTA_PRODUCT,
    KDA = 1 << OP_KDA,
    SIMPLE_GLA = 1 << OP_SIMPLE_GLA,
    MAMBA2 = 1 << OP_MAMBA2,
    GLA = 1 << OP_GLA,
    RWKV6 = 1 << OP_RWKV6,
    RWKV7 = 1 << OP_RWKV7,
    DELTAS = RULE | PRODUCT | KDA,
    BY_CHANNEL = KDA | GLA | RWKV6 | RWKV7,
    ANY_OP = (1 << OP_KIND_COUNT) - 1
};

enum case_flag {
    /* Tensors */
    NARROW_GATES = 1 << 0, /* g, beta and the parameters have q's type rather than fp32 */
    WIDE = 1 << 1,         /* u is per sequence, and D per channel */
    SPARE_BYTES = 1 << 2,  /* the layer has some, and each token a row of them */
    NARROW_STATE = 1 << 3, /* bf16 */
    STRIDED = 1 << 4,      /* gaps between tokens */
    UNALIGNED = 1 << 5,    /* odd gaps, and an odd first element */
    SPARE_ROWS = 1 << 6,   /* the tensors go on past the last sequence */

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
    DETERMINISTIC = 1 << 23, /* sequences also run alone and in pieces; needs POOL, IN_PLACE */
    EVERY_CUT = 1 << 24,     /* likewise: sequence i is cut after token t if i has bit t */
    NO_ARRIVALS = 1 << 25,

    /* As engines keep things */
    HALF_STATE = 1 << 26,  /* fp16 */
    WINDOW_POOL = 1 << 27, /* windows of q's type in a padded pool of their own, and no arrivals */
    CHANNELS_FIRST = 1 << 28, /* ... as [channels, rows] */
    NO_LENGTHS = 1 << 29      /* one token each, without cu_seqlens */
};

/* What a sequence of the batch is. */
enum case_role {
    ROLE_ORDINARY = '.',
    ROLE_PADDING = '-',      /* slot -1 */
    ROLE_PADDING_HIGH = '+', /* a slot past the last */
    ROLE_NULL = '0',         /* the pool's null slot, 0 */
    ROLE_FRESH = 'f',        /* it has no initial state, and its slot holds NaN */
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
    const char *roles; /* a case_role per sequence, repeated as needed */
    unsigned ops;      /* 0 is ANY_OP */
    int32_t conv_width;
    const char *cuts; /* the lengths of pieces in which each sequence also runs, as for EVERY_CUT */
    const char *kept; /* a draft, and then a commit of this many tokens of each sequence */
    const char *accepted;    /* a draft with a slot for each token, after one that kept this many */
    const char *checkpoints; /* each sequence asks for one after this many tokens */

    /* Each operator takes those that it has. 0 is the default, but 2 for householders. */
    struct op_options options;
    struct synth_recipe recipe; /* the name gives the seed */
};

struct case_family {
    const char *name;
    const char *behaviour;
    const struct kernel_case *cases;
    size_t count;
};

/* A row is a name, types, lengths and head counts, and then whatever is not the default. */
#define CASE(name_, types_, lengths_, key_heads, value_heads, ...)                                 \
    {                                                                                              \
        .name = (name_), .types = (types_), .lengths = (lengths_),                                 \
        .heads = {(key_heads), (value_heads)}, __VA_ARGS__                                         \
    }

#define FAMILY(cases, behaviour)                                                                   \
    const struct case_family cases##_family = {#cases, behaviour, cases,                           \
                                               sizeof(cases) / sizeof(cases)[0]}

#define EVERYTHING_FUSED                                                                           \
    {                                                                                              \
        .qk_l2norm = true, .gate_in_kernel = true, .beta_sigmoid = true, .dt_softplus = true       \
    }
#define EVERY_EXTRA (1U << OP_KK | 1U << OP_KA | 1U << OP_SKIP | 1U << OP_Z)
#define SAME_BITS (DETERMINISTIC | POOL | IN_PLACE)

/* With so small a beta, a quarter of the initial state is still there after 32,768 tokens. */
#define LASTING(gates_)                                                                            \
    {                                                                                              \
        .gates = (gates_), .beta_scale = 0.01F, .state_scale = 0.2F                                \
    }

struct variant {
    const char *name;
    struct advance_choice choice;
};

enum {
    CASE_FAMILY_COUNT = 22,
    VARIANT_COUNT = 8
};

/* cases_operators.c: what only some operators have */
extern const struct case_family options_family, forms_family, hard_family;

/* cases_layer.c: the rest of a layer's state */
extern const struct case_family convolution_family, storage_family, drafts_family;

/* cases_engine.c: an engine's own pool */
extern const struct case_family narrow_states_family, windows_family, fresh_family,
    checkpoints_family, speculation_family;

extern const struct case_family *const case_families[CASE_FAMILY_COUNT];
extern const struct variant variants[VARIANT_COUNT];

#endif
