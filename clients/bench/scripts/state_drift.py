#!/usr/bin/env python3
"""Measures how far a bf16 state drifts from an fp32 one that takes the same tokens, one by one.

Each figure is RMS(bf16's outputs - fp32's) / RMS(fp32's), over the 64 steps up to a position. The
inputs are fp32, so the state's rounding is the only difference. It starts a CPU daemon of its own.
"""

import argparse
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

import recurd

Array: TypeAlias = NDArray[np.float32]

OPERATORS = "gated_delta_rule gated_delta_product kda simple_gla mamba2 gla rwkv6 rwkv7"
HORIZONS = (20, 300, 5000)  # a head for each: the tokens in which it forgets by 1/e
WINDOW = 64
HEADS = len(HORIZONS)


def tokens(op: str, dim: int, rng: np.random.Generator) -> Iterator[dict[str, Array]]:
    """Unit keys and queries, normal values, and rates that are the sigmoid of a normal."""

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, dtype=np.float32)

    def unit(rows: int = 1) -> Array:
        x = normal(rows, HEADS, dim)
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    def rate(*shape: int) -> Array:
        return 1 / (1 + np.exp(-normal(*shape)))

    speed = -1 / np.array(HORIZONS, dtype=np.float32)
    bonus = normal(HEADS, dim)
    rows = 2 if op == "gated_delta_product" else 1
    while True:
        q, k, v = unit(), unit(rows), normal(rows, HEADS, dim)
        size, by_channel = 2 * rate(1, HEADS), 2 * rate(1, HEADS, dim) * speed[:, None]
        if op == "mamba2":
            yield {"C": q, "B": k, "x": v, "dt": size, "A": speed}
        elif op == "rwkv6":
            yield {"r": q, "k": k, "v": v, "w": by_channel, "u": bonus}
        elif op == "rwkv7":
            yield {"r": q, "k": k, "v": v, "w": by_channel, "kk": unit(), "a": rate(1, HEADS, dim)}
        else:
            inputs = {"q": q, "k": k, "v": v}
            inputs["g"] = by_channel if op in ("gla", "kda") else size * speed
            yield inputs if op.endswith("gla") else {**inputs, "beta": rate(rows, HEADS)}


def measure(client: recurd.Client, op: str, dim: int, positions: list[int]) -> list[Array]:
    """Each head's drift at each position."""
    layers = [
        recurd.Layer(
            op,
            key_heads=HEADS,
            value_heads=HEADS,
            key_dim=dim,
            value_dim=dim,
            num_householder=2 if op == "gated_delta_product" else 0,
            state_type=state_type,
        )
        for state_type in ("float32", "bfloat16")
    ]
    model = client.define(op, layers)
    source = tokens(op, dim, np.random.default_rng(0))
    squares = np.zeros((max(positions), 2, HEADS), dtype=np.float32)
    with model.attach() as attachment, attachment.lease(model.open(op)) as lease:
        slots = np.array([lease.slot], dtype=np.int32)
        for step in squares:
            inputs = next(source)
            exact, rounded = (attachment.advance(layer, slots, **inputs)[0] for layer in (0, 1))
            step[:] = np.square([rounded - exact, exact]).sum(axis=-1)
    sums = (squares[max(end - WINDOW, 0) : end].sum(axis=0) for end in positions)
    return [np.sqrt(error / size) for error, size in sums]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=OPERATORS.split())
    parser.add_argument("--positions", type=int, nargs="+", default=[256, 8192])
    parser.add_argument("--dim", type=int, default=128, help="K and V")
    arguments = parser.parse_args()
    if min(arguments.positions) < 1:
        parser.error("a position must be at least 1")

    print(f"{'operator':20} {'position':>8}", *(f"{f'1/e in {n}':>12}" for n in HORIZONS))
    try:
        with recurd.serve(device="cpu") as client:
            for op in arguments.operators:
                drifts = measure(client, op, arguments.dim, arguments.positions)
                for position, heads in zip(arguments.positions, drifts, strict=True):
                    print(f"{op:20} {position:8}", *(f"{x:12.4f}" for x in heads), flush=True)
    except recurd.Error as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
