"""A small inference engine on recurd's attached path: continuous batching, with preemption.

Its model has random weights and Qwen3.5's recurrent layer, handed over as vLLM does it: q, k and v
packed and not yet convolved, raw gates, and slot numbers on the device. On a GPU each decode step
is one replay of a CUDA graph. At the end, every request is run again alone, and must match.
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

import recurd

LAYERS, KEY_HEADS, VALUE_HEADS, HEAD_SIZE, WIDTH, VOCABULARY = 3, 2, 4, 64, 128, 256
CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_SIZE
PROJECTED = [CHANNELS, VALUE_HEADS, VALUE_HEADS]  # mixed_qkv, a and b
RAW_GATES = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}
SEATS = 4  # the decode graph's batch size
PATIENCE = 6  # steps for which a request keeps its seat while others wait


class Network:
    def __init__(self, device: str) -> None:
        def weights(*shape: int) -> Tensor:
            return torch.randn(shape).div(shape[-2] ** 0.5).to(device)

        self.device = device
        self.embedding, self.head = weights(VOCABULARY, WIDTH), weights(WIDTH, VOCABULARY)
        self.ins = weights(LAYERS, WIDTH, sum(PROJECTED))
        self.outs = weights(LAYERS, VALUE_HEADS * HEAD_SIZE, WIDTH)
        self.layers = [
            recurd.Layer(
                "gated_delta_rule",
                key_heads=KEY_HEADS,
                value_heads=VALUE_HEADS,
                key_dim=HEAD_SIZE,
                value_dim=HEAD_SIZE,
                conv_width=4,
                parameters={
                    "conv_weight": torch.randn(CHANNELS, 4),
                    "A_log": torch.randn(VALUE_HEADS) - 4,
                },
            )
            for _ in range(LAYERS)
        ]

    def next_tokens(self, tokens: Tensor, advance: Callable[..., Tensor]) -> Tensor:
        """The greedy successor of each of the packed tokens."""
        x = self.embedding[tokens]
        for layer in range(LAYERS):
            projected = functional.rms_norm(x, [WIDTH]) @ self.ins[layer]
            mixed_qkv, a, b = torch.split(projected, PROJECTED, dim=1)
            o = advance(layer, mixed_qkv=mixed_qkv, g=a, beta=b, **RAW_GATES)
            x = x + functional.rms_norm(o, [HEAD_SIZE]).flatten(1) @ self.outs[layer]
        return (x @ self.head).argmax(dim=1)


@dataclass
class Request:
    id: str
    prompt: list[int]
    shared: int  # the length of a prefix that others are likely to have too
    wanted: int
    made: list[int] = field(default_factory=list)
    sequence: recurd.Sequence | None = None
    seated_at: int = 0


class Engine:
    def __init__(
        self, network: Network, model: recurd.Model, attachment: recurd.Attachment
    ) -> None:
        self.network, self.model, self.attachment = network, model, attachment
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[tuple[Request, recurd.Lease]] = []
        self.counts: collections.Counter[str] = collections.Counter()

        # The graph reads these when it runs. Slot -1 is padding, so warming up changes nothing.
        self.slots, self.tokens = self.upload([-1] * SEATS), self.upload([0] * SEATS)
        self.replay: Callable[[], None] = self.run_seats
        if network.device != "cpu":
            self.run_seats()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.run_seats()
            self.replay = graph.replay

    def upload(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self.network.device)

    def run_seats(self) -> None:
        advance = functools.partial(self.attachment.advance, slots=self.slots)
        self.tokens.copy_(self.network.next_tokens(self.tokens, advance))

    def step(self) -> None:
        self.preempt()
        self.prefill(self.admit())
        self.finish()
        self.decode()
        self.finish()
        self.counts["steps"] += 1

    def preempt(self) -> None:
        """The state stays as it is, so nothing is computed again."""
        if self.waiting and len(self.running) == SEATS:
            request, lease = self.running[0]
            if self.counts["steps"] - request.seated_at >= PATIENCE:
                lease.release()
                lease.sequence.offload("host")  # otherwise the daemon does, once it needs the room
                self.waiting.append(self.running.pop(0)[0])
                self.counts["preemptions"] += 1

    def admit(self) -> list[tuple[Request, recurd.Lease]]:
        """Fills the free seats, and returns those that still have a prompt to read."""
        seated = len(self.running)
        while self.waiting and len(self.running) < SEATS:
            request = self.waiting.popleft()
            if request.sequence is None:  # the last token must be read, for its logits
                request.sequence = self.model.lookup(request.id, request.prompt[:-1], replace=True)
                self.counts["tokens looked up"] += request.sequence.position
            request.seated_at = self.counts["steps"]
            self.running.append((request, self.attachment.lease(request.sequence)))
        return [(request, lease) for request, lease in self.running[seated:] if not request.made]

    def prefill(self, batch: list[tuple[Request, recurd.Lease]]) -> None:
        unread = []
        for request, lease in batch:
            position = lease.sequence.position
            if position < request.shared:
                self.read([lease], [request.prompt[position : request.shared]])
                lease.sequence.checkpoint(tokens=request.prompt[: request.shared], share=True)
            unread.append(request.prompt[max(position, request.shared) :])
        firsts = self.read([lease for _, lease in batch], unread) if batch else []
        for (request, _), token in zip(batch, firsts, strict=True):
            request.made.append(token)

    def read(self, leases: list[recurd.Lease], pieces: list[list[int]]) -> list[int]:
        """One packed pass over pieces of any lengths. Returns the token that follows each."""
        lengths = [len(piece) for piece in pieces]
        cu_seqlens = self.upload([0, *itertools.accumulate(lengths)])
        advance = functools.partial(
            self.attachment.advance,
            slots=self.upload([lease.slot for lease in leases]),
            cu_seqlens=cu_seqlens,
            shortest=min(lengths),
            longest=max(lengths),
        )
        tokens = self.upload([token for piece in pieces for token in piece])
        return self.network.next_tokens(tokens, advance)[cu_seqlens[1:] - 1].tolist()

    def decode(self) -> None:
        empty = SEATS - len(self.running)
        self.slots.copy_(self.upload([lease.slot for _, lease in self.running] + [-1] * empty))
        self.tokens.copy_(self.upload([each.made[-1] for each, _ in self.running] + [0] * empty))
        self.replay()
        for (request, _), token in zip(self.running, self.tokens.tolist(), strict=False):
            request.made.append(token)

    def finish(self) -> None:
        for request, lease in list(self.running):
            if len(request.made) == request.wanted:
                self.running.remove((request, lease))
                lease.release()
                lease.sequence.delete()  # or save(), if the conversation may go on


def run_alone(network: Network, model: recurd.Model, request: Request) -> list[int]:
    """From a zero state, on the inline path."""
    sequence, made = model.open(f"{request.id}/alone", mode="new"), list[int]()
    while len(made) < request.wanted:
        unread = torch.tensor(made[-1:] or request.prompt, device=network.device)
        made.append(int(network.next_tokens(unread, sequence.advance)[-1]))
    sequence.delete()
    return made


def make_requests(count: int) -> list[Request]:
    def tokens(length: int) -> list[int]:
        return random.choices(range(VOCABULARY), k=length)

    system_prompts = [tokens(150), tokens(70)]
    return [
        Request(
            f"request-{i}",
            system + tokens(random.randint(1, 90)),
            len(system),
            random.randint(1, 40),
        )
        for i, system in enumerate(random.choices(system_prompts, k=count))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--requests", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        torch.cuda.set_device(arguments.device)
    random.seed(0)
    torch.manual_seed(0)
    network, requests = Network(arguments.device), make_requests(arguments.requests)

    with recurd.serve(device=arguments.device, device_memory="256M", host_memory="256M") as client:
        model = client.define("toy", network.layers)
        with model.attach() as attachment:
            engine, arriving = Engine(network, model, attachment), collections.deque(requests)
            while arriving or engine.waiting or engine.running:
                engine.waiting.extend(arriving.popleft() for _ in range(min(len(arriving), 2)))
                engine.step()
        matching = sum(each.made == run_alone(network, model, each) for each in requests)
    print(", ".join(f"{count} {what}" for what, count in sorted(engine.counts.items())))
    print(f"{matching} of {len(requests)} requests match their runs alone")
    return 0 if matching == len(requests) else 1


if __name__ == "__main__":
    sys.exit(main())
