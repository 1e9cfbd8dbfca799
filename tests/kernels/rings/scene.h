/*
 * A few sequences in slots with rings on the device under test, and the same sequences in float64.
 * A test creates a move, launches it as it likes, and has the reference follow. A wrong result
 * fails the test.
 */
#ifndef TESTS_KERNELS_RINGS_SCENE_H
#define TESTS_KERNELS_RINGS_SCENE_H

#include "kernels/reference/synth.h"
#include "tests/kernels/pool.h"
#include "tests/kernels/rig.h"

enum {
    SEQUENCES = 3,
    ROWS = SEQUENCES + 1,  /* the last is padding */
    SLOTS = SEQUENCES + 1, /* one is free, for a checkpoint */
    LONGEST = 70,
    LONGEST_DRAFT = 4
};

struct script {
    const char *name;
    struct op_shape shape;
    bool fused;
    recurd_dtype dtype; /* of every input; fp32 states are held to the bound of fp32 all the same */
    unsigned flags;     /* WINDOW_POOL makes it an engine's; it may add CHANNELS_FIRST */
    bool v_first;
};

struct scene {
    const struct script *script;
    struct rig rig;
    struct synth synth;
    recurd_dtype dtype;
    size_t state_elements;

    /* The device's buffer has the pool, and then an engine's rings. */
    struct pool pool;
    size_t ring_bytes, ring_offset, ring_stride, bytes;
    struct buffer memory;
    char *copy; /* of the buffer, as last fetched */

    int32_t slots[ROWS], free_slot;
    int32_t accepted[ROWS];
    bool has_drafts; /* without any, a step gets no `accepted` */
    uint8_t has_initial[ROWS];

    /* What float64 has for each sequence. */
    double *states;
    float *windows;
    int64_t positions[SEQUENCES];
    int roundings;      /* the most that a stored state can have had since it was last compared */
    bool has_prefilled; /* since then too, perhaps on tensor cores */
    uint64_t draws;
};

/* One advance's inputs, on the host and on the device. */
struct move {
    int32_t cu_seqlens[ROWS + 1];
    struct advance host, device;
    struct buffer inputs[OP_INPUT_COUNT], lengths, slots, accepted, has_initial, output;
};

/* cmocka's fixture: `*state` comes as a script, and becomes a scene. */
int scene_set_up(void **state);
int scene_tear_down(void **state);

bool scene_is_gpu(const struct scene *scene);
bool scene_is_engine(const struct scene *scene);

/* The script's next seeded number. */
int32_t scene_draw(struct scene *scene, int32_t least, int32_t most);

/* Creates the buffer, fills it, and returns its address on the device. */
void *scene_upload(struct scene *scene, struct buffer *buffer, const void *data, size_t bytes);

/* These fetch the device's whole buffer into `copy`. */
const char *scene_fetch_slot(struct scene *scene, size_t slot);
struct advance_progress scene_progress(struct scene *scene, size_t slot);

/* Fills a slot's state, window and ring with NaN. */
void scene_soil(struct scene *scene, int32_t slot);

/* Makes a sequence's state in float64 what its slot holds in the fetched copy. */
void scene_adopt_state(struct scene *scene, int32_t sequence);

/* The rings must be folded. The second looks at the copy that the first fetched. */
void scene_assert_slot_is_right(struct scene *scene, int32_t sequence);
void scene_assert_gaps_are_zero(const struct scene *scene);

/* The first row is the longest. If `spoiled` is not negative, that token's v holds a NaN. */
void move_create(struct move *move, struct scene *scene, int32_t shortest, int32_t longest,
                 int32_t spoiled);
void move_destroy(struct move *move, struct scene *scene);

/* Uploads the arrays that steer a move, or a fold. */
struct advance_states move_states(struct scene *scene, struct move *move);

/* Checks the outputs of all the tokens, and then takes in those that are kept (NULL for all). */
void move_follow(struct scene *scene, struct move *move, const int32_t *kept);

#endif
