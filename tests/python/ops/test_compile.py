"""recurd.ops under torch.compile and PyTorch's other tracers."""

from collections.abc import Iterator
from typing import Any

import pytest
from support import WIDE, assert_same, make_inputs, to_torch

import recurd


@pytest.fixture(autouse=True)
def fresh_compiler(torch: Any) -> Iterator[None]:
    torch.compiler.reset()
    with torch.no_grad():
        yield


def arguments(tokens: int, device: str, batch: int = 1) -> dict[str, Any]:
    inputs = to_torch(make_inputs(batch * tokens, WIDE), "bfloat16", device)
    return {name: x.unflatten(0, (batch, tokens)) for name, x in inputs.items()}


def prefill_and_step(x: dict[str, Any], cu_seqlens: Any = None) -> tuple[Any, ...]:
    o, state, h = recurd.ops.chunk_gated_delta_rule(
        **{**x, "v": 2 * x["v"]},
        scale=0.25,
        cu_seqlens=cu_seqlens,
        output_final_state=True,
        state_v_first=True,
        output_h=True,
    )
    assert state is not None
    step, _ = recurd.ops.fused_recurrent_gated_delta_rule(
        **{name: each[:1, :1] for name, each in x.items()},
        initial_state=state[:1],
        state_v_first=True,
        use_qk_l2norm_in_kernel=True,
    )
    return -o, step, state, h


def check_equal(compiled: Any, *given: Any) -> None:
    for got, want in zip(compiled(*given), prefill_and_step(*given), strict=True):
        assert_same(got, want)


def test_one_graph_serves_every_length(torch: Any, device: str) -> None:
    compiled = torch.compile(prefill_and_step, fullgraph=True, dynamic=True, backend="aot_eager")
    check_equal(compiled, arguments(130, device, batch=3))
    with torch._dynamo.config.patch(error_on_recompile=True):
        check_equal(compiled, arguments(200, device, batch=5))


def test_lengths_are_read_when_it_runs(torch: Any, device: str) -> None:
    compiled = torch.compile(prefill_and_step, fullgraph=True, backend="aot_eager")
    for starts in ([0, 64, 192], [0, 1, 192]):
        check_equal(compiled, arguments(192, device), torch.tensor(starts, device=device))


def test_inductor_with_its_own_graphs(torch: Any, device: str) -> None:
    """There is no other arithmetic, so that Inductor has no kernel to build."""

    def step(x: dict[str, Any]) -> Any:
        return recurd.ops.chunk_gated_delta_rule(**x, output_final_state=True)

    options = {"triton.cudagraphs": device != "cpu"}
    compiled, x = torch.compile(step, fullgraph=True, options=options), arguments(9, device, 7)
    for _ in range(3):  # it warms up, records and replays
        x["v"].neg_()
        for got, want in zip(compiled(x), step(x), strict=True):
            assert_same(got, want)


def test_a_compiled_call_is_refused_like_any_other(torch: Any) -> None:
    x = arguments(5, "cpu")
    compiled = torch.compile(recurd.ops.chunk_gated_delta_rule, backend="aot_eager")
    with pytest.raises(recurd.InvalidError, match="k has 1 key heads"):
        compiled(**x | {"k": x["k"][:, :, :1]})


def test_tracers_see_the_operator(torch: Any) -> None:
    from torch.fx.experimental.proxy_tensor import make_fx

    traced: Any = make_fx(lambda x: prefill_and_step(x))(arguments(70, "cpu"))
    check_equal(traced, {name: x.flip(1) for name, x in arguments(70, "cpu").items()})


def test_meta_tensors_give_shapes(torch: Any) -> None:
    cu_seqlens = torch.empty(5, dtype=torch.int64, device="meta")
    o, step, state, h = prefill_and_step(arguments(200, "meta"), cu_seqlens)
    assert [tuple(each.shape) for each in (o, step, state, h)] == [
        (1, 200, 4, 128),
        (1, 1, 4, 128),
        (4, 4, 128, 128),
        (1, 7, 4, 128, 128),
    ]
