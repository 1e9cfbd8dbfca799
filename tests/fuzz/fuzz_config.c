/* The readers of config files and token files, from the bytes on. */
#include "protocol/base/text_file.h"
#include "server/config/options.h"
#include "server/config/tokens.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

static void read_config(char *text)
{
    struct options options;
    struct error error = {0};
    if (options_parse((char *[]){NULL}, (char *[]){NULL}, &options, &error))
        abort();
    if (fuzz_passed(options_apply_config(&options, "etc/recurd.conf", text, &error), &error)) {
        assert(options.max_in_flight > 0 && options.max_queue_ms > 0 && options.device[0]);
        char *printed = NULL;
        size_t size = 0;
        FILE *out = open_memstream(&printed, &size);
        options_print_config(&options, out);
        fclose(out);
        free(printed);
    }
    options_destroy(&options);
}

static void read_tokens(char *text)
{
    struct tokens tokens = SLIST_HEAD_INITIALIZER(tokens);
    struct error error = {0};
    if (fuzz_passed(tokens_apply(&tokens, text, &error), &error)) {
        const struct token *token = SLIST_FIRST(&tokens);
        assert(tokens_find(&tokens, token->secret) == token && !tokens_find(&tokens, ""));
    }
    tokens_destroy(&tokens);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    char *text = NULL;
    struct error error = {0};
    if (!fuzz_passed(text_file_decode((const char *)bytes, size, &text, &error), &error))
        return 0;
    assert(!strchr(text, '\r'));
    char *copy = strdup(text);
    read_config(text);
    read_tokens(copy);
    free(text);
    free(copy);
    return 0;
}
