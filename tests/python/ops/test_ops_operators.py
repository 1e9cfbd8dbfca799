"""Every operator of recurd.ops, and the forms that are each one's own."""

import itertools

import numpy as np
import pytest
from operators import MAIN, OPS, PARAMETERS, make_inputs, options, reference, rows
from support import assert_close, assert_same

import recurd

torch = pytest.importorskip("torch")

FUNCTIONS = [(op, kind) for op in OPS for kind in ("chunk", "fused_recurrent")]
STARTS = [0, 1, 1, 70, 100]


def tensors(inputs, device="cpu", dtype="float32", batch=1):
    def convert(name, array):
        tensor = torch.from_numpy(array).to(device, getattr(torch, dtype) if name in MAIN else None)
        return tensor if name in PARAMETERS else tensor.unflatten(0, (batch, -1))

    return {name: convert(name, array) for name, array in inputs.items()}


def unbatched(given):
    return {name: x if name in PARAMETERS else x.flatten(0, 1) for name, x in given.items()}


def call(op, kind, given, **keywords):
    if (op, kind) == ("gla", "fused_recurrent"):
        given = {name.replace("g", "gk"): x for name, x in given.items()}
    scale = {"scale": 0.25} if op == "rwkv7" else {}
    function = getattr(recurd.ops, f"{kind}_{op}")
    return function(**given, **options(op), **scale, output_final_state=True, **keywords)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("op", "kind"), FUNCTIONS)
def test_packed_sequences_match_float64(op, kind, dtype, device):
    given = tensors(make_inputs(op, 100), device, dtype)
    initial = torch.randn(4, 4, 16, 24, generator=torch.Generator().manual_seed(0)).to(device)
    cu_seqlens = torch.tensor(STARTS, device=device)
    o, final = call(op, kind, given, initial_state=initial, cu_seqlens=cu_seqlens)
    assert o.dtype == getattr(torch, dtype)
    for i, (start, end) in enumerate(itertools.pairwise(STARTS)):
        want, state = reference(op, rows(op, unbatched(given), start, end), initial[i])
        assert_close(o[0, start:end], want, dtype, f"output {i}")
        assert_close(final[i], state, dtype, f"state {i}")


@pytest.mark.parametrize(("op", "kind"), FUNCTIONS)
def test_a_batch_compiles_into_one_graph(op, kind, device):
    torch.compiler.reset()
    given = tensors(make_inputs(op, 30), device, batch=3)
    compiled = torch.compile(lambda x: call(op, kind, x), fullgraph=True, backend="aot_eager")
    o, final = compiled(given)
    want, state = reference(op, rows(op, unbatched(given), 20, 30))
    assert_close(o[2], want)
    assert_close(final[2], state)


@pytest.mark.parametrize(("op", "kind"), FUNCTIONS)
def test_a_cuda_graph_replays_with_other_lengths(op, kind, gpu):
    given = tensors(make_inputs(op, 100), gpu, "bfloat16")
    cu_seqlens, graph = torch.tensor([0, 50, 100], device=gpu), torch.cuda.CUDAGraph()
    call(op, kind, given, cu_seqlens=cu_seqlens)
    with torch.cuda.graph(graph):
        replayed = call(op, kind, given, cu_seqlens=cu_seqlens)
    cu_seqlens[1] = 3
    graph.replay()
    for got, want in zip(replayed, call(op, kind, given, cu_seqlens=cu_seqlens), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("op", ["simple_gla", "gla", "rwkv6"])
@pytest.mark.parametrize("starts", [None, STARTS])
def test_reverse_runs_each_sequence_backwards(op, starts, device):
    inputs = make_inputs(op, 100)
    cu_seqlens = starts and torch.tensor(starts, device=device)
    o, final = call(
        op, "fused_recurrent", tensors(inputs, device), cu_seqlens=cu_seqlens, reverse=True
    )
    for i, (start, end) in enumerate(itertools.pairwise(starts or [0, 100])):
        part = rows(op, inputs, start, end)
        want, state = reference(op, {n: x if n in PARAMETERS else x[::-1] for n, x in part.items()})
        assert_close(o[0, start:end], want[::-1])
        assert_close(final[i], state)


def test_rwkv6_takes_a_bonus_for_each_sequence_and_minus_one_for_the_scale(device):
    inputs = make_inputs("rwkv6", 20)
    bonus = np.stack([inputs["u"], -inputs["u"]])
    o, _ = recurd.ops.chunk_rwkv6(**tensors(inputs | {"u": bonus}, device, batch=2), scale=-1.0)
    for i in range(2):
        part = rows("rwkv6", inputs, 10 * i, 10 * i + 10) | {"u": bonus[i]}
        assert_close(o[i], reference("rwkv6", part)[0])


def test_rwkv7_keeps_both_default_scales(device):
    inputs = make_inputs("rwkv7", 20)
    o, state = recurd.ops.chunk_rwkv7(**tensors(inputs, device))
    assert state is None
    assert_close(o[0], reference("rwkv7", inputs, scale=1)[0])
    o, state = recurd.ops.fused_recurrent_rwkv7(**tensors(inputs, device))
    assert state is not None
    assert_close(o[0], reference("rwkv7", inputs, scale=16**-0.5)[0])


def test_rwkv7_s_key_update_is_the_same_fused_and_alone(device):
    inputs, random = make_inputs("rwkv7", 20), np.random.default_rng(0)
    rate, ka = random.random((20, 2, 16), np.float32), random.random((2, 16), np.float32)
    kk, k = -inputs["a"], inputs["k"] * (1 + (rate - 1) * ka)
    want = reference("rwkv7", inputs | {"k": k, "b": kk * rate}, scale=1)[0]

    given = tensors(inputs | {"a": rate, "kk": kk}, device)
    del given["b"]
    weight = torch.from_numpy(ka).to(device).view(1, 1, -1)
    assert_close(recurd.ops.fused_mul_recurrent_rwkv7(**given, ka=weight)[0][0], want)
    assert_close(recurd.ops.chunk_rwkv7(**given, b=None, ka=weight)[0][0], want)
    alone = recurd.ops.fused_k_rwkv7(given["k"].flatten(2), given["a"].flatten(2), weight)
    assert_close(alone[0], k.reshape(20, -1))
    compiled = torch.compile(recurd.ops.fused_k_rwkv7, fullgraph=True, backend="aot_eager")
    assert_close(compiled(given["k"][:, ::2], given["a"][:, ::2], weight)[0], k[::2])


def test_simple_gla_takes_a_constant_gate_or_none(device):
    inputs, rates = make_inputs("simple_gla", 70), -np.arange(4, dtype=np.float32) / 8
    given = tensors(inputs, device) | {"g": None}
    o, _ = recurd.ops.fused_chunk_simple_gla(**given, g_gamma=torch.tensor(rates, device=device))
    assert_close(o[0], reference("simple_gla", inputs | {"g": np.tile(rates, (70, 1))})[0])
    o, _ = recurd.ops.chunk_simple_gla(**given)
    assert_close(o[0], reference("simple_gla", inputs | {"g": 0 * inputs["g"]})[0])


def test_the_attention_matrix_gives_the_output(device):
    inputs = make_inputs("simple_gla", 70)
    given = tensors(inputs, device)
    o, attention = recurd.ops.parallel_simple_gla(**given, output_attentions=True)
    want = reference("simple_gla", inputs)[0]
    assert_close(o[0], want)
    assert_close(torch.einsum("hij,jhv->ihv", attention[0], given["v"][0]), want)


@pytest.mark.parametrize("bound", [None, -5.0])
def test_kda_makes_its_gate_from_raw_input(bound, device):
    inputs, random = make_inputs("kda", 70), np.random.default_rng(0)
    rate, bias = random.standard_normal(4, np.float32), random.standard_normal(64, np.float32)
    raw, speed = inputs["g"] + bias.reshape(4, 16), np.exp(rate)[:, None]
    gate = bound / (1 + np.exp(-speed * raw)) if bound else -speed * np.logaddexp(0, raw)
    o, _, states = recurd.ops.chunk_kda(
        **tensors(inputs, device),
        A_log=torch.tensor(rate, device=device).view(1, 1, 4, 1),
        dt_bias=torch.tensor(bias, device=device),
        use_gate_in_kernel=True,
        lower_bound=bound,
        return_intermediate_states=True,
    )
    assert_close(o[0], reference("kda", inputs | {"g": gate})[0])
    assert_close(states[0, 1], reference("kda", rows("kda", inputs | {"g": gate}, 0, 64))[1])


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_kda_takes_no_a_log_as_zero(form, device):
    inputs = make_inputs("kda", 9)
    o, _ = getattr(recurd.ops, f"{form}_kda")(**tensors(inputs, device), use_gate_in_kernel=True)
    assert_close(o[0], reference("kda", inputs | {"g": -np.logaddexp(0, inputs["g"])})[0])


@pytest.mark.parametrize("op", ["gated_delta_rule", "gla"])
def test_intermediate_states_have_the_type_of_k(op, device):
    given = tensors(make_inputs(op, 70), device, "bfloat16")
    _, _, h = call(op, "chunk", given, return_intermediate_states=True)
    assert h.dtype == torch.bfloat16
    assert_close(h[0, 1], reference(op, rows(op, unbatched(given), 0, 64))[1], "bfloat16")


@pytest.mark.parametrize("op", ["simple_gla", "gla"])
def test_the_recurrent_form_fills_out(op, device):
    inputs, out = make_inputs(op, 5), torch.empty(1, 5, 4, 24, device=device)
    assert call(op, "fused_recurrent", tensors(inputs, device), out=out)[0] is out
    assert_close(out[0], reference(op, inputs)[0])


def test_mamba_ssm_s_signature_has_the_state_transposed(device):
    inputs = make_inputs("mamba2", 70)
    initial = torch.linspace(-1, 1, 4 * 24 * 16, device=device).view(1, 4, 24, 16)
    y, final = recurd.ops.mamba_chunk_scan_combined(
        **tensors(inputs, device),
        chunk_size=256,
        initial_states=initial,
        dt_softplus=True,
        return_final_states=True,
    )
    want, state = reference("mamba2", inputs, initial[0].mT)
    assert_close(y[0], want)
    assert_close(final[0].mT, state)


def scan(given, **keywords):
    return recurd.ops.mamba_chunk_scan_combined(
        **given, chunk_size=256, dt_softplus=True, return_final_states=True, **keywords
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mamba_ssm_s_seq_idx_resets_the_state_in_each_row(dtype, device):
    given = tensors(make_inputs("mamba2", 200), device, dtype, batch=2)
    initial = torch.linspace(-1, 1, 2 * 4 * 24 * 16, device=device).view(2, 4, 24, 16)
    seq_idx = torch.tensor(
        [[0] * 3 + [1] * 70 + [2] * 27, [0] * 99 + [1]], dtype=torch.int32, device=device
    )
    y, final = scan(given, seq_idx=seq_idx, initial_states=initial)
    for start, end in itertools.pairwise([0, 3, 73, 100, 199, 200]):
        before = None if start % 100 else initial[start // 100].mT
        want, state = reference("mamba2", rows("mamba2", unbatched(given), start, end), before)
        assert_close(y.flatten(0, 1)[start:end], want, dtype)
        if end % 100 == 0:
            assert_close(final[end // 100 - 1].mT, state, dtype)


@pytest.mark.parametrize("resets", [False, True])
def test_mamba_ssm_s_cu_seqlens_only_picks_the_states_to_return(resets, device):
    inputs, initial = make_inputs("mamba2", 70), torch.ones(1, 4, 24, 16, device=device)
    y, final, each = scan(
        tensors(inputs, device),
        initial_states=initial,
        seq_idx=torch.tensor([[0] * 5 + [1] * 65], device=device) if resets else None,
        cu_seqlens=torch.tensor([0, 5, 70], device=device),
        return_varlen_states=True,
    )
    first = reference("mamba2", rows("mamba2", inputs, 0, 5), initial[0].mT)
    alone = reference("mamba2", rows("mamba2", inputs, 5, 70))
    second = alone if resets else reference("mamba2", rows("mamba2", inputs, 5, 70), first[1])
    assert_close(y[0], np.concatenate([first[0], second[0]]))
    assert_close(final[0].mT, second[1])
    assert_close(each.mT, np.stack([first[1], alone[1]]))


@pytest.mark.parametrize(
    ("op", "function", "change", "cause"),
    [
        ("gla", "fused_recurrent_gla", {}, "called gk"),
        ("gated_delta_product", "chunk_gated_delta_product", {"num_householder": 3}, "householder"),
        ("gated_delta_product", "chunk_gated_delta_product", {"num_householder": 0}, "householder"),
        ("simple_gla", "chunk_simple_gla", {"g_gamma": torch.zeros(4)}, "g_gamma"),
        ("rwkv6", "chunk_rwkv6", {"u": torch.zeros(3, 4, 16)}, "u "),
        ("rwkv6", "fused_recurrent_rwkv6", {"w": torch.zeros(3), "reverse": True}, "w has"),
        ("rwkv7", "chunk_rwkv7", {"b": None}, "b"),
        ("mamba2", "chunk_mamba2", {"dt_limit": 1.0}, "dt_limit"),
    ],
)
def test_a_wrong_call_is_refused(op, function, change, cause):
    with pytest.raises(recurd.InvalidError, match=cause):
        getattr(recurd.ops, function)(**tensors(make_inputs(op, 6)) | change)
