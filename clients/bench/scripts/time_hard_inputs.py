"""Time the prefills of the operators with a delta term on inputs that 16-bit operands get wrong.

Each time is given as a multiple of that of random inputs of the same shape, and each operator's
worst error is against the same call in fp32, which never reaches the tensor cores.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

import measuring
import operator_cases
import torch
from operator_cases import SHAPES, Tensors
from torch.nn import functional

import recurd.ops

OPERATORS = ("gated_delta_rule", "gated_delta_product", "kda", "rwkv7")


@dataclass(frozen=True)
class Case:
    directions: int = 0  # that a head's keys span; 0 for all
    alike: float = 0  # the mean cosine of two keys
    beta: float | None = None  # or RWKV-7's in-context rate
    forgetting: float = 0.75  # the share of heads that forget
    steepness: float = 1  # a factor on the gates
    every_other: int = 0  # stretch of this many tokens keeps its random keys
    v_first: bool = False


CASES = {
    "Random": Case(),
    "`[V, K]` states": Case(v_first=True),
    "No head forgets": Case(forgetting=0),
    "Gates of about -25 a token": Case(forgetting=1, steepness=500),
    "Keys with a mean cosine of 0.95": Case(alike=0.95),
    "One key, beta 0.99": Case(directions=1, beta=0.99),
    "The same, in every other 112 tokens": Case(directions=1, beta=0.99, every_other=112),
    "One key, beta 0.99, no head forgets": Case(directions=1, beta=0.99, forgetting=0),
    "One key, beta 1.99, no head forgets": Case(directions=1, beta=1.99, forgetting=0),
    "Random keys, beta 1.99, no head forgets": Case(beta=1.99, forgetting=0),
    "Keys of rank 4, no head forgets": Case(directions=4, forgetting=0),
}


def reshape_keys(keys: torch.Tensor, case: Case) -> torch.Tensor:
    """Of [batch, rows, heads, channels], and of unit length."""
    heads, channels = keys.shape[2:]
    hard = keys.float()
    if case.directions > 1:
        basis = torch.randn(heads, case.directions, channels)
        hard = torch.einsum("bthd,hdc->bthc", hard[..., : case.directions], basis)
    alike = 1 if case.directions == 1 else case.alike
    common = functional.normalize(torch.randn(heads, channels), dim=-1)
    hard = functional.normalize(alike**0.5 * common + (1 - alike) ** 0.5 * hard, dim=-1)
    if case.every_other:
        keeps = torch.arange(keys.shape[1]) // case.every_other % 2 == 1
        hard[:, keeps] = keys[:, keeps].float()
    return hard.to(keys.dtype)


def make_inputs(op: str, case: Case, batch: int, length: int, dtype: torch.dtype) -> Tensors:
    torch.manual_seed(0)
    x = operator_cases.make_inputs(op, SHAPES[op], batch, length, dtype, case.forgetting)
    x["w" if op == "rwkv7" else "g"] *= case.steepness
    if op == "rwkv7":
        unit = reshape_keys(-x["a"], case)
        rate = torch.rand_like(unit) if case.beta is None else case.beta
        return x | {"a": -unit, "b": unit * rate}
    beta = x["beta"] if case.beta is None else torch.full_like(x["beta"], case.beta)
    return x | {"k": reshape_keys(x["k"], case), "beta": beta}


def measure(
    op: str, case: Case, batch: int, length: int, dtype: torch.dtype
) -> tuple[float, float]:
    """The time in microseconds, and the error."""
    function = getattr(recurd.ops, f"chunk_{op}")
    options: dict[str, object] = {"output_final_state": True, "state_v_first": case.v_first}
    if SHAPES[op].steps > 1:
        options["num_householder"] = SHAPES[op].steps
    x = make_inputs(op, case, batch, length, dtype)
    want = function(**{name: each.float() for name, each in x.items()}, **options)
    error = max(map(measuring.error, function(**x, **options), want))
    return measuring.time_us([lambda: function(**x, **options)]), error


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=OPERATORS)
    parser.add_argument("--shapes", nargs="+", default=["1x8192", "8x1024"], metavar="BATCHxLENGTH")
    parser.add_argument("--dtype", choices=measuring.DTYPES, default="bf16")
    settings = parser.parse_args(arguments)
    torch.set_default_device(measuring.DEVICE)
    torch.set_grad_enabled(False)

    columns = {}
    for op in settings.operators:
        for shape in settings.shapes:
            batch, length = map(int, shape.split("x"))
            dtype = measuring.DTYPES[settings.dtype]
            results = [measure(op, case, batch, length, dtype) for case in CASES.values()]
            random_us = results[0][0]
            columns[f"`{op}`, {shape}"] = [
                f"{random_us:.0f} µs",
                *(f"{time_us / random_us:.2f}" for time_us, _ in results[1:]),
                f"{torch.tensor([error for _, error in results]).max():.4f}",
            ]
    print("| Input |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name, *cells in zip([*CASES, "Worst error"], *columns.values(), strict=True):
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
