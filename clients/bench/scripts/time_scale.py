"""What an operation costs the daemon, with few stored things and with ten times as many.

    python3 time_scale.py [--few 1000] [--rounds 5]

The cost is the CPU time of all the daemon's threads. The two daemons take turns, and each figure is
the least of its rounds. The states are tiny, so that bookkeeping is what counts.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import recurd

LAYER = recurd.Layer("simple_gla", key_heads=1, value_heads=1, key_dim=16, value_dim=16)
ONES = np.ones((1, 1, 16), np.float32)
PROMPT = list(range(48))
CALLS = 100
CROWDED_SLOTS = 64


class Subject:
    """A daemon with `count` sequences and as many shared prefixes, all with pages."""

    def __init__(self, client: recurd.Client, count: int) -> None:
        self.client, self.count = client, count
        self.model = client.define("tiny", [LAYER])
        state, pages = np.ones((1, 1, 16, 16), np.float32), np.ones((4, 16, 16), np.float32)
        self.tensors = self.model.tensors(states=[state], pages=[pages])
        self.numbers = itertools.count()
        self.random = random.Random(0)
        self.sequences = [self.model.open(str(number)) for number in range(count)]
        for sequence in self.sequences:
            sequence.advance(0, q=ONES, k=ONES, v=ONES)
            sequence.checkpoint(tokens=[int(sequence.id)])
            sequence.advance(0, q=ONES, k=ONES, v=ONES)
            self.put()

    def any(self) -> recurd.Sequence:
        return self.random.choice(self.sequences)

    def prompt(self) -> list[int]:
        return [*PROMPT, self.random.randrange(self.count), 0]

    def step(self) -> recurd.Sequence:
        sequence = self.any()
        sequence.advance(0, q=ONES, k=ONES, v=ONES)
        return sequence

    def put(self) -> None:
        self.model.put([*PROMPT, next(self.numbers)], self.tensors).wait()

    def hang_up(self) -> None:
        with recurd.connect(self.client.url) as other:
            other.model("tiny").open(f"brief-{next(self.numbers)}", temporary=True)

    def cpu_us(self) -> float:
        assert self.client.daemon
        threads = Path(f"/proc/{self.client.daemon.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1000


OPERATIONS: dict[str, Callable[[Subject], object]] = {
    "open": lambda self: self.model.open(self.any().id),
    "create, delete": lambda self: self.model.open("new").delete(),
    "step": Subject.step,
    "step, checkpoint": lambda self: self.step().checkpoint(),
    "step, save": lambda self: self.step().save(),
    "step, rewind": lambda self: self.step().rewind(1),
    "fork, delete": lambda self: self.any().fork("new").delete(),
    "lookup, delete": lambda self: self.model.lookup("new", self.prompt()).delete(),
    "find": lambda self: self.model.find(self.prompt()).wait(),
    "put": Subject.put,
    "stats": lambda self: self.client.stats(),
    "hang up with a temporary": Subject.hang_up,
}


def cost_us(subject: Subject, operation: Callable[[Subject], object]) -> float:
    start_us = subject.cpu_us()
    for _ in range(CALLS):
        operation(subject)
    return (subject.cpu_us() - start_us) / CALLS


def compare(name: str, few: int, rounds: int, slots: Callable[[int], int]) -> None:
    with contextlib.ExitStack() as stack:
        subjects = []
        for count in few, 10 * few:
            client = recurd.serve(
                device="cpu",
                device_memory="512M",
                max_sequences=slots(count),
                host_memory=f"{16 * count}K",
                disk_space=f"{64 * count}K",
                state_dir=stack.enter_context(tempfile.TemporaryDirectory()),
                auto_save="no",
            )
            stack.enter_context(client)
            stack.callback(client.erase, "tiny")
            subjects.append(Subject(client, count))
        print(f"{name:<26}{few:>9,}{10 * few:>9,}   ratio")
        for label, operation in OPERATIONS.items():
            costs = [[cost_us(each, operation) for each in subjects] for _ in range(rounds)]
            small, large = map(min, zip(*costs, strict=True))
            print(f"{label:<26}{small:6.0f} us{large:6.0f} us{large / small:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--few", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    compare("all resident", args.few, args.rounds, lambda count: 16 * count)
    compare(f"{CROWDED_SLOTS} slots", args.few, args.rounds, lambda _: CROWDED_SLOTS)


if __name__ == "__main__":
    main()
