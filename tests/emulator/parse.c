/* Reads PTX: first what a module declares, and then, when it is needed, one kernel. */
#include "tests/emulator/allocations.h"
#include "tests/emulator/program.h"
#include "tests/emulator/tokens.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_FILES = 256,
    MAX_CALL_DEPTH = 16
};

struct symbol {
    struct token name;
    enum {
        REGISTER,
        REGISTERS, /* as in %r<100> */
        ADDRESS,
        SHARED, /* gets its address when a kernel first uses it */
        DYNAMIC_SHARED,
        FUNCTION
    } kind;
    uint64_t value; /* a row or an address */
    size_t element_bytes, bytes, alignment;
    const char *signature;
};

struct module {
    struct symbol *symbols;
    int symbol_count;
    char *files[MAX_FILES];
};

/* A label, or a branch to one. */
struct mark {
    struct token name;
    int index;
    int depth; /* of the braces around it, in its function */
};

struct parser {
    struct program *program;
    struct symbol *symbols; /* the innermost scope is last */
    int symbol_count;
    int depth;
};

static const struct {
    const char *name;
    int row;
} special_registers[] = {
#define AXES(name, row)                                                                            \
    {name ".x", row}, {name ".y", (row) + 1},                                                      \
    {                                                                                              \
        name ".z", (row) + 2                                                                       \
    }
    AXES("%tid", ROW_TID),       AXES("%ntid", ROW_NTID), AXES("%ctaid", ROW_CTAID),
    AXES("%nctaid", ROW_NCTAID), {"%laneid", ROW_LANE},   {"%lanemask_lt", ROW_LOWER_LANES},
    {"_", ROW_DISCARD},
};

/* Reads a declaration from after its state space, as in ".align 8 .b8 name[560]". */
static struct symbol read_variable(const char **at)
{
    struct symbol symbol = {.kind = ADDRESS, .element_bytes = 1};
    while (*(symbol.name = token_next(at)).text == '.') {
        if (token_is(symbol.name, ".align"))
            symbol.alignment = token_number(at);
        else if (isdigit(symbol.name.text[symbol.name.length - 1]))
            symbol.element_bytes = strtoul(strpbrk(symbol.name.text, "0123456789"), NULL, 10) / 8 *
                                   (symbol.name.text[symbol.name.length - 2] == 'x' ? 2 : 1);
    }
    symbol.bytes = symbol.element_bytes;
    if (token_accept(at, "[")) {
        symbol.bytes *= token_is_number(token_peek(*at)) ? token_number(at) : 0;
        token_expect(at, "]");
    }
    if (symbol.alignment < symbol.element_bytes)
        symbol.alignment = symbol.element_bytes;
    return symbol;
}

static size_t place(size_t *used, const struct symbol *symbol)
{
    const size_t offset = (*used + symbol->alignment - 1) & -symbol->alignment;
    *used = offset + symbol->bytes;
    return offset;
}

static struct symbol read_shared(const char **at)
{
    struct symbol symbol = read_variable(at);
    symbol.kind = symbol.bytes ? SHARED : DYNAMIC_SHARED;
    return symbol;
}

static struct symbol read_global(const char **at)
{
    struct symbol symbol = read_variable(at);
    symbol.value = allocation_create(symbol.bytes, 0);
    if (token_accept(at, "=")) {
        char *element = allocation_on_host(symbol.value);
        token_accept(at, "{");
        do {
            const uint64_t value = token_number(at);
            element = mempcpy(element, &value, symbol.element_bytes);
        } while (token_accept(at, ","));
    }
    return symbol;
}

/* Leaves the cursor after the body. A mere prototype gets no name. */
static struct symbol skip_function(const char **at)
{
    struct symbol symbol = {.kind = FUNCTION, .signature = *at};
    if (token_accept(at, "("))
        *at = strchr(*at, ')') + 1;
    const struct token name = token_next(at);
    *at = strpbrk(*at, "{;");
    if (**at == '{')
        symbol.name = name;
    for (int depth = 0; **at != ';' && (depth += **at == '{' ? 1 : -1) > 0;)
        *at = strpbrk(*at + 1, "{}");
    ++*at;
    return symbol;
}

struct module *module_scan(const char *text)
{
    struct module *module = calloc(1, sizeof *module);
    while (token_peek(text).length) {
        const struct token word = token_next(&text);
        if (token_is(word, ".entry") || token_is(word, ".func")) {
            *APPEND(module->symbols, module->symbol_count) = skip_function(&text);
        } else if (token_is(word, ".shared")) {
            *APPEND(module->symbols, module->symbol_count) = read_shared(&text);
        } else if (token_is(word, ".global") || token_is(word, ".const")) {
            *APPEND(module->symbols, module->symbol_count) = read_global(&text);
        } else if (token_is(word, ".file")) {
            const uint64_t number = token_number(&text) % MAX_FILES;
            const struct token path = token_next(&text);
            module->files[number] = strndup(path.text + 1, path.length - 2);
        }
    }
    return module;
}

static void declare(struct parser *parser, struct symbol symbol)
{
    *APPEND(parser->symbols, parser->symbol_count) = symbol;
}

static struct symbol *look_up(const struct parser *parser, struct token name)
{
    struct token stem = name;
    while (isdigit(stem.text[stem.length - 1]))
        stem.length--;
    for (int i = parser->symbol_count - 1; i >= 0; i--) {
        struct symbol *symbol = &parser->symbols[i];
        if (symbol->kind == REGISTERS
                ? stem.length < name.length && token_equals(symbol->name, stem)
                : token_equals(symbol->name, name))
            return symbol;
    }
    token_refuse(name, "name");
}

static void read_registers(struct parser *parser, const char **at)
{
    for (struct symbol symbol = read_variable(at);; symbol.name = token_next(at)) {
        int count = 1;
        symbol.kind = token_accept(at, "<") ? REGISTERS : REGISTER;
        if (symbol.kind == REGISTERS) {
            count = (int)token_number(at);
            token_expect(at, ">");
        }
        symbol.value = parser->program->rows;
        parser->program->rows += count * (symbol.element_bytes == 8 ? 2 : 1);
        declare(parser, symbol);
        if (!token_accept(at, ","))
            return;
    }
}

static int constant_row(struct program *program, uint64_t value)
{
    for (int i = 0; i < program->constant_count; i++)
        if (program->constants[i].value == value)
            return program->constants[i].row;
    *APPEND(program->constants, program->constant_count) = (struct constant){program->rows, value};
    return (program->rows += 2) - 2;
}

static int read_row(struct parser *parser, const char **at, bool *wide)
{
    struct program *program = parser->program;
    if (token_is_number(token_peek(*at)))
        return constant_row(program, token_number(at));
    const struct token name = token_next(at);
    if (token_is(name, "WARP_SZ"))
        return constant_row(program, LANES);
    for (size_t i = 0; i < sizeof special_registers / sizeof *special_registers; i++)
        if (token_is(name, special_registers[i].name))
            return special_registers[i].row;

    struct symbol *symbol = look_up(parser, name);
    if (symbol->kind == FUNCTION)
        token_refuse(name, "function pointer");
    if (symbol->kind == DYNAMIC_SHARED)
        return ROW_DYNAMIC_SHARED;
    if (symbol->kind == SHARED && !symbol->value)
        symbol->value = place(&program->shared_end, symbol);
    if (symbol->kind == SHARED || symbol->kind == ADDRESS)
        return constant_row(program, symbol->value);
    const long index =
        symbol->kind == REGISTERS ? strtol(name.text + symbol->name.length, NULL, 10) : 0;
    if (wide)
        *wide = symbol->element_bytes == 8;
    return (int)(symbol->value + index * (symbol->element_bytes == 8 ? 2 : 1));
}

/* Returns a suffix that tells the moves which pack or unpack a vector from the plain one. */
static const char *read_operands(struct parser *parser, const char **at, struct instruction *in)
{
    const char *form = "";
    int addresses = 0;
    for (bool more = !token_is(token_peek(*at), ";"); more; more = token_accept(at, ",")) {
        if (token_accept(at, "{"))
            form = in->count ? ".pack" : ".unpack";
        const bool is_address = token_accept(at, "[");
        if (in->count == MAX_OPERANDS || (is_address && addresses == MAX_ADDRESSES))
            token_refuse(token_peek(*at), "operand");
        in->operands[in->count] = read_row(parser, at, in->count ? NULL : &in->wide);
        in->count++;
        if (is_address)
            in->offsets[addresses++] = token_accept(at, "+") ? (int)token_number(at) : 0;
        if (token_accept(at, "|"))
            in->second = read_row(parser, at, NULL);
        token_accept(at, "}");
        token_accept(at, "]"); /* of a tensor copy, this follows the coordinates */
    }
    return form;
}

static void read_sums(struct parser *parser, const char **at, struct instruction *in)
{
    token_expect(at, "{");
    do
        *APPEND(in->sums, in->sum_count) = read_row(parser, at, NULL);
    while (token_accept(at, ","));
    token_expect(at, "}");
    token_expect(at, ",");
}

static void read_origin(struct program *program, const char **at)
{
    struct origin places[2] = {0};
    for (int i = 0; i < 2; i++) {
        places[i].file = (int)(token_number(at) % MAX_FILES);
        places[i].line = (int)token_number(at);
        places[i].column = (int)token_number(at);
        if (!token_accept(at, ","))
            break;
        while (!token_is(token_next(at), "inlined_at"))
            continue;
    }
    int caller = places[1].line ? program->origin_count - 1 : -1;
    while (caller >= 0 &&
           memcmp(&program->origins[caller], &places[1], offsetof(struct origin, caller)) != 0)
        caller--;
    places[0].caller = caller;
    *APPEND(program->origins, program->origin_count) = places[0];
}

static struct instruction *emit(struct program *program, const char *text, enum flow flow)
{
    struct instruction *in = APPEND(program->code, program->length);
    *in = (struct instruction){
        .flow = flow, .second = ROW_DISCARD, .origin = program->origin_count - 1, .text = text};
    return in;
}

static void read_body(struct parser *parser, const char **at);

/* Gives each formal parameter in one list the address of the caller's variable. */
static void bind(struct parser *parser, const char **formals, const char **actuals)
{
    if (!token_accept(actuals, "("))
        return;
    token_accept(formals, "(");
    while (token_accept(formals, ".param")) {
        struct symbol formal = read_variable(formals);
        formal.value = look_up(parser, token_next(actuals))->value;
        declare(parser, formal);
        token_accept(formals, ",");
        token_accept(actuals, ",");
    }
    token_accept(formals, ")");
    token_expect(actuals, ")");
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the calls are nested */
static void inline_call(struct parser *parser, const char **at)
{
    const int scope = parser->symbol_count;
    const char *results = *at;
    if (token_accept(at, "("))
        *at = strchr(strchr(*at, ')'), ',') + 1;
    const struct token name = token_next(at);
    token_accept(at, ",");
    if (token_is(name, "vprintf") || token_is(name, "__assertfail")) {
        struct instruction *in = emit(parser->program, name.text, FLOW_NEXT);
        for (; !token_is(token_next(at), ")"); in->count++)
            in->operands[in->count] = read_row(parser, at, NULL);
        decode(in, token_is(name, "vprintf") ? "vprintf" : "trap");
        return;
    }
    const char *callee = look_up(parser, name)->signature;
    if (!callee || ++parser->depth > MAX_CALL_DEPTH)
        token_refuse(name, "indirect or recursive call");
    bind(parser, &callee, &results);
    token_next(&callee);
    bind(parser, &callee, at);
    callee = strchr(callee, '{');
    read_body(parser, &callee);
    parser->depth--;
    parser->symbol_count = scope;
}

/* Returns the label that it branches to, if any; a return goes to the label "ret". */
/* NOLINTNEXTLINE(misc-no-recursion) */
static struct token read_instruction(struct parser *parser, const char **at)
{
    struct instruction *in = emit(parser->program, token_peek(*at).text, FLOW_BRANCH);
    if (token_accept(at, "@")) {
        in->negated = token_accept(at, "!");
        in->guard = read_row(parser, at, NULL);
    }
    const struct token opcode = token_next(at);
    if (token_is(opcode, "bra") || token_is(opcode, "bra.uni"))
        return token_next(at);
    if (token_is(opcode, "ret"))
        return opcode;
    if (!in->guard && (token_is(opcode, "call") || token_is(opcode, "call.uni"))) {
        parser->program->length--;
        inline_call(parser, at);
    } else {
        char name[128];
        if (strncmp(opcode.text, "wgmma.mma_async", strlen("wgmma.mma_async")) == 0)
            read_sums(parser, at, in);
        const char *form = read_operands(parser, at, in);
        snprintf(name, sizeof name, "%.*s%s", opcode.length, opcode.text,
                 strncmp(opcode.text, "mov.", 4) == 0 ? form : "");
        if (!decode(in, name))
            token_refuse(opcode, "instruction");
    }
    return (struct token){0};
}

static void read_directive(struct parser *parser, const char **at)
{
    const struct token word = token_next(at);
    if (token_is(word, ".loc")) {
        read_origin(parser->program, at);
    } else if (token_is(word, ".reg")) {
        read_registers(parser, at);
    } else if (token_is(word, ".shared")) {
        declare(parser, read_shared(at));
    } else if (token_is(word, ".local") || token_is(word, ".param")) {
        struct symbol symbol = read_variable(at);
        symbol.value = LOCAL_WINDOW + place(&parser->program->local_bytes, &symbol);
        declare(parser, symbol);
    } else if (token_is(word, ".pragma")) {
        token_next(at);
    } else {
        token_refuse(word, "directive");
    }
}

/* A function's labels, and the branches that have not found theirs. */
struct marks {
    struct mark *labels, *branches;
    int label_count, branch_count;
};

/* A label is known only inside its braces, so that inline assembly can repeat one. */
static void close_scope(struct program *program, struct marks *marks, int depth)
{
    int first = marks->label_count, kept = 0;
    while (first > 0 && marks->labels[first - 1].depth == depth)
        first--;
    if (first == marks->label_count)
        return;
    for (int i = 0; i < marks->branch_count; i++) {
        const struct mark branch = marks->branches[i];
        int found = branch.depth < depth ? marks->label_count : first;
        while (found < marks->label_count && !token_equals(marks->labels[found].name, branch.name))
            found++;
        if (found < marks->label_count)
            program->code[branch.index].target = marks->labels[found].index;
        else
            marks->branches[kept++] = branch;
    }
    marks->branch_count = kept;
    marks->label_count = first;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void read_body(struct parser *parser, const char **at)
{
    struct program *program = parser->program;
    struct marks marks = {0};
    int *scopes = NULL, depth = 0;
    token_expect(at, "{");
    for (*APPEND(scopes, depth) = parser->symbol_count; depth > 0; token_accept(at, ";")) {
        const struct token first = token_peek(*at);
        if (token_accept(at, "{")) {
            *APPEND(scopes, depth) = parser->symbol_count;
        } else if (token_accept(at, "}")) {
            if (depth == 1)
                *APPEND(marks.labels, marks.label_count) =
                    (struct mark){{"ret", 3}, program->length, depth};
            close_scope(program, &marks, depth);
            parser->symbol_count = scopes[--depth];
        } else if (*first.text == '.') {
            read_directive(parser, at);
        } else if (token_is(token_peek(first.text + first.length), ":")) {
            *APPEND(marks.labels, marks.label_count) =
                (struct mark){token_next(at), program->length, depth};
            token_next(at);
        } else if (*first.text != ';') {
            const struct token label = read_instruction(parser, at);
            if (label.length)
                *APPEND(marks.branches, marks.branch_count) =
                    (struct mark){label, program->length - 1, depth};
        }
    }
    if (marks.branch_count > 0)
        token_refuse(marks.branches[0].name, "label");
    free(marks.labels);
    free(marks.branches);
    free(scopes);
}

static void read_signature(struct parser *parser, const char **at)
{
    struct program *program = parser->program;
    while (!token_is(token_peek(*at), "{")) {
        const struct token word = token_next(at);
        if (token_is(word, ".param")) {
            if (program->parameter_count == MAX_PARAMETERS)
                die("%s has more than %d parameters", program->name, MAX_PARAMETERS);
            struct symbol symbol = read_variable(at);
            const size_t offset = place(&program->parameter_bytes, &symbol);
            program->parameters[program->parameter_count].offset = offset;
            program->parameters[program->parameter_count++].bytes = symbol.bytes;
            symbol.value = PARAMETER_WINDOW + offset;
            declare(parser, symbol);
        } else if (token_is(word, ".maxntid")) {
            program->max_threads = (unsigned)token_number(at);
        } else if (token_is(word, ".minnctapersm")) {
            program->min_blocks = (unsigned)token_number(at);
        }
    }
}

struct program *module_load(const struct module *module, const char *kernel)
{
    struct program *program = malloc(sizeof *program);
    *program = (struct program){.name = kernel,
                                .files = module->files,
                                .rows = FIXED_ROWS,
                                .shared_end = SHARED_START,
                                .max_threads = 1024};
    struct parser parser = {.program = program};
    for (int i = 0; i < module->symbol_count; i++)
        declare(&parser, module->symbols[i]);
    const char *at = look_up(&parser, token_peek(kernel))->signature;
    read_signature(&parser, &at);
    read_body(&parser, &at);
    emit(program, "exit", FLOW_EXIT);
    for (int i = 0; i < module->symbol_count; i++)
        if (module->symbols[i].kind == DYNAMIC_SHARED)
            place(&program->shared_end, &module->symbols[i]);
    free(parser.symbols);
    return program;
}
