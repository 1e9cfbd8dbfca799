"""Times a forward and a backward pass of each operator, beside flash-linear-attention's (FLA's).

Both sides get the same tensors, and are replayed from a CUDA graph. The error is the largest of any
gradient's, against recurd's fp32 kernels. The memory is the most that the two passes allocate.
FLA runs with each of its settings, and has the least time and the least memory of any.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import operator_cases
import torch
from measuring import DEVICE, DTYPES, error, time_us
from operator_cases import SHAPES, Call, Shape, Tensors
from torch import Tensor

Passes = Callable[[], tuple[Tensor, ...]]
FORGETTING = 0.75

# What makes FLA faster, besides its defaults. Without recomputing, it keeps more from the forward.
FLA_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "kda": [{"safe_gate": True, "disable_recompute": keeps} for keeps in (False, True)],
    "rwkv7": [
        {"safe_gate": True, "chunk_size": 64, "disable_recompute": keeps} for keeps in (False, True)
    ],
}


class Figures(NamedTuple):
    us: float
    mebibytes: int
    error: float

    def __str__(self) -> str:
        return f"{self.us:8.0f} {self.mebibytes:6} {self.error:7.4f}"


def both_passes(bind: Callable[[Tensors], Call], inputs: Tensors, weights: list[Tensor]) -> Passes:
    """The gradients of all inputs, given `weights` as those of the output and the final state."""

    def run() -> tuple[Tensor, ...]:
        leaves = {name: each.detach().requires_grad_() for name, each in inputs.items()}
        results = bind(leaves)()
        typed = [each.to(result.dtype) for each, result in zip(weights, results, strict=True)]
        return tuple(torch.autograd.grad(results, list(leaves.values()), typed))

    return run


def measure(run: Passes, want: tuple[Tensor, ...]) -> Figures:
    worst = max(map(error, run(), want))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    mebibytes = (torch.cuda.max_memory_allocated() - before) >> 20
    return Figures(time_us([run]), mebibytes, worst)


def in_fp32(op: str, inputs: Tensors, weights: list[Tensor]) -> tuple[Tensor, ...]:
    wide = {name: each.float() for name, each in inputs.items()}
    return both_passes(functools.partial(operator_cases.ours, op, decode=False), wide, weights)()


def measure_fla(op: str, inputs: Tensors, weights: list[Tensor]) -> Figures:
    if op == "mamba2":  # FLA has none, and mapping the inputs is not counted against it
        op, inputs = "simple_gla", operator_cases.as_simple_gla(inputs)
    want, runs = in_fp32(op, inputs, weights), []
    for setting in [{}, *FLA_SETTINGS.get(op, [])]:
        theirs = functools.partial(operator_cases.theirs, op, decode=False, setting=setting)
        runs.append(measure(both_passes(theirs, inputs, weights), want))
    return min(runs)._replace(mebibytes=min(each.mebibytes for each in runs))


def compare(
    op: str, shape: Shape, batch: int, length: int, dtype: torch.dtype, *, with_fla: bool
) -> str:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        inputs = operator_cases.make_inputs(op, shape, batch, length, dtype, FORGETTING)
        d_output = torch.randn(batch, length, shape.value_heads, shape.value_dim, dtype=dtype)
    weights = [d_output, torch.randn_like(inputs["initial_state"])]
    bind = functools.partial(operator_cases.ours, op, decode=False)
    ours = measure(both_passes(bind, inputs, weights), in_fp32(op, inputs, weights))
    line = f"{op:<20} {f'{batch}x{length}':<8} {ours}"
    if with_fla:
        theirs = measure_fla(op, inputs, weights)
        line += f"  {theirs} {theirs.us / ours.us:6.2f}x"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=list(SHAPES), help="by default, all")
    parser.add_argument("--shapes", default="1x8192,8x1024", help="batch sizes and lengths")
    parser.add_argument("--heads", help="key and value heads, such as 2/8")
    parser.add_argument("--dtype", default="bf16", choices=DTYPES)
    parser.add_argument("--no-fla", action="store_true", help="time only recurd")
    arguments = parser.parse_args()
    if unknown := [op for op in arguments.operators if op not in SHAPES]:
        parser.error(f"there is no operator {unknown[0]!r}; there are {', '.join(SHAPES)}")
    # Otherwise FLA hands the work to other libraries, if they are installed.
    os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0")
    columns = f"{'us':>8} {'MiB':>6} {'error':>7}"
    print(f"{'operator':<20} {'shape':<8} {columns}  FLA's{columns[5:]} speedup")
    for op in arguments.operators:
        shape, dtype = SHAPES[op], DTYPES[arguments.dtype]
        if arguments.heads:
            key_heads, value_heads = map(int, arguments.heads.split("/"))
            shape = dataclasses.replace(shape, key_heads=key_heads, value_heads=value_heads)
        for size in arguments.shapes.split(","):
            batch, length = map(int, size.split("x"))
            line = compare(op, shape, batch, length, dtype, with_fla=not arguments.no_fla)
            print(line, flush=True)


if __name__ == "__main__":
    main()
