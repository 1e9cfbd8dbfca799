"""State tuning: teaches a frozen model a few texts through its initial states alone.

The states are trained with recurd.ops, and then given to a sequence in the daemon. Each text is
decoded from a fork of that sequence, after its first words. The model reads bytes, and its weights
are random, so all that it knows is in the states.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import recurd

TEXTS = [
    b"A state is a matrix for each head.",
    b"Forks share whatever came before.",
    b"Gates decide how quickly we forget.",
]
PROMPT_BYTES = 6
LAYERS, HEADS, HEAD_SIZE, WIDTH, RECENT_BYTES = 2, 4, 32, 128, 4
OPTIONS: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}

Advance = Callable[[int, dict[str, Any]], Tensor]
"""Runs a layer's recurrence on its inputs."""


class Network:
    def __init__(self, device: str) -> None:
        def weights(*shape: int) -> Tensor:
            return torch.randn(shape, device=device) / math.sqrt(WIDTH)

        self.embeddings = weights(RECENT_BYTES, 256, WIDTH)
        self.projections = weights(LAYERS, WIDTH, HEADS * (3 * HEAD_SIZE + 2))
        self.outputs = weights(LAYERS, HEADS * HEAD_SIZE, WIDTH)
        self.head = weights(WIDTH, 256)

    def logits(self, ids: Tensor, first: int, advance: Advance) -> Tensor:
        """For the bytes of `ids` from `first` on. Each is embedded with the three before it."""
        recent = functional.pad(ids, (RECENT_BYTES - 1, 0)).unfold(-1, RECENT_BYTES, 1)
        x = self.embeddings[range(RECENT_BYTES), recent[..., first:, :]].sum(-2)
        for layer in range(LAYERS):
            projected = functional.rms_norm(x, [WIDTH]) @ self.projections[layer]
            heads = torch.unflatten(projected, -1, (HEADS, -1))
            q, k, v = heads[..., 2:].chunk(3, -1)
            g, beta = functional.logsigmoid(heads[..., 0]) / 64, heads[..., 1] - 3
            o = advance(layer, {"q": q, "k": k, "v": v, "g": g, "beta": beta})
            x = x + o.flatten(-2) @ self.outputs[layer]
        return x @ self.head


def tune(network: Network, device: str, steps: int) -> Tensor:
    """Returns each layer's initial state."""
    states = torch.zeros(LAYERS, HEADS, HEAD_SIZE, HEAD_SIZE, device=device, requires_grad=True)
    longest = max(map(len, TEXTS))
    ids = torch.tensor([list(text.ljust(longest, b"\0")) for text in TEXTS], device=device)

    def advance(layer: int, inputs: dict[str, Any]) -> Tensor:
        initial = states[layer].expand(len(TEXTS), -1, -1, -1)
        o: Tensor = recurd.ops.chunk_gdn(**inputs, **OPTIONS, initial_state=initial)[0]
        return o

    optimizer = torch.optim.Adam([states], lr=0.5)
    for step in range(steps + 1):
        logits = network.logits(ids[:, :-1], 0, advance)
        loss = functional.cross_entropy(logits.mT, ids[:, 1:], ignore_index=0)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: the loss is {loss.item():.3f}")
    return states.detach()


def complete(network: Network, sequence: recurd.Sequence, prompt: bytes, length: int) -> bytes:
    def advance(layer: int, inputs: dict[str, Any]) -> Tensor:
        o: Tensor = sequence.advance(layer, **inputs, **OPTIONS)
        return o

    text, read = list(prompt), 0
    while len(text) < length:
        logits = network.logits(torch.tensor(text, device=network.head.device), read, advance)
        read = len(text)
        text.append(int(logits[-1].argmax()))
    return bytes(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    network = Network(arguments.device)
    states = tune(network, arguments.device, arguments.steps)

    shape = recurd.Layer(
        "gated_delta_rule",
        key_heads=HEADS,
        value_heads=HEADS,
        key_dim=HEAD_SIZE,
        value_dim=HEAD_SIZE,
    )
    with recurd.serve(device=arguments.device, device_memory="256M", host_memory="256M") as client:
        model = client.define("toy", [shape] * LAYERS)
        tuned = model.open("tuned")
        for layer, state in enumerate(states):
            tuned.set_state(layer, state)
        decoded = [
            complete(network, tuned.fork(f"text-{i}"), text[:PROMPT_BYTES], len(text))
            for i, text in enumerate(TEXTS)
        ]
    print(*decoded, sep="\n")
    matching = sum(got == want for got, want in zip(decoded, TEXTS, strict=True))
    print(f"{matching} of {len(TEXTS)} texts come back from the tuned state")
    return 0 if matching == len(TEXTS) else 1


if __name__ == "__main__":
    sys.exit(main())
