#include "clients/bench/cache/trial.h"

#include "clients/bench/harness/program.h"
#include "protocol/base/clock.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    SLOTS = 4, /* about as many states fit on the device, and as many in host memory */
    MIN_BUDGET_BYTES = 32 << 20,
    TIMEOUT_MS = 120000
};

const struct model trial_tiny_model = {{OP_GATED_DELTA_RULE, 1, 1, 16, 16}, RECURD_F32, 1};

bool trial_is_going(struct trial *trial)
{
    return !trial->failure.status && !program_check_stopping(&trial->failure);
}

size_t trial_state_bytes(const struct trial *trial)
{
    return (size_t)trial->session.model.layers * op_layout(&trial->session.model.shape).bytes;
}

static size_t row_elements(const struct op_shape *shape)
{
    const int32_t side = shape->key_dim > shape->value_dim ? shape->key_dim : shape->value_dim;
    return (size_t)shape->value_heads * (size_t)side;
}

/* The keys are shorter than 1, so that a state stays finite without gates. */
static void set_model(struct trial *trial, const struct model *model)
{
    trial->session.model = *model;
    trial->row = program_alloc(row_elements(&model->shape), sizeof *trial->row);
    for (size_t i = 0; i < row_elements(&model->shape); i++)
        trial->row[i] = sinf((float)i) / sqrtf((float)model->shape.key_dim);
}

static void connect_to(struct trial *trial, const char *url)
{
    if (!trial_is_going(trial) || session_connect(&trial->session, url, &trial->failure))
        return;
    recurd_set_timeout(trial->session.client, TIMEOUT_MS);
    session_define(&trial->session, &trial->failure);
}

/* Half of the device's budget goes to staging, the workspace, folding and rings. */
static void start_daemon(struct trial *trial)
{
    char device_memory[48];
    char host_memory[48];
    const size_t bytes = SLOTS * trial_state_bytes(trial);
    snprintf(device_memory, sizeof device_memory, "--device-memory=%zu",
             2 * bytes + MIN_BUDGET_BYTES);
    snprintf(host_memory, sizeof host_memory, "--host-memory=%zu", bytes + MIN_BUDGET_BYTES);
    const char *const flags[] = {"--device",
                                 trial->settings->device,
                                 "--state-dir",
                                 trial->state_dir.path,
                                 device_memory,
                                 host_memory,
                                 "--max-sequences=1000000",
                                 "--stop-timeout=3600s",
                                 "--log-level=warning",
                                 NULL};
    const int64_t start_ns = clock_now_ns();
    daemon_process_start(&trial->daemon, flags, &trial->failure);
    trial->start_us = (double)(clock_now_ns() - start_ns) / 1e3;
    connect_to(trial, trial->daemon.url);
}

void trial_open(struct trial *trial, const struct model *model)
{
    set_model(trial, model);
    if (trial_is_going(trial) &&
        !folder_create(&trial->state_dir, trial->settings->folder, &trial->failure))
        start_daemon(trial);
}

/* Under the same name, the same definition gives the model that is there already. */
struct trial trial_join(const struct trial *trial, bool tiny)
{
    struct trial joined = {trial->settings, trial->report, trial->failure};
    if (!tiny)
        memcpy(joined.session.name, trial->session.name, sizeof joined.session.name);
    set_model(&joined, tiny ? &trial_tiny_model : &trial->session.model);
    connect_to(&joined, trial->daemon.url);
    return joined;
}

void trial_close(struct trial *trial)
{
    for (int32_t i = 0; i < trial->sequence_count; i++)
        recurd_sequence_release(trial->sequences[i]);
    session_close(&trial->session, false);
    daemon_process_kill(&trial->daemon);
    folder_remove(&trial->state_dir);
    free(trial->row);
    *trial = (struct trial){trial->settings, trial->report, trial->failure};
}

void trial_leave(struct trial *trial, struct trial *joined)
{
    trial_close(joined);
    if (!trial->failure.status)
        trial->failure = joined->failure;
}

void trial_restart(struct trial *trial)
{
    session_disconnect(&trial->session);
    if (!trial_is_going(trial) || daemon_process_stop(&trial->daemon, &trial->failure))
        return;
    folder_drop_pages(&trial->state_dir);
    start_daemon(trial);
}

recurd_sequence *trial_add_sequence(struct trial *trial)
{
    static uint64_t added; /* counts those of joined trials too */
    const struct sequence_id id = session_sequence_id(&trial->session, added++, 0);
    recurd_sequence **sequence = &trial->sequences[trial->sequence_count++];
    TRIAL_CALL(trial, recurd_open(trial->session.handle, id.text, RECURD_OPEN_NEW, sequence));
    return *sequence;
}

void trial_step_layer(struct trial *trial, recurd_sequence *sequence, int32_t layer)
{
    const struct op_shape *shape = &trial->session.model.shape;
    const size_t output_bytes = row_elements(shape) * sizeof(float);
    recurd_tensor inputs[3];
    for (size_t i = 0; i < 3; i++)
        inputs[i] =
            RECURD_INIT(recurd_tensor, .name = (const char *[]){"q", "k", "v"}[i], .rank = 3,
                        .shape = {1, i < 2 ? shape->key_heads : shape->value_heads,
                                  i < 2 ? shape->key_dim : shape->value_dim},
                        .data = trial->row);
    const recurd_advance_args args =
        RECURD_INIT(recurd_advance_args, .layer = (size_t)layer, .sequences = &sequence,
                    .sequence_count = 1, .inputs = inputs, .input_count = 3,
                    .output = malloc(output_bytes), .output_bytes = output_bytes);
    TRIAL_CALL(trial, recurd_advance(&args));
    free(args.output);
}

void trial_step(struct trial *trial, recurd_sequence *sequence)
{
    for (int32_t layer = 0; layer < trial->session.model.layers; layer++)
        trial_step_layer(trial, sequence, layer);
}

void trial_save_tiny(struct trial *trial, recurd_sequence *sequence, int32_t mark, int64_t position,
                     const recurd_checkpoint_options *options)
{
    float values[16 * 16] = {(float)mark};
    const recurd_tensor state =
        RECURD_INIT(recurd_tensor, .rank = 3, .shape = {1, 16, 16}, .data = values);
    TRIAL_CALL(trial, recurd_set_state(sequence, 0, 0, &state, position));
    TRIAL_CALL(trial, recurd_save(sequence, options, NULL));
}

static void note_restores(void *restores, const char *name, int64_t value)
{
    if (strcmp(name, "restores") == 0)
        *(int64_t *)restores = value;
}

int64_t trial_count_restores(struct trial *trial)
{
    int64_t restores = 0;
    TRIAL_CALL(trial, recurd_stats(trial->session.client, note_restores, &restores));
    return restores;
}

void trial_report(struct trial *trial, struct finding finding)
{
    static const struct column columns[] = {{"", -34, "{name}"},
                                            {"measured", 10, "{measured:.2f}"},
                                            {"", -5, "{unit}"},
                                            {"against", 10, "{reference:.2f}"},
                                            {"", -22, "{reference_name}"},
                                            {"ratio", 6, "{ratio:.2f}"},
                                            {"goal", 7, "{goal}"},
                                            {""}};
    if (!trial_is_going(trial))
        return;
    const double ratio = finding.reference > 0 ? finding.measured / finding.reference : 0;
    const bool met =
        ratio > 0 && (finding.at_least ? ratio >= finding.goal : ratio <= finding.goal);
    json_t *row = json_pack(
        "{ss ss sf ss sf sf sf so sb}", "name", finding.name, "unit", finding.unit, "measured",
        finding.measured, "reference_name", finding.reference_name, "reference", finding.reference,
        "ratio", ratio, finding.at_least ? "at_least" : "at_most", finding.goal, "goal",
        json_sprintf("%s %g", finding.at_least ? ">=" : "<=", finding.goal), "met", met);
    json_t *findings = json_object_get(trial->report->root, "findings");
    if (json_array_size(findings) == 0)
        report_headings(trial->report, columns);
    report_row(trial->report, columns, row, met ? ", met" : ", MISSED");
    json_array_append_new(findings, row);
}
