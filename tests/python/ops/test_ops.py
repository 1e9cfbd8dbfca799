"""recurd.ops, on CPU tensors and, where there is a GPU, on CUDA tensors."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from support import (
    LAYER,
    WIDE,
    Tensors,
    assert_close,
    assert_same,
    make_inputs,
    make_state,
    reference,
    rows,
    to_torch,
)

import recurd

NAMES = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]
Op = Callable[..., Any]


@pytest.fixture(params=NAMES, ids=["chunk", "recurrent"])
def op(request: pytest.FixtureRequest, torch: Any) -> Op:
    function: Op = getattr(recurd.ops, request.param)
    return function


@pytest.fixture
def chunk(torch: Any) -> Op:
    return recurd.ops.chunk_gated_delta_rule


def batch(inputs: Tensors, size: int = 1) -> Tensors:
    return {name: x.unflatten(0, (size, len(x) // size)) for name, x in inputs.items()}


def states(torch: Any, count: int, device: str, layer: recurd.Layer = LAYER) -> Any:
    return torch.from_numpy(np.stack([make_state(layer, i) for i in range(count)])).to(device)


def check(results: Any, inputs: Tensors, starts: list[int], initial: Any = None) -> None:
    """Compares each sequence's output and final state with float64."""
    o, final = results[0].flatten(0, 1), results[1]
    dtype = str(o.dtype).removeprefix("torch.")
    assert len(final) == len(starts) - 1
    for i, (start, end) in enumerate(itertools.pairwise(starts)):
        want, state = reference(rows(inputs, start, end), None if initial is None else initial[i])
        assert_close(o[start:end], want, dtype, f"output {i}")
        assert_close(final[i], state, dtype, f"final state {i}")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("length", [1, 70])
def test_a_batch(op: Op, torch: Any, device: str, dtype: str, length: int) -> None:
    inputs = to_torch(make_inputs(3 * length, WIDE), dtype, device)
    initial = states(torch, 3, device, WIDE)
    o, final = op(**batch(inputs, 3), initial_state=initial, output_final_state=True)
    assert (o.shape, o.dtype) == ((3, length, 4, 128), getattr(torch, dtype))
    assert (final.dtype, str(final.device)) == (torch.float32, device)
    check((o, final), inputs, [i * length for i in range(4)], states(torch, 3, "cpu", WIDE))
    assert_same(initial, states(torch, 3, "cpu", WIDE))
    assert op(**batch(inputs, 3))[1] is None


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_packed_sequences(op: Op, torch: Any, device: str, index_type: str) -> None:
    starts = [0, 1, 1, 66, 200]
    inputs, initial = to_torch(make_inputs(200), "bfloat16", device), states(torch, 4, device)
    cu_seqlens = torch.tensor(starts, dtype=getattr(torch, index_type), device=device)
    results = op(
        **batch(inputs), cu_seqlens=cu_seqlens, initial_state=initial, output_final_state=True
    )
    check(results, inputs, starts, initial)


def test_no_tokens(op: Op, torch: Any, device: str) -> None:
    inputs, initial = (
        batch(to_torch(make_inputs(0), "float16", device), 2),
        states(torch, 2, device),
    )
    o, final = op(**inputs, initial_state=initial, output_final_state=True)
    assert o.shape == (2, 0, 4, 48)
    assert_same(final, initial)


def test_views_of_any_strides(op: Op, torch: Any, device: str) -> None:
    inputs = to_torch(make_inputs(140, WIDE), "bfloat16", device)
    given = batch(inputs, 2)
    packed = torch.cat([given[name].flatten(2) for name in "qkv"] + [given["v"][..., 0]], dim=2)
    q, k, v, _ = packed.split([256, 256, 512, 4], dim=2)
    given |= {name: x.unflatten(2, (-1, 128)) for name, x in {"q": q, "k": k, "v": v}.items()}
    given["g"] = given["g"].mT.contiguous().mT
    given["beta"] = torch.cat([given["beta"]] * 2, dim=1)[:, :70]
    check(op(**given, output_final_state=True), inputs, [0, 70, 140])


def test_states_of_another_type_and_layout(op: Op, torch: Any, device: str) -> None:
    inputs, initial = to_torch(make_inputs(20), "float32", device), states(torch, 2, device).half()
    given = batch(inputs, 2) | {
        "initial_state": initial.mT.contiguous(),
        "output_final_state": True,
    }
    o, final = op(**given, state_v_first=True)
    assert final.is_contiguous()
    check((o, final.mT), inputs, [0, 10, 20], initial)
    with pytest.deprecated_call():
        assert_same(op(**given, transpose_state_layout=True)[1], final)


def test_everything_fused(op: Op, torch: Any, device: str) -> None:
    inputs = to_torch(make_inputs(70), "float32", device)
    a_log, bias = (torch.nn.Parameter(torch.linspace(-3, end, 4, device=device)) for end in (-1, 1))
    flags = ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"]
    options = dict.fromkeys([*flags, "allow_neg_eigval"], True)
    with torch.no_grad():
        raw = batch(inputs | {"q": 30 * inputs["q"], "k": 50 * inputs["k"]})
        o, _ = op(**raw, **options, A_log=a_log, dt_bias=bias, scale=2)
    inputs["g"] = -a_log.exp() * torch.nn.functional.softplus(inputs["g"] + bias)
    inputs["beta"] = 2 * inputs["beta"].sigmoid()
    assert_close(o[0], reference(inputs, scale=2)[0])


def test_the_recurrent_form_needs_no_gates_and_mixes_types(torch: Any, device: str) -> None:
    inputs = to_torch({name: make_inputs(9)[name] for name in "qkv"}, "float32", device)
    inputs["v"] = inputs["v"].half()
    o, _ = recurd.ops.fused_recurrent_gated_delta_rule(**batch(inputs))
    assert o.dtype == torch.float16
    assert_close(o[0], reference(inputs)[0], "float16")


def check_chunk_states(h: Any, inputs: Tensors, starts: list[int], initial: Any) -> int:
    """Returns how many there should be."""
    want = [
        reference(rows(inputs, start, token), initial[i])[1]
        for i, (start, end) in enumerate(itertools.pairwise(starts))
        for token in range(start, end, 64)
    ]
    for number, state in enumerate(want):
        assert_close(h.flatten(0, 1)[number], state, "bfloat16", f"chunk state {number}")
    return len(want)


def test_chunk_states_of_a_batch(chunk: Op, torch: Any, device: str) -> None:
    inputs, initial = to_torch(make_inputs(260), "bfloat16", device), states(torch, 2, device)
    _, final, h = chunk(
        **batch(inputs, 2), initial_state=initial.mT, state_v_first=True, output_h=True
    )
    assert (final, h.shape, h.dtype) == (None, (2, 3, 4, 48, 32), torch.float32)
    check_chunk_states(h.mT, inputs, [0, 130, 260], initial)


@pytest.mark.parametrize("host_knows", [False, True])
def test_chunk_states_when_packed(chunk: Op, torch: Any, device: str, host_knows: bool) -> None:
    starts = [0, 64, 64, 65, 200]
    inputs = to_torch(make_inputs(200, WIDE), "bfloat16", device)
    initial = states(torch, 4, device, WIDE)
    lengths = {"cu_seqlens": torch.tensor(starts, device=device)}
    if host_knows:
        lengths["cu_seqlens_cpu"] = torch.tensor(starts)
    o, final, h = chunk(
        **batch(inputs), **lengths, initial_state=initial, output_final_state=True, output_h=True
    )
    check((o, final), inputs, starts, initial)
    assert check_chunk_states(h, inputs, starts, initial) == 5
    assert h.shape == (1, 5 if host_knows or device == "cpu" else 7, 4, 128, 128)
    assert not h[:, 5:].any()


def test_auto_cp_decides_whether_a_long_sequence_is_cut(chunk: Op, torch: Any, gpu: str) -> None:
    """Only context parallelism has a use for a workspace."""
    inputs = batch(to_torch(make_inputs(32768, WIDE), "bfloat16", gpu))
    outputs, scratch = {}, {}
    for auto_cp in (False, True):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        outputs[auto_cp] = chunk(**inputs, auto_cp=auto_cp)[0]
        scratch[auto_cp] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch[True] > scratch[False]
    assert_close(outputs[True], outputs[False], "bfloat16")


Mistake = Callable[[Tensors], Tensors]
MISTAKES: dict[str, tuple[Mistake, str]] = {
    "no_batch_axis": (lambda x: {"q": x["q"][0]}, r"q has the shape \[6, 2, 32\]"),
    "other_batch": (lambda x: {"v": x["v"].reshape(2, 3, 4, 48)}, "v has the shape"),
    "key_heads": (lambda x: {"k": x["k"][:, :, :1]}, "k has 1 key heads"),
    "grouping": (lambda x: {name: x[name][:, :, :3] for name in ("v", "g", "beta")}, "multiple"),
    "float64": (lambda x: {"k": x["k"].double()}, "k is float64"),
    "numpy": (lambda x: {"g": np.zeros((1, 6, 4), "f4")}, "g is of type ndarray"),
    "none": (lambda x: {"k": None}, "None"),
    "device": (lambda x: {"g": x["g"].to("cpu" if x["g"].is_cuda else "meta")}, "g is on"),
    "keyword": (lambda x: {"use_qk_l2norm": False}, "use_qk_l2norm"),
    "head_first": (lambda x: {"head_first": True}, "head_first"),
    "scale": (lambda x: {"scale": "1"}, "scale is of type str"),
    "state_count": (lambda x: {"initial_state": x["g"].new_zeros(2, 4, 32, 48)}, "initial_state"),
    "state_layout": (lambda x: {"initial_state": x["g"].new_zeros(1, 4, 48, 32)}, "initial_state"),
    "lengths_type": (lambda x: {"cu_seqlens": x["g"].new_tensor([0, 6])}, "int32 or int64"),
    "lengths_with_batch": (
        lambda x: batch({n: t[0] for n, t in x.items()}, 2) | {"cu_seqlens": x["g"].int()[0, 0]},
        "batch size must be 1",
    ),
    "gate_without_a_log": (lambda x: {"use_gate_in_kernel": True}, "needs A_log"),
    "a_log_without_gate": (lambda x: {"A_log": x["g"][0, 0]}, "use_gate_in_kernel"),
    "negative_without_sigmoid": (lambda x: {"allow_neg_eigval": True}, "use_beta_sigmoid"),
    "gk": (lambda x: {"gk": x["q"]}, "gk"),
    "beta_for_channels": (lambda x: {"beta": x["v"]}, "beta"),
    "cp_context": (lambda x: {"cp_context": object()}, "cp_context"),
    "chunk_size": (lambda x: {"chunk_size": 48}, "chunk_size"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_nothing_is_ignored(op: Op, device: str, mistake: str) -> None:
    change, cause = MISTAKES[mistake]
    good = batch(to_torch(make_inputs(6), "float32", device))
    with pytest.raises(recurd.Error, match=cause):
        op(**good | change(good))


@pytest.mark.parametrize("starts", [[1, 6], [0, 7], [0, 4, 2, 6], [0, 2**32 + 6]])
def test_lengths_are_checked_where_the_host_has_them(
    chunk: Op, torch: Any, device: str, starts: list[int]
) -> None:
    inputs, lengths = batch(to_torch(make_inputs(6), "float32", device)), torch.tensor(starts)
    with pytest.raises(recurd.InvalidError, match="must rise from 0 to at most 6"):
        chunk(**inputs, cu_seqlens=lengths.to(device), cu_seqlens_cpu=lengths)


def test_the_current_stream_is_used_and_never_waited_for(op: Op, torch: Any, gpu: str) -> None:
    inputs = to_torch(make_inputs(100, WIDE), "bfloat16", gpu)
    given = batch(inputs | {"v": torch.zeros_like(inputs["v"])})
    given |= {"cu_seqlens": torch.tensor([0, 30, 100], device=gpu), "output_final_state": True}
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        op(**given)  # loading a kernel, or getting new memory, may wait
        torch.cuda._sleep(1_000_000_000)
        given["v"].copy_(inputs["v"][None])
        results = op(**given)
        assert not stream.query()
    stream.synchronize()
    check(results, inputs, [0, 30, 100])


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_a_graph_is_replayed_with_other_lengths(
    op: Op, torch: Any, gpu: str, index_type: str
) -> None:
    inputs = to_torch(make_inputs(300, WIDE), "bfloat16", gpu)
    initial, graph = states(torch, 3, gpu, WIDE), torch.cuda.CUDAGraph()
    cu_seqlens = torch.tensor([0, 100, 200, 300], dtype=getattr(torch, index_type), device=gpu)
    given = batch(inputs) | {"initial_state": initial, "cu_seqlens": cu_seqlens}
    if op is recurd.ops.chunk_gated_delta_rule:
        given |= {"output_h": True, "cu_seqlens_cpu": cu_seqlens.cpu()}
    gc.collect()
    with torch.cuda.graph(graph):
        results = op(**given, output_final_state=True)
    for starts in ([0, 1, 1, 300], [0, 65, 130, 259]):
        cu_seqlens.copy_(torch.tensor(starts))
        graph.replay()
        check(results, inputs, starts, initial)
        for h in results[2:]:
            check_chunk_states(h, inputs, starts, initial)


def test_a_graph_decodes_a_batch(op: Op, torch: Any, gpu: str) -> None:
    inputs = to_torch(make_inputs(5, WIDE), "bfloat16", gpu)
    state, graph = states(torch, 5, gpu, WIDE), torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph):
        results = op(**batch(inputs, 5), initial_state=state, output_final_state=True)
    check(op(**batch(inputs, 5), output_final_state=True), inputs, list(range(6)))
    graph.replay()
    check(results, inputs, list(range(6)), state)
