/* The codec's description of each message, and the table of commands, made from schema.h. */
#include "protocol/wire/command.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): `fields` is a list of initialisers */
/* A message's fields are listed inside a function, since `self` must name its struct there. */
#define MESSAGE(name, fields)                                                                      \
    static const struct wire_field *name##_fields(void)                                            \
    {                                                                                              \
        typedef struct name self;                                                                  \
        static const struct wire_field all[] = {fields{0}};                                        \
        return all;                                                                                \
    }                                                                                              \
    const struct wire_type wire_##name = {WIRE_STRUCT, sizeof(struct name), name##_fields};
#define MUST(type, member) {#member, offsetof(self, member), &wire_##type, true, WIRE_ONE},
#define MAY(type, member) {#member, offsetof(self, member), &wire_##type, false, WIRE_ONE},
#define MUST_LIST(type, member) {#member, offsetof(self, member), &wire_##type, true, WIRE_LIST},
#define MAY_LIST(type, member) {#member, offsetof(self, member), &wire_##type, false, WIRE_LIST},
#define MUST_MAP(type, member) {#member, offsetof(self, member), &wire_##type, true, WIRE_MAP},
#define MAY_MAP(type, member) {#member, offsetof(self, member), &wire_##type, false, WIRE_MAP},
#include "protocol/wire/schema.h"
/* NOLINTEND(bugprone-macro-parentheses) */

static const struct wire_field *no_fields(void)
{
    static const struct wire_field none[] = {{0}};
    return none;
}

static const struct wire_type wire_nothing = {WIRE_STRUCT, 1, no_fields};

#define ROW(constant, name, right, request, reply) {#name, right, &wire_##request, &wire_##reply},
const struct command_spec command_table[COMMAND_COUNT] = {COMMANDS(ROW)};
