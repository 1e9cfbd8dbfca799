"""Each operator's benchmark shape and inputs, its formula in float64, and both sides' calls."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Tensors = dict[str, Tensor]
Call = Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Shape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    steps: int = 1


SHAPES = {
    "gated_delta_rule": Shape(16, 32, 128, 128),
    "gated_delta_product": Shape(32, 32, 128, 128, steps=2),
    "kda": Shape(32, 32, 128, 128),
    "gla": Shape(32, 32, 128, 128),
    "simple_gla": Shape(80, 80, 128, 64),
    "mamba2": Shape(1, 80, 128, 64),
    "rwkv6": Shape(64, 64, 64, 64),
    "rwkv7": Shape(40, 40, 64, 64),
}

# What may speed up flash-linear-attention's prefill, besides its defaults.
FLA_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "kda": [{"safe_gate": True}, {"safe_gate": True, "chunk_size": 32}],
    "simple_gla": [{"chunk_size": 128}],
    "mamba2": [{"chunk_size": 128}],
    "rwkv6": [{"chunk_size": 32}],
    "rwkv7": [{"safe_gate": True, "chunk_size": size} for size in (16, 32, 64)],
}


def make_inputs(
    op: str, shape: Shape, batch: int, length: int, dtype: torch.dtype, forgetting: float
) -> Tensors:
    """Under the names that the operator's functions take, on the default device."""
    heads, rows = shape.value_heads, length * shape.steps

    def units(count: int) -> Tensor:
        vectors = torch.randn(batch, count, shape.key_heads, shape.key_dim)
        return functional.normalize(vectors, dim=-1).to(dtype)

    q, k, v = units(length), units(rows), torch.randn(batch, rows, heads, shape.value_dim).to(dtype)
    forgets = torch.randperm(heads) < round(forgetting * heads)
    by_channel = op in ("kda", "gla", "rwkv6", "rwkv7")
    noise = torch.randn(batch, length, heads, shape.key_dim if by_channel else 1)
    g = (functional.logsigmoid(noise) / 16 * forgets[:, None]).squeeze(-1)
    inputs = {"q": q, "k": k, "v": v, "g": g}
    if op in ("gated_delta_rule", "gated_delta_product", "kda"):
        inputs["beta"] = torch.randn(batch, rows, heads).sigmoid()
    elif op == "mamba2":
        step = functional.softplus(noise.squeeze(-1))
        inputs = {"x": v, "B": k, "C": q, "dt": step, "A": forgets / -16.0}
    elif op == "rwkv6":
        inputs = {"r": q, "k": k, "v": v, "w": g, "u": torch.randn(heads, shape.key_dim).to(dtype)}
    elif op == "rwkv7":
        unit = units(length)
        inputs = {"r": q, "k": k, "v": v, "w": g, "a": -unit, "b": unit * torch.rand_like(unit)}
    return inputs | {"initial_state": torch.randn(batch, heads, shape.key_dim, shape.value_dim)}


def _scale(op: str) -> float:
    return 1.0 if op == "mamba2" else 1 / math.sqrt(SHAPES[op].key_dim)


def _as_simple_gla(x: Tensors) -> Tensors:
    q, k = (x[name].expand(-1, -1, len(x["A"]), -1).contiguous() for name in "CB")
    v = (x["x"] * x["dt"].unsqueeze(-1)).to(q.dtype)
    return {"q": q, "k": k, "v": v, "g": x["dt"] * x["A"], "initial_state": x["initial_state"]}


def reference(op: str, inputs: Tensors) -> tuple[Tensor, Tensor]:
    """Token by token, in float64."""
    x, shape = {name: each.double() for name, each in inputs.items()}, SHAPES[op]
    x = _as_simple_gla(x) if op == "mamba2" else x
    q, k = (
        each.repeat_interleave(shape.value_heads // each.shape[2], dim=2)
        for each in (x["r" if "r" in x else "q"], x["k"])
    )
    gates = x["w" if "w" in x else "g"]
    decay = gates.exp().view(*gates.shape[:3], -1, 1)
    state, outputs = x["initial_state"], []

    def read(vector: Tensor, matrix: Tensor) -> Tensor:
        return (vector.unsqueeze(-1) * matrix).sum(-2, keepdim=True)

    for t in range(q.shape[1]):
        old, state = state, decay[:, t] * state
        for row in range(t * shape.steps, (t + 1) * shape.steps):
            value = x["v"][:, row, :, None]
            if "beta" in x:
                value = x["beta"][:, row, :, None, None] * (value - read(k[:, row], state))
            written = k[:, row, :, :, None] * value
            state = state + written
        if op == "rwkv7":
            state = state + x["b"][:, t, :, :, None] * read(x["a"][:, t], old)
        outputs.append(read(q[:, t], old + x["u"][..., None] * written if op == "rwkv6" else state))
    return _scale(op) * torch.stack(outputs, dim=1).squeeze(-2), state


def _bind(package: Any, op: str, x: Tensors, decode: bool, **keywords: Any) -> Call:
    function = getattr(package, f"fused_recurrent_{op}" if decode else f"chunk_{op}")
    if decode and op == "gla":
        x = {"gk" if name == "g" else name: each for name, each in x.items()}
    if op == "gated_delta_product":
        keywords["num_householder"] = SHAPES[op].steps
    return lambda: function(**x, **keywords, output_final_state=True)


def ours(op: str, inputs: Tensors, decode: bool) -> Call:
    scale = {} if op == "mamba2" else {"scale": _scale(op)}
    return _bind(importlib.import_module("recurd.ops"), op, inputs, decode, **scale)


def theirs(op: str, inputs: Tensors, decode: bool, setting: dict[str, Any]) -> Call:
    """What flash-linear-attention lacks is mapped onto what it has, outside the timed call."""
    scale, steps = _scale(op), SHAPES[op].steps
    if op == "mamba2":
        op, inputs = "simple_gla", _as_simple_gla(inputs)
    elif op == "gated_delta_product" and decode:  # decay at the first step, and read at the last
        q = functional.pad(inputs["q"], (0, 0, 0, 0, steps - 1, 0))
        g = functional.pad(inputs["g"], (0, 0, 0, steps - 1))
        op, inputs = "gated_delta_rule", inputs | {"q": q, "g": g}
    package = importlib.import_module(f"fla.ops.{op}")
    return _bind(package, op, inputs, decode, scale=scale, **setting)
