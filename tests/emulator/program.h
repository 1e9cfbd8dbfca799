/*
 * A kernel, decoded from its PTX, with the functions that it calls inlined.
 *
 * Every operand is a *row*: 32 bits for each lane of a warp. A 64-bit value takes two rows in
 * succession. Constants and special registers are rows too, filled in before a block starts.
 */
#ifndef TESTS_EMULATOR_PROGRAM_H
#define TESTS_EMULATOR_PROGRAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LANES = 32,
    MAX_OPERANDS = 16,
    MAX_ADDRESSES = 3,
    MAX_PARAMETERS = 32,
    SHARED_START = 1024 /* so that a null address faults */
};

/* A generic address names its window in bits that no host address has, so the host cannot use it.
 */
#define WINDOW_MASK (7ULL << 52)
#define DEVICE_WINDOW (1ULL << 52)
#define SHARED_WINDOW (2ULL << 52)
#define LOCAL_WINDOW (3ULL << 52)
#define PARAMETER_WINDOW (4ULL << 52)

enum fixed_row {
    ROW_ZERO = 0,
    ROW_DISCARD = 2,
    ROW_DYNAMIC_SHARED = 4,
    ROW_TID = 6,
    ROW_NTID = ROW_TID + 3,
    ROW_CTAID = ROW_NTID + 3,
    ROW_NCTAID = ROW_CTAID + 3,
    ROW_LANE = ROW_NCTAID + 3,
    ROW_LOWER_LANES,
    FIXED_ROWS
};

enum flow {
    FLOW_NEXT,
    FLOW_MEMBERS, /* waits for the lanes that its last operand names */
    FLOW_WARP,    /* waits for all lanes */
    FLOW_BRANCH,
    FLOW_EXIT
};

enum space {
    SPACE_GENERIC,
    SPACE_GLOBAL,
    SPACE_SHARED
};

/* A place in the CUDA source. */
struct origin {
    int file, line, column;
    int caller; /* the origin at which this one was inlined, or -1 */
};

struct warp;
struct instruction;
typedef void handler(struct warp *warp, const struct instruction *in);

struct instruction {
    handler *run;
    enum flow flow;
    int guard;     /* a predicate's row, or 0 */
    uint16_t mode; /* MXCSR bits for its rounding and flushing */
    bool negated;  /* the guard is */
    bool saturates;
    bool wide; /* the first operand is a 64-bit register */
    uint8_t space, vector, count;
    int operands[MAX_OPERANDS]; /* vectors are spread out; an address is its base */
    int second;                 /* the result after a "|" */
    int offsets[MAX_ADDRESSES];
    int *sums; /* wgmma's accumulators, which are not among the operands */
    int sum_count;
    int target;
    int origin;
    const char *text;
};

struct constant {
    int row;
    uint64_t value;
};

struct program {
    const char *name;
    char *const *files;
    struct instruction *code;
    struct constant *constants;
    struct origin *origins;
    int length, constant_count, origin_count, rows;
    struct {
        size_t offset, bytes;
    } parameters[MAX_PARAMETERS];
    int parameter_count;
    size_t parameter_bytes, local_bytes;
    size_t shared_end; /* of the static variables; dynamic memory starts here */
    unsigned max_threads, min_blocks;
};

/* What a file of PTX declares. Both it and its programs point into the text, and live for good. */
struct module;
struct module *module_scan(const char *text);
struct program *module_load(const struct module *module, const char *kernel);

/* Sets all that follows from an opcode, once the operands are in place. False if it is unknown. */
bool decode(struct instruction *in, const char *opcode);
void decode_define(const char *opcode, enum flow flow, handler *run);

/* Prints it to stderr, with the lines of source that it comes from. */
void instruction_print(const struct program *program, const struct instruction *in);

/* Prints the message and aborts. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Makes room for element number `count` of an array that has only ever grown through this. */
void *grow(void *array, int count, size_t element_bytes);
#define APPEND(array, count) ((array) = grow(array, count, sizeof *(array)), &(array)[(count)++])

#endif
