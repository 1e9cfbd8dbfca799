"""flash-linear-attention (FLA) on the cases of recurd-bench, timed the way that it times them.

Run as a program, this compiles one share of the configurations that FLA's autotuner will try.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import graph_timer
import torch
import triton.testing
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch.nn import functional

Case = dict[str, Any]
Tensors = dict[str, torch.Tensor]

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def versions() -> str:
    names = ("fla", "torch", "triton")
    return ", ".join(f"{name} {sys.modules[name].__version__}" for name in names)


def shorten_autotuning() -> None:
    """Gives each configuration 25 ms rather than 125, which is still tens of runs."""
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=5, rep=20)


def make_inputs(case: Case, dtype: str, forgetting: float) -> Tensors:
    """Packed into a batch of one for a prefill; a batch of single tokens for a decode."""
    lengths, heads = case["lengths"], case["value_heads"]
    lead = (1, sum(lengths)) if case["mode"] == "prefill" else (len(lengths), 1)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device=DEVICE)

    def unit_vectors() -> torch.Tensor:
        vectors = normal(*lead, case["key_heads"], case["key_dim"])
        return functional.normalize(vectors, dim=-1).to(DTYPES[dtype])

    forgets = torch.randperm(heads, device=DEVICE) < round(forgetting * heads)
    inputs = {
        "q": unit_vectors(),
        "k": unit_vectors(),
        "v": normal(*lead, heads, case["value_dim"]).to(DTYPES[dtype]),
        "g": functional.logsigmoid(normal(*lead, heads)) / 16 * forgets,
        "beta": normal(*lead, heads).sigmoid(),
        "initial_state": normal(len(lengths), heads, case["key_dim"], case["value_dim"]),
    }
    if case["mode"] == "prefill":
        inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)
    return inputs


def advance(inputs: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    packed = "cu_seqlens" in inputs
    operator = chunk_gated_delta_rule if packed else fused_recurrent_gated_delta_rule
    with torch.no_grad():
        output, state = operator(**inputs, output_final_state=True)
    return output, state


def time_case(case: Case, dtype: str, forgetting: float) -> float:
    """Microseconds per layer, by replaying a CUDA graph."""
    layers = [make_inputs(case, dtype, forgetting) for _ in range(case.get("layers", 1))]
    return graph_timer.time_us([functools.partial(advance, inputs) for inputs in layers])


def _load(path: Path, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if path.stat().st_size != size:
        raise ValueError(f"{path} should have {size} bytes")
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).view(shape).to(DEVICE)


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm())


def errors(case: Case, dtype: str, heads: list[int], dump: Path) -> tuple[float, float]:
    """The output's and the state's error on the heads that `recurd-bench --dump` wrote.

    Heads never mix, so those are set among random others, and FLA runs the case's own shape.
    """
    inputs = make_inputs(case, dtype, forgetting=1)
    group = case["value_heads"] // case["key_heads"]

    def load(name: str, like: torch.Tensor, axis: int, as_type: torch.dtype) -> torch.Tensor:
        shape = [len(heads) if i == axis else size for i, size in enumerate(like.shape)]
        return _load(dump.with_suffix(f".{name}"), as_type, shape)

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
