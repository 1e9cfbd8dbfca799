"""Times decode steps of the gated delta rule, in place on pages that are laid out as vLLM's are.

A page holds a sequence's window, its [V, K] state and its ring. Times are in microseconds a layer.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from measuring import DEVICE, time_us

import recurd
import recurd.ops

OP = "gated_delta_rule"
LAYERS = 24
KEY_HEADS, VALUE_HEADS, DIM = 16, 32, 128
CONV_WIDTH = 4
CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * DIM
PAGE_ALIGNMENT = 4096
STATE_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def layer_step(batch: int, state_type: str, is_whole: bool) -> Callable[[], object]:
    """One layer's step, on pages of its own. A whole step convolves, and defers its writes."""
    dtype = STATE_TYPES[state_type]
    heads: dict[str, Any] = {"key_heads": KEY_HEADS, "value_heads": VALUE_HEADS}
    layer = recurd.Layer(OP, key_dim=DIM, value_dim=DIM, state_type=state_type, **heads)
    sizes = [
        (CONV_WIDTH - 1) * CHANNELS * torch.bfloat16.itemsize,
        VALUE_HEADS * DIM * DIM * dtype.itemsize,
        recurd.ops.ring_bytes(layer, DEVICE),
    ]
    sizes.append(-sum(sizes) % PAGE_ALIGNMENT)
    pages = torch.zeros(batch + 1, sum(sizes), dtype=torch.uint8, device=DEVICE)
    windows, states, rings, _ = pages.split(sizes, dim=1)
    states = states.view(dtype).unflatten(1, (VALUE_HEADS, DIM, DIM)).normal_(0, 0.1)

    packed = normal(batch, CHANNELS)
    inputs: dict[str, Any]
    if is_whole:
        inputs = {
            "mixed_qkv": packed,
            "conv_weight": normal(CHANNELS, CONV_WIDTH),
            "conv_states": windows.view(torch.bfloat16).unflatten(1, (-1, CHANNELS)),
            "rings": rings,
        }
    else:
        parts = packed.unflatten(1, (-1, DIM)).split([KEY_HEADS, KEY_HEADS, VALUE_HEADS], dim=1)
        inputs = dict(zip("qkv", parts, strict=True))
    return functools.partial(
        recurd.ops.advance,
        OP,
        states,
        1 + torch.randperm(batch, dtype=torch.int32, device=DEVICE),
        state_v_first=True,
        null_index=0,
        out=normal(batch, VALUE_HEADS, DIM),
        g=normal(batch, VALUE_HEADS),
        beta=normal(batch, VALUE_HEADS),
        A_log=normal(VALUE_HEADS).float() - 3,
        dt_bias=normal(VALUE_HEADS),
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **inputs,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", type=int, nargs="*", default=[1, 8, 64, 256])
    batches = parser.parse_args().batches

    print(f"{'batch':32}" + "".join(f"{batch:8}" for batch in batches))
    for is_whole, name in ((True, "convolution and ring"), (False, "plain")):
        for state_type in STATE_TYPES:
            times = (
                time_us([layer_step(batch, state_type, is_whole) for _ in range(LAYERS)])
                for batch in batches
            )
            print(f"{f'{state_type} state, {name}':32}" + "".join(f"{us:8.1f}" for us in times))


if __name__ == "__main__":
    main()
