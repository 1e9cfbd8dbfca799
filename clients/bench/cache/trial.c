#include "clients/bench/cache/trial.h"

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

size_t trial_state_bytes(const struct model *model)
{
    return (size_t)model->layers * op_layout(&model->shape).bytes;
}

/* Half of the device's budget goes to staging, the workspace, folding and rings. */
static recurd_status start_daemon(struct trial *trial, struct error *error)
{
    char device_memory[48];
    char host_memory[48];
    const size_t bytes = SLOTS * trial_state_bytes(&trial->session.model);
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
    if (daemon_process_start(&trial->daemon, flags, error))
        return error->status;
    trial->start_us = (double)(clock_now_ns() - start_ns) / 1e3;
    if (session_connect(&trial->session, trial->daemon.url, error))
        return error->status;
    recurd_set_timeout(trial->session.client, TIMEOUT_MS);
    return session_define(&trial->session, error);
}

static size_t row_elements(const struct op_shape *shape)
{
    const int32_t side = shape->key_dim > shape->value_dim ? shape->key_dim : shape->value_dim;
    return (size_t)shape->value_heads * (size_t)side;
}

recurd_status trial_open(struct trial *trial, const struct model *model, struct error *error)
{
    /* The keys are shorter than 1, so that a state stays finite without gates. */
    trial->row = program_alloc(row_elements(&model->shape), sizeof *trial->row);
    for (size_t i = 0; i < row_elements(&model->shape); i++)
        trial->row[i] = sinf((float)i) / sqrtf((float)model->shape.key_dim);
    trial->session.model = *model;
    if (folder_create(&trial->state_dir, trial->settings->folder, error))
        return error->status;
    return start_daemon(trial, error);
}

void trial_close(struct trial *trial)
{
    session_close(&trial->session, false);
    daemon_process_kill(&trial->daemon);
    folder_remove(&trial->state_dir);
    free(trial->row);
    *trial = (struct trial){trial->settings, trial->report};
}

recurd_status trial_restart(struct trial *trial, struct error *error)
{
    session_disconnect(&trial->session);
    if (daemon_process_stop(&trial->daemon, error))
        return error->status;
    folder_drop_pages(&trial->state_dir);
    return start_daemon(trial, error);
}

recurd_status trial_step_layer(const struct trial *trial, recurd_sequence *sequence, int32_t layer,
                               struct error *error)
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
    const recurd_status status = check_call(recurd_advance(&args), error);
    free(args.output);
    return status;
}

recurd_status trial_step(const struct trial *trial, recurd_sequence *sequence, struct error *error)
{
    for (int32_t layer = 0; layer < trial->session.model.layers; layer++)
        if (trial_step_layer(trial, sequence, layer, error))
            return error->status;
    return RECURD_OK;
}

recurd_status trial_save_tiny(recurd_sequence *sequence, int32_t mark, int64_t position,
                              const recurd_checkpoint_options *options, struct error *error)
{
    float values[16 * 16] = {(float)mark};
    const recurd_tensor state =
        RECURD_INIT(recurd_tensor, .rank = 3, .shape = {1, 16, 16}, .data = values);
    if (check_call(recurd_set_state(sequence, 0, 0, &state, position), error))
        return error->status;
    return check_call(recurd_save(sequence, options, NULL), error);
}

static void note_restores(void *restores, const char *name, int64_t value)
{
    if (strcmp(name, "restores") == 0)
        *(int64_t *)restores = value;
}

int64_t trial_count_restores(const struct trial *trial)
{
    int64_t restores = -1;
    recurd_stats(trial->session.client, note_restores, &restores);
    return restores;
}

void trial_report(const struct trial *trial, struct finding finding)
{
    static const struct column columns[] = {{"", -34, "{name}"},
                                            {"measured", 10, "{measured:.2f}"},
                                            {"", -5, "{unit}"},
                                            {"against", 10, "{reference:.2f}"},
                                            {"", -22, "{reference_name}"},
                                            {"ratio", 6, "{ratio:.2f}"},
                                            {"goal", 7, "{goal}"},
                                            {""}};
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
