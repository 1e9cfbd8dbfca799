/* From an opcode to its handler. Modifiers that many instructions share become fields instead. */
#include "tests/emulator/program.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xmmintrin.h>

struct definition {
    const char *opcode;
    enum flow flow;
    handler *run;
};

static void *definitions;

static int compare(const void *a, const void *b)
{
    return strcmp(((const struct definition *)a)->opcode, ((const struct definition *)b)->opcode);
}

void decode_define(const char *opcode, enum flow flow, handler *run)
{
    struct definition *definition = malloc(sizeof *definition);
    *definition = (struct definition){opcode, flow, run};
    if (*(struct definition **)tsearch(definition, &definitions, compare) != definition)
        die("%s is defined twice", opcode);
}

static bool is_among(const char *word, const char *list)
{
    char spaced[64];
    snprintf(spaced, sizeof spaced, " %s ", word);
    return strstr(list, spaced);
}

/* Returns what stays of the modifier in the handler's name, if anything. */
static const char *absorb(struct instruction *in, const char *word)
{
    if (is_among(word, " rn rz rm rp rni rzi rmi rpi ")) {
        in->mode |= word[1] == 'z'   ? _MM_ROUND_TOWARD_ZERO
                    : word[1] == 'm' ? _MM_ROUND_DOWN
                    : word[1] == 'p' ? _MM_ROUND_UP
                                     : _MM_ROUND_NEAREST;
        return word[2] ? "whole" : NULL;
    }
    if (is_among(word, " ftz "))
        in->mode |= _MM_FLUSH_ZERO_ON | 0x40; /* inputs too */
    else if (is_among(word, " v2 v4 x1 x2 x4 "))
        in->vector = (uint8_t)(word[1] - '0');
    else if (is_among(word, " global "))
        in->space = SPACE_GLOBAL;
    else if (is_among(word, " shared shared::cta shared::cluster "))
        in->space = SPACE_SHARED;
    else if (is_among(word, " L2::cache_hint "))
        in->count--;
    else if (strncmp(word, "m64n", 4) != 0 && strncmp(word, "L1", 2) != 0 &&
             strncmp(word, "L2", 2) != 0 &&
             !is_among(word, " local param const sync aligned approx full nc ca cg cs lu cv wb wt"
                             " volatile weak relaxed acquire release acq_rel sc cta gl gpu sys"
                             " 1d 2d 3d 4d 5d tile "))
        return word;
    return NULL;
}

bool decode(struct instruction *in, const char *opcode)
{
    char words[128], name[256], *rest = words;
    snprintf(words, sizeof words, "%s", opcode);
    char *end = stpcpy(name, strsep(&rest, "."));
    in->vector = 1;
    while (rest) {
        const char *word = absorb(in, strsep(&rest, "."));
        if (word && strcmp(word, "sat") == 0 && rest && strncmp(rest, "f32", 3) == 0)
            in->saturates = true;
        else if (word)
            end = stpcpy(stpcpy(end, "."), word);
    }
    if (strcmp(name, "exit") == 0) {
        in->flow = FLOW_EXIT;
        return true;
    }
    struct definition **found = tfind(&(struct definition){.opcode = name}, &definitions, compare);
    if (found) {
        in->flow = (*found)->flow;
        in->run = (*found)->run;
    }
    return found;
}
