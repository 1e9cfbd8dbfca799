"""Times a forward and a backward pass of each operator, beside flash-linear-attention's (FLA's).

Both sides get the same tensors, and are replayed from a CUDA graph. The error is the largest of any
gradient's, against recurd's fp32 kernels. The memory is the most that the two passes allocate.
"""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable

import operator_cases
import torch
from measuring import DEVICE, DTYPES, error, time_us
from operator_cases import SHAPES, Call, Tensors
from torch import Tensor

Passes = Callable[[], tuple[Tensor, ...]]
FORGETTING = 0.75


def both_passes(bind: Callable[[Tensors], Call], inputs: Tensors, weights: list[Tensor]) -> Passes:
    """The gradients of all inputs, given `weights` as those of the output and the final state."""

    def run() -> tuple[Tensor, ...]:
        leaves = {name: each.detach().requires_grad_() for name, each in inputs.items()}
        results = bind(leaves)()
        typed = [each.to(result.dtype) for each, result in zip(weights, results, strict=True)]
        return tuple(torch.autograd.grad(results, list(leaves.values()), typed))

    return run


def measure(run: Passes, want: tuple[Tensor, ...]) -> tuple[float, str]:
    """The time, and a line that also has the memory and the error."""
    worst = max(map(error, run(), want))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    mebibytes = (torch.cuda.max_memory_allocated() - before) >> 20
    elapsed_us = time_us([run])
    return elapsed_us, f"{elapsed_us:8.0f} {mebibytes:6} {worst:7.4f}"


def compare(op: str, batch: int, length: int, dtype: torch.dtype, *, with_fla: bool) -> str:
    torch.manual_seed(0)
    shape = SHAPES[op]
    with torch.device(DEVICE):
        inputs = operator_cases.make_inputs(op, shape, batch, length, dtype, FORGETTING)
        d_output = torch.randn(batch, length, shape.value_heads, shape.value_dim, dtype=dtype)
    weights = [d_output, torch.randn_like(inputs["initial_state"])]
    ours = functools.partial(operator_cases.ours, op, decode=False)
    theirs = functools.partial(operator_cases.theirs, op, decode=False, setting={})
    want = both_passes(ours, {name: each.float() for name, each in inputs.items()}, weights)()
    our_us, line = measure(both_passes(ours, inputs, weights), want)
    if with_fla:
        their_us, their_line = measure(both_passes(theirs, inputs, weights), want)
        line += f"  {their_line} {their_us / our_us:6.2f}x"
    return f"{op:<20} {f'{batch}x{length}':<8} {line}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=list(SHAPES), help="by default, all")
    parser.add_argument("--shapes", default="1x8192,8x1024", help="batch sizes and lengths")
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
        for shape in arguments.shapes.split(","):
            batch, length = map(int, shape.split("x"))
            dtype = DTYPES[arguments.dtype]
            print(compare(op, batch, length, dtype, with_fla=not arguments.no_fla), flush=True)


if __name__ == "__main__":
    main()
