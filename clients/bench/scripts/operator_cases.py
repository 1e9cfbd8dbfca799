"""Each operator's benchmark shape and inputs, and its call in recurd and flash-linear-attention."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Tensors = dict[str, Any]  # a call's tensors and options, by name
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


def as_simple_gla(x: Tensors) -> Tensors:
    q, k = (x[name].expand(-1, -1, len(x["A"]), -1).contiguous() for name in "CB")
    v = (x["x"] * x["dt"].unsqueeze(-1)).to(q.dtype)
    return {"q": q, "k": k, "v": v, "g": x["dt"] * x["A"], "initial_state": x["initial_state"]}


def _bind(package: Any, op: str, x: Tensors, decode: bool, **keywords: Any) -> Call:
    form = keywords.pop("form", "fused_recurrent" if decode else "chunk")
    function = getattr(package, f"{form}_{op}")
    if decode and op == "gla":
        x = {"gk" if name == "g" else name: each for name, each in x.items()}
    return lambda: function(**x, **keywords, output_final_state=True)


def options(op: str) -> dict[str, Any]:
    """What a call takes besides its inputs. The default scale differs between functions."""
    steps = {"num_householder": SHAPES[op].steps} if op == "gated_delta_product" else {}
    return {} if op == "mamba2" else {"scale": SHAPES[op].key_dim ** -0.5, **steps}


def ours(op: str, inputs: Tensors, decode: bool) -> Call:
    """With `decode`, the function that runs token by token."""
    return _bind(importlib.import_module("recurd.ops"), op, inputs, decode, **options(op))


def theirs(op: str, inputs: Tensors, decode: bool, setting: dict[str, Any]) -> Call:
    """What flash-linear-attention lacks is mapped onto what it has, outside the timed call."""
    keywords = options(op) | setting
    if op == "mamba2":
        op, inputs, keywords = "simple_gla", as_simple_gla(inputs), keywords | {"scale": 1.0}
    elif op == "gated_delta_product" and decode:  # decay at the first step, and read at the last
        others = keywords.pop("num_householder") - 1
        q = functional.pad(inputs["q"], (0, 0, 0, 0, others, 0))
        g = functional.pad(inputs["g"], (0, 0, 0, others))
        op, inputs = "gated_delta_rule", inputs | {"q": q, "g": g}
    return _bind(importlib.import_module(f"fla.ops.{op}"), op, inputs, decode, **keywords)
