"""What a look-up of a long prompt costs among many checkpoints, and what it does to steps.

    python3 time_lookup.py [--checkpoints 100000] [--tokens 128000]

One checkpoint is a start of the prompt. Another 400 leave the prompt at their last token, all along
its length, and the rest share only its first tokens. A miss has to pass all of those. The loop's
CPU time is what a step could have to wait for. Steps are timed alone, and beside a caller that does
nothing but look up.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import recurd

LAYER = recurd.Layer("simple_gla", key_heads=1, value_heads=1, key_dim=16, value_dim=16)
ONES = np.ones((1, 1, 16), np.float32)
BRANCHES = 400
QUEUED_PUTS = 500
LOOKUPS = 200
STEPS = 3000


def fill(model: recurd.Model, prompt: Any, count: int) -> None:
    tensors = model.tensors(states=[ONES[..., None] * ONES])
    branches = np.linspace(300, len(prompt) - 2000, BRANCHES, dtype=int)
    model.put(prompt[:-100], tensors).wait()
    for first in range(1, count, QUEUED_PUTS):
        puts = []
        for number in range(first, min(first + QUEUED_PUTS, count)):
            tokens = prompt[
                : branches[number - 1] if number <= BRANCHES else 2 + number % 500
            ].copy()
            tokens[-1] = len(prompt) + number
            puts.append(model.put(tokens, tensors))
        for put in puts:
            put.wait()


def times_ms(call: Callable[[], object], count: int) -> str:
    ends = [time.perf_counter()]
    for _ in range(count):
        call()
        ends.append(time.perf_counter())
    median, slow = 1000 * np.percentile(np.diff(ends), [50, 99])
    return f"median {median:.3f} ms, 99th percentile {slow:.3f} ms"


def look_for_ever(url: str, prompt: Any, started: Any) -> None:
    model = recurd.connect(url).model("tiny")
    while True:
        model.match(prompt)
        started.set()


def measure(client: recurd.Client, model: recurd.Model, prompt: Any) -> None:
    assert client.daemon
    loop = Path(f"/proc/{client.daemon.pid}/schedstat")
    kinds = {"hit": prompt, "miss": prompt[:-200], "look-up of one token": prompt[:1]}
    for name, tokens in kinds.items():
        before_ns = int(loop.read_text().split()[0])
        times = times_ms(functools.partial(model.match, tokens), LOOKUPS)
        loop_ms = (int(loop.read_text().split()[0]) - before_ns) / LOOKUPS / 1e6
        print(f"a {name}: {times}; on the loop {loop_ms:.3f} ms")

    sequence = model.open("stepping")

    def step() -> None:
        sequence.advance(0, q=ONES, k=ONES, v=ONES)

    print("steps alone:", times_ms(step, STEPS))
    spawner = multiprocessing.get_context("spawn")
    for name, tokens in kinds.items():
        started = spawner.Event()
        looker = spawner.Process(target=look_for_ever, args=(client.url, tokens, started))
        looker.start()
        started.wait()
        print(f"steps beside one {name} after another:", times_ms(step, STEPS), flush=True)
        looker.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--checkpoints", type=int, default=100_000)
    parser.add_argument("--tokens", type=int, default=128_000)
    args = parser.parse_args()
    prompt = np.arange(args.tokens, dtype=np.int32)
    with recurd.serve(device="cpu", device_memory="64M", host_memory="1G") as client:
        model = client.define("tiny", [LAYER])
        fill(model, prompt, args.checkpoints)
        print(f"{client.stats()['prefixes']:,} checkpoints")
        measure(client, model, prompt)


if __name__ == "__main__":
    main()
