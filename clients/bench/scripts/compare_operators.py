"""Every operator of recurd.ops beside flash-linear-attention (FLA), on the very same tensors.

compare_fla.py runs this for --operators. FLA is timed in each of its settings, and counts with the
fastest whose error is within recurd's own bound.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import operator_cases
import torch
from measuring import DEVICE, DTYPES, error, time_us
from operator_cases import FLA_SETTINGS, SHAPES, Call, Tensors

Row = dict[str, Any]
Part = Callable[[str], contextlib.AbstractContextManager[None]]
"""Surrounds work whose failure is to be noted, while the rest goes on."""

BOUNDS = {"bf16": 0.008, "fp16": 0.005}
PREFILLS = [(1, 8192), (8, 1024)]
DECODE_LAYERS = 24
DECODE_STATE_BYTES = 8 << 30  # fewer layers rather than more than this
COPY_BYTES = 1 << 30
HEADING = (
    f"{'operator':<20} {'shape':<9} {'FLA us':>8} {'us':>8} speedup {'o err':>7} {'S err':>7}"
    "  errors over FLA's; its setting, or our share of a copy"
)


def copy_bytes_per_us() -> float:
    """Read and written. In a graph a plain copy is far slower than a kernel, so one negates."""
    source, target = torch.empty(2, COPY_BYTES // 4, dtype=torch.float32)
    negate = functools.partial(torch.neg, source, out=target)
    return 2 * COPY_BYTES / time_us([negate])


def measure(calls: list[Call], want: tuple[torch.Tensor, torch.Tensor]) -> Row:
    """The time of one call, and the errors of the first."""
    output, state = calls[0]()
    got = (output[:, -want[0].shape[1] :], state)
    errors = [error(g, w) for g, w in zip(got, want, strict=True)]
    return {"time_us": time_us(calls), "errors": errors}


def is_within(row: Row, bound: float) -> bool:
    return all(each <= bound for each in row["errors"])  # a NaN is not


def compare_case(op: str, layers: list[Tensors], decode: bool, bound: float, part: Part) -> Row:
    want = operator_cases.reference(op, layers[0])
    row: Row = {"fla_settings": []}
    with part(f"recurd's {op}"):
        row["recurd"] = measure([operator_cases.ours(op, x, decode) for x in layers], want)
        if not is_within(row["recurd"], bound):
            raise ArithmeticError(f"the errors {row['recurd']['errors']} are out of bounds")
    for setting in [{}, *([] if decode else FLA_SETTINGS.get(op, []))]:
        # A setting that FLA refuses for this shape is no failure of the comparison.
        with contextlib.suppress(Exception) if setting else part(f"FLA's {op}"):
            calls = [operator_cases.theirs(op, x, decode, setting) for x in layers]
            row["fla_settings"].append(measure(calls, want) | {"setting": setting})
    right = [each for each in row["fla_settings"] if is_within(each, bound)]
    if candidates := right or row["fla_settings"][:1]:
        row["fla"] = min(candidates, key=lambda each: each["time_us"])
    return row


def error_ratios(row: Row) -> list[float]:
    ours, theirs = (row.get(side, {}).get("errors", [math.nan] * 2) for side in ("recurd", "fla"))
    # A step's state is float32 on both sides, where the last bit is all that differs.
    return [a / max(b, 1e-5) for a, b in zip(ours, theirs, strict=True)]


def format_row(row: Row) -> str:
    ours, theirs = (row.get(side, {}).get("time_us", math.nan) for side in ("recurd", "fla"))
    errors = row.get("recurd", {}).get("errors", [math.nan] * 2)
    shape = f"{row['batch']}x{row['length']}"
    line = f"{row['op']:<20} {shape:<9} {theirs:8.1f} {ours:8.1f} {theirs / ours:6.2f}x"
    line += "".join(f" {each:7.1e}" for each in errors)
    line += " " + "".join(f" {ratio:4.2f}" for ratio in error_ratios(row))
    if "copy_us" in row:
        return f"{line}  {row['copy_us'] / ours:.1%} of a copy"
    return f"{line}  {row.get('fla', {}).get('setting') or 'defaults'}"


def compare(arguments: argparse.Namespace, part: Part) -> list[Row]:
    ops = list(SHAPES) if arguments.operators == "all" else arguments.operators.split(",")
    if unknown := [op for op in ops if op not in SHAPES]:
        raise RuntimeError(f"there is no operator {unknown[0]!r}; there are {', '.join(SHAPES)}")
    batches = [] if arguments.batches == "none" else arguments.batches.split(",")
    shapes = PREFILLS * (arguments.cases != "none") + [(int(batch), 1) for batch in batches]
    dtype, bound, rows = DTYPES[arguments.dtype], BOUNDS[arguments.dtype], []

    print(HEADING)
    with torch.no_grad(), torch.device(DEVICE):
        copy_rate = copy_bytes_per_us()
    print(f"a copy moves {copy_rate / 1000:.0f} GB/s")
    for op in ops:
        for batch, length in shapes:
            torch.manual_seed(0)
            make = functools.partial(
                operator_cases.make_inputs,
                op,
                SHAPES[op],
                batch,
                length,
                dtype,
                arguments.forgetting,
            )
            row: Row = {"op": op, "batch": batch, "length": length}
            with torch.device(DEVICE):
                layers = [make()]
                if length == 1:
                    size = layers[0]["initial_state"].nbytes
                    layers += [
                        make() for _ in range(min(DECODE_LAYERS, DECODE_STATE_BYTES // size) - 1)
                    ]
                    moved = size + sum(tensor.nbytes for tensor in layers[0].values())
                    row["copy_us"] = moved / copy_rate
            with torch.no_grad():
                rows.append(row | compare_case(op, layers, length == 1, bound, part))
            print(format_row(rows[-1]), flush=True)
            del layers
            torch.cuda.empty_cache()
    return rows
