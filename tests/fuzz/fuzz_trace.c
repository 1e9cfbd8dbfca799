/* The reader of recurd-bench's traces: CSV, JSON Lines and JSON. */
#include "clients/bench/load/trace.h"
#include "protocol/base/text_file.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <stdlib.h>

static void check_turns(const struct trace *trace)
{
    assert(trace->count > 0 && trace->turns[0].time_s == 0 && !isnan(trace_rate(trace)));
    for (size_t i = 0; i < trace->count; i++) {
        const struct trace_turn *turn = &trace->turns[i];
        assert(isfinite(turn->time_s) && (i == 0 || turn->time_s >= turn[-1].time_s));
        assert(turn->conversation >= 0 && (size_t)turn->conversation < trace->conversations);
        assert(turn->input_tokens >= 0 && turn->input_tokens <= TRACE_MAX_TOKENS);
        assert(turn->output_tokens >= 0 && turn->output_tokens <= TRACE_MAX_TOKENS);
    }
}

static void check_reads_back(const struct trace *trace)
{
    char *text = NULL;
    size_t size = 0;
    struct trace again;
    struct error error;
    FILE *out = open_memstream(&text, &size);
    trace_print(trace, out);
    fclose(out);
    if (trace_parse(text, 0, &again, &error)) {
        fprintf(stderr, "%s\n%s\n", text, error.message);
        abort();
    }
    assert(again.count == trace->count && again.conversations == trace->conversations);
    trace_free(&again);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct trace trace;
    struct error error = {0};
    char *text = NULL;
    const bool passed =
        fuzz_passed(text_file_decode((const char *)bytes, size, &text, &error), &error) &&
        fuzz_passed(trace_parse(text, 0, &trace, &error), &error);
    free(text);
    if (!passed)
        return 0;
    check_turns(&trace);
    check_reads_back(&trace);
    trace_free(&trace);
    return 0;
}
