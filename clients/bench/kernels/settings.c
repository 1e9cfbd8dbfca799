#include "clients/bench/kernels/settings.h"

#include "kernels/choice.h"

#include <string.h>

/* The sizes of the models that made each operator known. */
static const struct op_shape usual_shapes[OP_KIND_COUNT] = {
    {OP_GATED_DELTA_RULE, 16, 32, 128, 128},
    {OP_GATED_DELTA_PRODUCT, 32, 32, 128, 128},
    {OP_KDA, 32, 32, 128, 128},
    {OP_SIMPLE_GLA, 80, 80, 128, 64},
    {OP_MAMBA2, 1, 80, 128, 64},
    {OP_GLA, 32, 32, 128, 128},
    {OP_RWKV6, 64, 64, 64, 64},
    {OP_RWKV7, 40, 40, 64, 64},
};

static recurd_status read_operators(const char *text, void *field, struct error *error)
{
    for (size_t length; *text; text += length + strspn(text + length, ", ")) {
        char name[64];
        enum op_kind kind = 0;
        length = strcspn(text, ", ");
        snprintf(name, sizeof name, "%.*s", (int)length, text);
        const bool all = strcmp(name, "all") == 0;
        if (!all && op_find(name, &kind, error))
            return error->status;
        *(unsigned *)field |= all ? (1U << OP_KIND_COUNT) - 1 : 1U << kind;
    }
    return RECURD_OK;
}

static recurd_status read_kernel(const char *text, void *field, struct error *error)
{
    struct advance_choice choice = {0};
    const recurd_status status = choice_read(csv_name(text).text, NULL, &choice, error);
    *(enum advance_kernel *)field = choice.kernel;
    return status;
}

#define FIELD(member) FLAG_FIELD(struct kernel_settings, member)

const struct flag kernel_flags[] = {
    {"cases", "FILE", FLAG_PATH, FIELD(file), .heading = "Cases (by default, one prefill of 8192)",
     .help = "prefills from a CSV file with the columns key_heads, value_heads and lengths; op, "
             "key_dim, value_dim, num_householder and peers' times (NAME_us) are optional"},
    {"lengths", "LIST", FLAG_TEXT, FIELD(lengths),
     .help = "one prefill, such as 8192, 1024+7168 or 8x1024"},
    {"decode", NULL, FLAG_SWITCH, FIELD(decode),
     .help = "one token per sequence through several layers, in place in a pool"},
    {"batches", "LIST", FLAG_CUSTOM, FIELD(batches), .read = options_read_counts,
     .help = "for --decode (1,8,64,256)"},
    {"layers", "N", FLAG_COUNT, FIELD(options.model.layers), NULL, 1, 1024,
     "for --decode (24, or the model's)"},
    {"drafts", "N", FLAG_COUNT, FIELD(drafts), NULL, 1, ADVANCE_MAX_DRAFT,
     "for --decode: draft this many tokens and commit them, not one step"},
    {"op", "LIST", FLAG_CUSTOM, FIELD(operators), .read = read_operators,
     .help = "operators for --lengths and --decode, or all (gated_delta_rule)"},
    {"model", "MODEL", FLAG_CUSTOM, FIELD(options.preset), .read = options_read_preset,
     .help = "instead, a preset or a config.json: its layer, with its convolution"},
    {"steps", "N", FLAG_COUNT, FIELD(options.model.shape.householders), NULL, 1,
     OP_MAX_HOUSEHOLDERS, "num_householder of gated_delta_product (2)"},

    {"dtype", "TYPE", FLAG_CUSTOM, FIELD(options.model.dtype), "bf16", .read = options_read_dtype,
     .help = "bf16, fp16 or fp32; gates are fp32", .heading = "Inputs"},
    {"state-type", "TYPE", FLAG_CUSTOM, FIELD(options.model.shape.state_type), "fp32",
     .read = options_read_dtype, .help = "fp32 or bf16"},
    {"forgetting", "SHARE", FLAG_NUMBER, FIELD(forgetting), "0.75", 0, 1,
     "of the value heads; the rest have g = 0"},
    {"l2norm", NULL, FLAG_SWITCH, FIELD(l2norm),
     .help = "leave q and k for the kernel to normalise"},
    {"seed", "N", FLAG_COUNT, FIELD(options.model.seed), "0", 0, INT32_MAX},

    {"device", "DEVICE", FLAG_TEXT, FIELD(device), "auto", .help = "auto, cpu or cuda:N",
     .heading = "Running"},
    {"kernel", "NAME", FLAG_CUSTOM, FIELD(choice.kernel), "auto", .read = read_kernel,
     .help = "auto, cpu, recurrent, portable or hopper"},
    {"split", "auto|off|on", FLAG_CHOICE, FIELD(choice.split), "auto",
     .help = "context parallelism"},
    {"defer", "off|auto|on", FLAG_CHOICE, FIELD(defer), "off",
     .help = "deferred writes in a decode"},
    {"samples", "N", FLAG_COUNT, FIELD(samples), NULL, 1, 1000,
     "timings to take the median of (15, or fewer if they are slow)"},
    {"check-heads", "N", FLAG_COUNT, FIELD(check_heads), "4", 0, OP_MAX_HEADS,
     "value heads to check against float64; 0 for none"},

    {"stages", NULL, FLAG_SWITCH, FIELD(stages), .heading = "Output",
     .help = "also each stage's time, and the counts of warmups and corrections"},
    {"tflops", "RATE", FLAG_NUMBER, FIELD(tflops), NULL, 1e-6, 1e6,
     "the device's tensor rate; adds the share of its floor that a row reaches"},
    {"list", NULL, FLAG_SWITCH, FIELD(list_only),
     .help = "run nothing, and print the cases as JSON"},
    {"dump", "FOLDER", FLAG_PATH, FIELD(dump_folder),
     .help = "write the checked heads' tensors as raw files, named CASE.TENSOR"},
    {0},
};

/* A model's spare bytes are left out, since no kernel computes with them. */
static struct op_shape shape_of(const struct kernel_settings *settings, enum op_kind kind)
{
    struct op_shape shape = options_shape(&settings->options, usual_shapes[kind]);
    shape.state_type = settings->options.model.shape.state_type;
    shape.spare_bytes = 0;
    return shape;
}

/* Adds a case for each chosen operator. */
static recurd_status add_prefills(struct kernel_settings *settings, struct error *error)
{
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        if (settings->operators & 1U << kind &&
            case_list_add(&settings->list, (struct bench_case){.shape = shape_of(settings, kind)},
                          settings->lengths ? settings->lengths : "8192", error))
            return error->status;
    return RECURD_OK;
}

/* Adds a case for each chosen operator and batch. */
static recurd_status add_decodes(struct kernel_settings *settings, struct error *error)
{
    const struct options *options = &settings->options;
    const int32_t usual_layers = options->preset.layers ? options->preset.layers : 24;
    if (settings->batches.count == 0)
        settings->batches = (struct counts){4, {1, 8, 64, 256}};
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++) {
        const struct bench_case added = {
            .shape = shape_of(settings, kind),
            .decode_layers = options->model.layers ? options->model.layers : usual_layers};
        for (int i = 0; settings->operators & 1U << kind && i < settings->batches.count; i++) {
            char lengths[32];
            snprintf(lengths, sizeof lengths, "%dx%d", settings->batches.values[i],
                     settings->drafts ? settings->drafts : 1);
            if (case_list_add(&settings->list, added, lengths, error))
                return error->status;
        }
    }
    return RECURD_OK;
}

recurd_status kernel_settings_prepare(void *context, struct error *error)
{
    struct kernel_settings *settings = context;
    const struct options *options = &settings->options;
    if (settings->dump_folder && settings->check_heads == 0)
        return error_set(error, RECURD_INVALID, "--dump needs --check-heads to be at least 1");
    if (options->preset.layers && settings->operators)
        return error_set(error, RECURD_INVALID, "--model names the operator, so leave out --op");
    if (settings->operators == 0)
        settings->operators = 1U << options->preset.shape.kind;
    settings->choice.always_defers = settings->defer == DEFER_ON;
    settings->decode |= settings->batches.count || options->model.layers || settings->drafts;

    const struct op_shape first = shape_of(settings, __builtin_ctz(settings->operators));
    const bool prefill = settings->lengths || !(settings->file || settings->decode);
    if ((settings->file && case_list_read(&settings->list, settings->file, &first, error)) ||
        (prefill && add_prefills(settings, error)))
        return error->status;
    return settings->decode ? add_decodes(settings, error) : RECURD_OK;
}

void kernel_settings_release(void *settings)
{
    case_list_free(&((struct kernel_settings *)settings)->list);
}
