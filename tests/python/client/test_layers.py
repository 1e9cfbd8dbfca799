"""Every operator through the daemon, and the rest of a layer's state."""

import dataclasses

import numpy as np
import pytest
import support
from operators import OPS, PARAMETERS, make_inputs, make_layer, options, reference, rows, silu
from support import assert_close

import recurd


@pytest.fixture(params=["inline", "attached"])
def run(request, client, name):
    """Defines the layers, and gives a function that advances one sequence by NumPy arrays."""
    if request.param == "attached" and client.info().device != "cpu":
        pytest.skip("NumPy arrays are not on the pool's GPU")

    def start(*layers):
        sequence = client.define(name, layers).open(name)

        def attached(layer, **keywords):
            tokens = len(next(iter(keywords.values())))
            with sequence.model.attach() as attachment, attachment.lease(sequence) as lease:
                return attachment.advance(layer, [lease.slot], cu_seqlens=[0, tokens], **keywords)

        return sequence, sequence.advance if request.param == "inline" else attached

    return start


def test_one_model_mixes_every_operator(run):
    inputs = {op: make_inputs(op, 80) for op in OPS}
    held = {op: {n: inputs[op][n] for n in PARAMETERS & set(inputs[op])} for op in OPS}
    sequence, advance = run(*(make_layer(op, parameters=held[op]) for op in OPS))
    for layer, op in enumerate(OPS):
        outputs = []
        for start, end in ((0, 70), (70, 71), (71, 80)):
            part = rows(op, inputs[op], start, end)
            sent = {name: array for name, array in part.items() if name not in PARAMETERS}
            outputs.append(advance(layer, **sent, **options(op)))
        want, state = reference(op, inputs[op])
        assert_close(np.concatenate(outputs), want, what=op)
        assert_close(sequence.get_state(layer), state, what=f"the state of {op}")
    assert sequence.position == 80


@pytest.mark.parametrize(
    ("op", "packed", "parts"),
    [
        ("gated_delta_rule", "mixed_qkv", "qkv"),
        ("kda", "mixed_qkv", "qkv"),
        ("mamba2", "xBC", "xBC"),
    ],
)
def test_the_convolution_remembers_its_window(run, op, packed, parts):
    inputs, random = make_inputs(op, 40), np.random.default_rng(1)
    mixed = np.concatenate([inputs[name].reshape(40, -1) for name in parts], axis=1)
    weight = 0.5 * random.standard_normal((mixed.shape[1], 4), np.float32)
    bias = 0.1 * random.standard_normal(mixed.shape[1], np.float32)
    padded = np.pad(mixed.astype(np.float64), ((3, 0), (0, 0)))
    convolved = silu(sum(padded[i : i + 40] * weight[:, i] for i in range(4)) + bias)
    pieces = np.split(convolved, np.cumsum([inputs[name][0].size for name in parts[:2]]), axis=1)
    after = {
        name: each.reshape(inputs[name].shape) for name, each in zip(parts, pieces, strict=True)
    }

    # As nn.Conv1d keeps it.
    parameters = {"conv_weight": weight[:, None], "conv_bias": bias}
    _, advance = run(make_layer(op, conv_width=4, parameters=parameters))
    given = {packed: mixed} | {name: each for name, each in inputs.items() if name not in parts}
    cuts = ((0, 2), (2, 3), (3, 39), (39, 40))
    outputs = [advance(0, **rows(op, given, *cut), **options(op)) for cut in cuts]
    assert_close(np.concatenate(outputs), reference(op, inputs | after)[0])


def test_a_bfloat16_state_is_rounded_once_for_each_advance(run):
    sequence, advance = run(make_layer("gla", state_type="bfloat16"))
    inputs = make_inputs("gla", 50)
    want, state = reference("gla", inputs)
    assert_close(advance(0, **inputs), want)
    got = sequence.get_state(0)
    assert not (got.view(np.uint32) & 0xFFFF).any()
    assert_close(got, state, "bfloat16")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"conv_width": 5}, "conv_width is 5"),
        ({"spare_bytes": 6}, "spare_bytes is 6"),
        ({"state_type": np.float16}, "state_type is 'float16'"),
        ({"num_householder": 2}, "gla has no num_householder"),
    ],
)
def test_a_wrong_layer_is_refused(client, name, change, cause):
    with pytest.raises(recurd.InvalidError, match=cause):
        client.define(name, [dataclasses.replace(make_layer("gla"), **change)])


@pytest.mark.parametrize(
    ("config", "value_dim"),
    [
        ({"model_type": "gated_deltanet", "num_heads": 6, "head_dim": 256, "expand_v": 1.5}, 384),
        ({"model_type": "gla", "num_heads": 4, "expand_k": 0.5, "expand_v": 1.0}, 512),
        ({"hidden_size": 2560, "n_mamba_heads": 8, "mamba_headdim": 640, "mamba_d_state": 64}, 640),
    ],
)
def test_configs_with_wide_values_are_accepted(client, name, config, value_dim):
    model = client.define(name, {"hidden_size": 2048, "num_hidden_layers": 1} | config)
    assert model.layers[0].value_dim == value_dim


def test_values_may_be_1024_wide_and_no_wider(client, name):
    sizes = {"key_heads": 1, "value_heads": 2, "key_dim": 32}
    layer = recurd.Layer("gated_delta_rule", **sizes, value_dim=1024)
    sequence, inputs = client.define(name, [layer]).open(name), support.make_inputs(70, layer)
    o, state = support.reference(inputs)
    support.assert_close(sequence.advance(0, **inputs), o)
    support.assert_close(sequence.get_state(0, state_v_first=True).swapaxes(1, 2), state)
    with pytest.raises(recurd.InvalidError, match="value_dim is 1025, but must be 1 to 1024"):
        client.define(f"{name}-wider", [recurd.Layer("gated_delta_rule", **sizes, value_dim=1025)])
