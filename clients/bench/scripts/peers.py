"""Other libraries on the gated delta rule's cases from recurd-bench, timed as it times them.

They are flash-linear-attention (FLA), and FlashQLA and FlashInfer where those are installed. Run as
a program, this compiles one share of the configurations that FLA's autotuner will try.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import operator_cases
import torch
import triton.testing
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from measuring import DEVICE, DTYPES, error, time_us
from operator_cases import Call, Shape, Tensors

Case = dict[str, Any]

MOST_DIFFERENCE = 0.02  # between another peer's output and FLA's


def prepare() -> None:
    """Prints the versions, and has the autotuner give a configuration 25 ms rather than 125."""
    print(
        ", ".join(f"{name} {sys.modules[name].__version__}" for name in ("fla", "torch", "triton"))
    )
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=5, rep=20)


def make_inputs(case: Case, dtype: str, forgetting: float) -> Tensors:
    """Packed into a batch of one for a prefill; a batch of single tokens for a decode."""
    lengths = case["lengths"]
    shape = Shape(case["key_heads"], case["value_heads"], case["key_dim"], case["value_dim"])
    batch, length = (1, sum(lengths)) if case["mode"] == "prefill" else (len(lengths), 1)
    with torch.device(DEVICE):
        inputs = operator_cases.make_inputs(
            "gated_delta_rule", shape, batch, length, DTYPES[dtype], forgetting
        )
        if case["mode"] == "prefill":
            inputs["initial_state"] = torch.randn(len(lengths), *inputs["initial_state"].shape[1:])
            inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)])
    return inputs


def advance(inputs: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    packed = "cu_seqlens" in inputs
    operator = chunk_gated_delta_rule if packed else fused_recurrent_gated_delta_rule
    with torch.no_grad():
        output, state = operator(**inputs, output_final_state=True)
    return output, state


def time_fla(case: Case, dtype: str, forgetting: float) -> float:
    """Microseconds per layer."""
    layers = [make_inputs(case, dtype, forgetting) for _ in range(case.get("layers", 1))]
    return time_us([functools.partial(advance, inputs) for inputs in layers])


def _flashqla(x: Tensors) -> Call:
    function = importlib.import_module("flash_qla").chunk_gated_delta_rule
    scale = x["q"].shape[-1] ** -0.5
    return lambda: function(**x, scale=scale, output_final_state=True, auto_cp=True)


def _flashinfer(x: Tensors) -> Call:
    """It takes tokens without a batch, gates as factors, and states with their values first."""
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    own = {name: x[name][0] for name in ("q", "k", "v", "beta")} | {
        "g": x["g"][0].exp(),
        "initial_state": x["initial_state"].transpose(-1, -2).contiguous(),
        "cu_seqlens": x["cu_seqlens"],
    }
    return lambda: function(**own, output_final_state=True)


OTHERS = {"flash_qla": _flashqla, "flashinfer": _flashinfer}
INSTALLED = [name for name in OTHERS if importlib.util.find_spec(name)]


def time_other(peer: str, case: Case, dtype: str, forgetting: float) -> float:
    """Microseconds for a prefill. The time counts only if the output agrees with FLA's."""
    inputs = make_inputs(case, dtype, forgetting)
    want = advance(inputs)[0]
    with torch.no_grad():
        call = OTHERS[peer](inputs)
        difference = error(call()[0].view_as(want), want)
        if not difference <= MOST_DIFFERENCE:
            raise ArithmeticError(f"its output differs from FLA's by {difference:.2g}")
        return time_us([call])


def fla_errors(case: Case, dtype: str, heads: list[int], dump: Path) -> tuple[float, float]:
    """FLA's error in the output and in the state, on the heads that `recurd-bench --dump` wrote.

    Heads never mix, so those are set among random others, and FLA runs the case's own shape.
    """
    inputs = make_inputs(case, dtype, forgetting=1)
    group = case["value_heads"] // case["key_heads"]

    def load(name: str, like: torch.Tensor, axis: int, as_type: torch.dtype) -> torch.Tensor:
        shape = [len(heads) if i == axis else size for i, size in enumerate(like.shape)]
        data = bytearray(dump.with_suffix(f".{name}").read_bytes())
        return torch.frombuffer(data, dtype=as_type).view(shape).to(DEVICE)

    for name in ("q", "k", "v", "g", "beta", "initial_state"):
        tensor, axis = inputs[name], 1 if name == "initial_state" else 2
        dumped = load(name, tensor, axis, tensor.dtype)
        for place, head in enumerate(heads):
            index = head // group if name in ("q", "k") else head
            tensor.select(axis, index).copy_(dumped.select(axis, place))

    output, state = advance(inputs)
    return (
        error(output[:, :, heads], load("o", output, 2, torch.float32)),
        error(state[:, heads], load("final_state", state, 1, torch.float32)),
    )


def compile_share(case: Case, dtype: str, share: int, shares: int) -> None:
    """Fills Triton's disk cache. Nothing is timed, since other processes are on the GPU too."""
    turns = itertools.count()

    def compile_if_ours(run: Callable[[], None], **_: Any) -> list[float]:
        if next(turns) % shares != share:
            return [1.0] * 3
        run()
        return [0.0] * 3  # the autotuner then goes on with one that is already compiled

    triton.testing.do_bench = compile_if_ours
    advance(make_inputs(case, dtype, forgetting=1))


if __name__ == "__main__":
    compile_share(**json.loads(sys.argv[1]))
