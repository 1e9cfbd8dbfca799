"""Inputs for every operator, and all of their formulas in float64, token by token."""

import numpy as np
from support import as_float64

import recurd

OPS = [
    "gated_delta_rule",
    "gated_delta_product",
    "kda",
    "simple_gla",
    "mamba2",
    "gla",
    "rwkv6",
    "rwkv7",
]
STEPS = 2  # of the delta product
PARAMETERS = {"u", "A", "D", "dt_bias"}
MAIN = {"q", "r", "k", "v", "x", "B", "C", "z", "a", "b"}


def make_layer(op, **extras):
    steps = STEPS if op == "gated_delta_product" else 0
    return recurd.Layer(
        op, key_heads=2, value_heads=4, key_dim=16, value_dim=24, num_householder=steps, **extras
    )


def options(op):
    return {"gated_delta_product": {"num_householder": STEPS}, "mamba2": {"dt_softplus": True}}.get(
        op, {}
    )


def make_inputs(op, tokens, seed=0):
    """[T, H, D] arrays, and parameters that depend on neither the length nor the seed."""
    random, fixed = np.random.default_rng([seed, tokens]), np.random.default_rng(7)
    rows = tokens * (STEPS if op == "gated_delta_product" else 1)

    def unit(count):
        vectors = random.standard_normal((count, 2, 16))
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    q, k, v = unit(tokens), unit(rows), random.standard_normal((rows, 4, 24))
    by_head, by_channel = -0.2 * random.random((tokens, 4)), -0.3 * random.random((tokens, 4, 16))
    beta, kk = random.random((rows, 4)), unit(tokens)
    inputs = {
        "gated_delta_rule": {"q": q, "k": k, "v": v, "g": by_head, "beta": beta},
        "gated_delta_product": {"q": q, "k": k, "v": v, "g": by_head, "beta": beta},
        "kda": {"q": q, "k": k, "v": v, "g": by_channel, "beta": beta},
        "simple_gla": {"q": q, "k": k, "v": v, "g": by_head},
        "gla": {"q": q, "k": k, "v": v, "g": by_channel},
        "rwkv6": {"r": q, "k": k, "v": v, "w": by_channel, "u": fixed.standard_normal((4, 16))},
        "rwkv7": {"r": q, "k": k, "v": v, "w": by_channel, "a": -kk, "b": 0.6 * kk},
        "mamba2": {"x": v, "B": k, "C": q, "dt": 10 * by_head, "z": random.standard_normal(v.shape)}
        | {"A": -fixed.random(4), "D": fixed.random(4), "dt_bias": fixed.random(4)},
    }[op]
    return {name: array.astype(np.float32) for name, array in inputs.items()}


def rows(op, inputs, start, end):
    def cut(name, array):
        per_token = STEPS if op == "gated_delta_product" and name in ("k", "v", "beta") else 1
        return array if name in PARAMETERS else array[start * per_token : end * per_token]

    return {name: cut(name, array) for name, array in inputs.items()}


def silu(x):
    return x / (1 + np.exp(-x))


def reference(op, inputs, state=None, scale=0.25):
    """Returns the output and the final state."""
    x = {name: as_float64(array) for name, array in inputs.items()}
    if op == "mamba2":
        step = np.logaddexp(0, x["dt"] + x["dt_bias"])
        mapped = {"q": x["C"], "k": x["B"], "v": x["x"] * step[..., None], "g": step * x["A"]}
        y, state = reference("simple_gla", mapped, state, scale=1)
        return (y + x["D"][:, None] * x["x"]) * silu(x["z"]), state

    for name in {"q", "r", "k", "a", "b"} & set(x):
        x[name] = np.repeat(x[name], 2, axis=1)
    q, k, v = x.get("q", x.get("r")), x["k"][..., None], x["v"][:, :, None]
    gates = x.get("g", x.get("w", np.zeros((len(q), 4))))
    decay = np.exp(gates[..., None] if gates.ndim == 3 else gates[..., None, None])
    h = np.zeros((4, 16, 24)) if state is None else as_float64(state)
    o = np.empty((len(q), 4, 24))
    for t in range(len(q)):
        old, h = h, decay[t] * h
        for row in range(t * len(k) // len(q), (t + 1) * len(k) // len(q)):
            written = v[row]
            if "beta" in x:
                written = x["beta"][row][:, None, None] * (written - k[row].swapaxes(1, 2) @ h)
            h = h + k[row] * written
        if op == "rwkv7":
            h = h + x["b"][t][..., None] * (x["a"][t][:, None] @ old)
        read = old + x["u"][..., None] * k[t] * v[t] if op == "rwkv6" else h
        o[t] = scale * (q[t][:, None] @ read)[:, 0]
    return o, h
