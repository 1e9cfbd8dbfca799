/*
 * Writes a value into a sequence's state under a key, and reads it back in a later request.
 *
 *     recurd &
 *     cc stream.c -lrecurd -o stream && ./stream
 *
 * With a daemon that has a --state-dir, the two may be a crash apart:
 *
 *     ./stream write      and then, once the daemon has been killed and started again,
 *     ./stream read
 */
#include <recurd/recurd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DIM = 4
};

static void check(recurd_status status)
{
    if (status != RECURD_OK) {
        fprintf(stderr, "%s: %s\n", recurd_status_name(status), recurd_last_error());
        exit(EXIT_FAILURE);
    }
}

/* One token of one head: [1, 1, DIM]. */
static recurd_tensor token(const char *name, const float *values)
{
    return RECURD_INIT(recurd_tensor, .name = name, .dtype = RECURD_F32, .rank = 3,
                       .shape = {1, 1, DIM}, .data = values);
}

static void step(recurd_sequence *sequence, const float *q, const float *k, const float *v)
{
    const recurd_tensor inputs[] = {token("q", q), token("k", k), token("v", v)};
    const recurd_option scale = {"scale", 1};
    float o[DIM];
    check(recurd_advance(&RECURD_INIT(recurd_advance_args, .layer = 0, .sequences = &sequence,
                                      .sequence_count = 1, .inputs = inputs, .input_count = 3,
                                      .options = &scale, .option_count = 1, .output = o,
                                      .output_bytes = sizeof o)));
    printf("position %lld: %g %g %g %g\n", (long long)recurd_position(sequence, 0), o[0], o[1],
           o[2], o[3]);
}

int main(int argc, char **argv)
{
    const bool writes = argc < 2 || strcmp(argv[1], "read") != 0;
    const bool reads = argc < 2 || strcmp(argv[1], "write") != 0;
    recurd_client *client = NULL;
    recurd_model *model = NULL;
    recurd_sequence *sequence = NULL;
    const recurd_layer layer = RECURD_INIT(recurd_layer, .op = "gated_delta_rule", .key_heads = 1,
                                           .value_heads = 1, .key_dim = DIM, .value_dim = DIM);
    check(recurd_connect(NULL, NULL, &client)); /* RECURD_URL, or the default address */
    check(recurd_define(client,
                        &RECURD_INIT(recurd_model_definition, .name = "example", .layers = &layer,
                                     .layer_count = 1),
                        &model));
    check(recurd_open(model, "example-1", writes ? RECURD_OPEN_NEW : RECURD_OPEN_EXISTING,
                      &sequence));

    const float key[DIM] = {0, 1, 0, 0};
    const float value[DIM] = {2, 7, 1, 8};
    const float zero[DIM] = {0};
    if (writes)
        step(sequence, zero, key, value);
    if (reads) {
        step(sequence, key, zero, zero);
        check(recurd_delete(client, "example-1"));
    } else {
        check(recurd_save(sequence, NULL, NULL));
    }

    recurd_sequence_release(sequence);
    recurd_model_release(model);
    recurd_close(client);
    return EXIT_SUCCESS;
}
