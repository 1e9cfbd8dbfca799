#include "clients/bench/kernels/settings.h"

#include "clients/bench/harness/flag.h"
#include "clients/bench/kernels/timing.h"
#include "protocol/base/dtype.h"
#include "protocol/models/preset.h"

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

const char kernel_settings_help[] =
    "usage: recurd-bench kernels [OPTION]...\n"
    "Times the kernels without a daemon, and checks them against float64.\n"
    "\n"
    "Cases (by default, one prefill):\n"
    "  --cases FILE     prefills from a CSV file with the columns key_heads, value_heads and\n"
    "                   lengths; op, key_dim, value_dim, num_householder and peers' times\n"
    "                   (NAME_us) are optional\n"
    "  --lengths LIST   one prefill, such as 8192 (the default), 1024+7168 or 8x1024\n"
    "  --decode         one token per sequence through several layers, in place in a pool\n"
    "  --batches LIST   for --decode (1,8,64,256)\n"
    "  --layers N       for --decode (24)\n"
    "  --drafts N       for --decode: draft this many tokens and commit them, not one step\n"
    "  --op LIST        operators for --lengths and --decode, or all (gated_delta_rule)\n"
    "  --model MODEL    instead, a preset or a config.json: its layer, with its convolution\n"
    "  --heads K/V      key and value heads (those of a real model, such as 16/32)\n"
    "  --key-dim N      K (likewise)\n"
    "  --value-dim N    V (likewise)\n"
    "  --steps N        num_householder of gated_delta_product (2)\n"
    "\n"
    "Inputs:\n"
    "  --dtype TYPE     bf16 (the default), fp16 or fp32; gates are fp32\n"
    "  --state-type T   fp32 (the default) or bf16\n"
    "  --forgetting F   the share of value heads that forget; the rest have g = 0 (0.75)\n"
    "  --l2norm         leave q and k for the kernel to normalise\n"
    "  --seed N         (0)\n"
    "\n"
    "Running:\n"
    "  --device DEVICE  auto (the default), cpu or cuda:N\n"
    "  --kernel NAME    auto (the default), cpu, recurrent, portable or hopper\n"
    "  --split MODE     context parallelism: auto (the default), on or off\n"
    "  --defer MODE     deferred writes in a decode: off (the default), auto or on\n"
    "  --samples N      timings to take the median of (15, or fewer if they are slow)\n"
    "  --check-heads N  value heads to check against float64; 0 for none (4)\n"
    "\n"
    "Output:\n"
    "  --stages         also each stage's time, and the counts of warmups and corrections\n"
    "  --tflops F       the device's tensor rate; also the share of its floor that a row reaches\n"
    "  --json           one JSON object instead of tables\n"
    "  --list           run nothing, and print the cases as JSON\n"
    "  --dump FOLDER    write the checked heads' tensors as raw files, named CASE.TENSOR\n"
    "\n"
    "The exit status is 1 if a case cannot run or an error is out of bounds.\n";

static const struct option options[] = {{"cases", required_argument, NULL, 'c'},
                                        {"lengths", required_argument, NULL, 'l'},
                                        {"decode", no_argument, NULL, 'D'},
                                        {"batches", required_argument, NULL, 'b'},
                                        {"layers", required_argument, NULL, 'L'},
                                        {"heads", required_argument, NULL, 'H'},
                                        {"key-dim", required_argument, NULL, 'K'},
                                        {"value-dim", required_argument, NULL, 'V'},
                                        {"op", required_argument, NULL, 'O'},
                                        {"model", required_argument, NULL, 'm'},
                                        {"steps", required_argument, NULL, 'N'},
                                        {"state-type", required_argument, NULL, 'T'},
                                        {"dtype", required_argument, NULL, 't'},
                                        {"forgetting", required_argument, NULL, 'f'},
                                        {"l2norm", no_argument, NULL, 'n'},
                                        {"seed", required_argument, NULL, 'r'},
                                        {"device", required_argument, NULL, 'd'},
                                        {"kernel", required_argument, NULL, 'k'},
                                        {"split", required_argument, NULL, 'p'},
                                        {"defer", required_argument, NULL, 'e'},
                                        {"drafts", required_argument, NULL, 'R'},
                                        {"samples", required_argument, NULL, 's'},
                                        {"check-heads", required_argument, NULL, 'C'},
                                        {"stages", no_argument, NULL, 'S'},
                                        {"tflops", required_argument, NULL, 'F'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"list", no_argument, NULL, 'i'},
                                        {"dump", required_argument, NULL, 'o'},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};

/* What becomes the list of cases once every option is known. */
struct wanted {
    const char *file;
    const char *lengths;
    const char *batches;
    int32_t layers;
    int32_t drafts;
    bool decode;
    unsigned kinds;        /* 1 << op_kind */
    struct preset model;   /* without layers unless one was named */
    struct op_shape shape; /* 0 where no option gives a size */
};

/* Those of the models that made each operator known. */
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

static recurd_status parse_kinds(const char *text, unsigned *kinds, struct error *error)
{
    do {
        char name[64];
        enum op_kind kind = 0;
        const size_t length = strcspn(text, ", ");
        snprintf(name, sizeof name, "%.*s", (int)length, text);
        const bool all = strcmp(name, "all") == 0;
        if (!all && op_find(name, &kind, error))
            return error->status;
        *kinds |= all ? (1U << OP_KIND_COUNT) - 1 : 1U << kind;
        text += length + strspn(text + length, ", ");
    } while (*text);
    return RECURD_OK;
}

static recurd_status parse_share(const char *text, double *share, struct error *error)
{
    char *end = NULL;
    *share = strtod(text, &end);
    const bool is_number = end != text;
    if (strcmp(end, "%") == 0)
        *share /= 100;
    if (!is_number || (*end && strcmp(end, "%") != 0) || !(*share >= 0 && *share <= 1))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a share such as 0.75 or 75%%",
                         text);
    return RECURD_OK;
}

static recurd_status parse_rate(const char *text, double *rate, struct error *error)
{
    char *end = NULL;
    *rate = strtod(text, &end);
    if (*end || !(*rate > 0) || isinf(*rate))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a rate such as 660", text);
    return RECURD_OK;
}

static recurd_status parse_kernel(const char *text, enum advance_kernel *kernel,
                                  struct error *error)
{
    for (*kernel = 0; *kernel < ADVANCE_KERNEL_COUNT; ++*kernel)
        if (strcasecmp(text, advance_kernel_name(*kernel)) == 0)
            return RECURD_OK;
    return error_set(error, RECURD_INVALID,
                     "\"%.40s\" is not auto, cpu, recurrent, portable or hopper", text);
}

static recurd_status parse_split(const char *text, enum advance_split *split, struct error *error)
{
    static const char *const names[] = {
        [ADVANCE_SPLIT_AUTO] = "auto", [ADVANCE_SPLIT_OFF] = "off", [ADVANCE_SPLIT_ON] = "on"};
    for (*split = 0; *split <= ADVANCE_SPLIT_ON; ++*split)
        if (strcasecmp(text, names[*split]) == 0)
            return RECURD_OK;
    return error_set(error, RECURD_INVALID, "\"%.40s\" is not auto, on or off", text);
}

static recurd_status parse_defer(const char *text, struct kernel_settings *settings,
                                 struct error *error)
{
    enum advance_split mode = ADVANCE_SPLIT_OFF;
    const recurd_status status = parse_split(text, &mode, error);
    settings->rings = mode != ADVANCE_SPLIT_OFF;
    settings->choice.always_defers = mode == ADVANCE_SPLIT_ON;
    return status;
}

static recurd_status apply(int option, const char *value, struct kernel_settings *settings,
                           struct wanted *wanted, struct error *error)
{
    switch (option) {
    case 'c':
        wanted->file = value;
        break;
    case 'l':
        wanted->lengths = value;
        break;
    case 'D':
        wanted->decode = true;
        break;
    case 'b':
        wanted->batches = value;
        wanted->decode = true;
        break;
    case 'L':
        wanted->decode = true;
        return flag_integer(value, 1, 1024, &wanted->layers, error);
    case 'H':
        return flag_heads(value, &wanted->shape, error);
    case 'K':
        return flag_integer(value, 1, OP_MAX_HEAD_DIM, &wanted->shape.key_dim, error);
    case 'V':
        return flag_integer(value, 1, OP_MAX_HEAD_DIM, &wanted->shape.value_dim, error);
    case 'O':
        return parse_kinds(value, &wanted->kinds, error);
    case 'm':
        return preset_find(value, &wanted->model, error);
    case 'N':
        return flag_integer(value, 1, OP_MAX_HOUSEHOLDERS, &wanted->shape.householders, error);
    case 'T':
        if (!dtype_parse(value, &wanted->shape.state_type))
            return error_set(error, RECURD_INVALID, "\"%.40s\" is not fp32 or bf16", value);
        break;
    case 't':
        if (!dtype_parse(value, &settings->dtype))
            return error_set(error, RECURD_INVALID, "\"%.40s\" is not bf16, fp16 or fp32", value);
        break;
    case 'f':
        return parse_share(value, &settings->forgetting, error);
    case 'F':
        return parse_rate(value, &settings->tflops, error);
    case 'n':
        settings->l2norm = true;
        break;
    case 'r':
        return flag_integer(value, 0, INT32_MAX, &settings->seed, error);
    case 'd':
        settings->device = value;
        break;
    case 'k':
        return parse_kernel(value, &settings->choice.kernel, error);
    case 'p':
        return parse_split(value, &settings->choice.split, error);
    case 'e':
        return parse_defer(value, settings, error);
    case 'R':
        wanted->decode = true;
        return flag_integer(value, 1, ADVANCE_MAX_DRAFT, &wanted->drafts, error);
    case 's':
        return flag_integer(value, 1, TIMING_MAX_SAMPLES, &settings->samples, error);
    case 'C':
        return flag_integer(value, 0, OP_MAX_HEADS, &settings->check_heads, error);
    case 'S':
        settings->stages = true;
        break;
    case 'j':
        settings->json = true;
        break;
    case 'i':
        settings->list_only = true;
        break;
    case 'o':
        settings->dump_folder = value;
        break;
    default:
        settings->help = true;
    }
    return RECURD_OK;
}

static int32_t either(int32_t given, int32_t usual)
{
    return given ? given : usual;
}

static struct op_shape shape_for(const struct wanted *wanted, enum op_kind kind)
{
    const struct op_shape *usual =
        wanted->model.layers > 0 ? &wanted->model.shape : &usual_shapes[kind];
    const struct op_shape *given = &wanted->shape;
    return (struct op_shape){kind,
                             either(given->key_heads, usual->key_heads),
                             either(given->value_heads, usual->value_heads),
                             either(given->key_dim, usual->key_dim),
                             either(given->value_dim, usual->value_dim),
                             either(given->householders, usual->householders),
                             .conv_width = usual->conv_width,
                             .state_type = given->state_type};
}

static recurd_status list_decodes(const struct wanted *wanted, enum op_kind kind,
                                  struct case_list *list, struct error *error)
{
    const struct bench_case added = {.shape = shape_for(wanted, kind),
                                     .decode_layers = wanted->layers};
    const char *batches = wanted->batches;
    do {
        int32_t batch = 0;
        if (flag_take_integer(&batches, ", ", 1, LENGTHS_MAX_SEQUENCES, &batch, error) != RECURD_OK)
            return error_wrap(error, "--batches");
        char lengths[32];
        snprintf(lengths, sizeof lengths, "%dx%d", batch, either(wanted->drafts, 1));
        if (case_list_add(list, added, lengths, error) != RECURD_OK)
            return error->status;
    } while (*batches);
    return RECURD_OK;
}

static recurd_status list_cases(const struct wanted *wanted, struct case_list *list,
                                struct error *error)
{
    const struct op_shape first = shape_for(wanted, (enum op_kind)__builtin_ctz(wanted->kinds));
    const bool prefill = wanted->lengths || !(wanted->file || wanted->decode);
    if (wanted->file && case_list_read(list, wanted->file, &first, error) != RECURD_OK)
        return error->status;
    for (enum op_kind kind = 0; prefill && kind < OP_KIND_COUNT; kind++)
        if (wanted->kinds & 1U << kind &&
            case_list_add(list, (struct bench_case){.shape = shape_for(wanted, kind)},
                          wanted->lengths ? wanted->lengths : "8192", error) != RECURD_OK)
            return error->status;
    for (enum op_kind kind = 0; wanted->decode && kind < OP_KIND_COUNT; kind++)
        if (wanted->kinds & 1U << kind && list_decodes(wanted, kind, list, error) != RECURD_OK)
            return error->status;
    return RECURD_OK;
}

recurd_status kernel_settings_parse(int argc, char **argv, struct kernel_settings *settings,
                                    struct error *error)
{
    *settings = (struct kernel_settings){
        .device = "auto", .dtype = RECURD_BF16, .forgetting = 0.75, .check_heads = 4};
    struct wanted wanted = {.batches = "1,8,64,256"};

    int index = 0;
    for (int option = 0; (option = getopt_long(argc, argv, ":h", options, &index)) != -1;) {
        if (option == '?' || option == ':')
            return flag_refuse(argv[optind - 1], option == ':', error);
        if (apply(option, optarg, settings, &wanted, error) != RECURD_OK)
            return error_wrap(error, "--%s", options[index].name);
    }
    if (optind < argc)
        return error_set(error, RECURD_INVALID, "\"%s\" is not an option; a file follows --cases",
                         argv[optind]);
    if (settings->dump_folder && settings->check_heads == 0)
        return error_set(error, RECURD_INVALID, "--dump needs --check-heads to be at least 1");
    if (wanted.model.layers > 0 && wanted.kinds)
        return error_set(error, RECURD_INVALID, "--model names the operator, so leave out --op");
    if (wanted.kinds == 0)
        wanted.kinds = 1U << wanted.model.shape.kind;
    settings->drafts = wanted.drafts;
    if (wanted.layers == 0)
        wanted.layers = wanted.model.layers > 0 ? wanted.model.layers : 24;
    return settings->help ? RECURD_OK : list_cases(&wanted, &settings->list, error);
}
