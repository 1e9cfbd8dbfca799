#!/usr/bin/env python3
"""Times whole checkpoints between an engine's pools and a daemon, at Qwen3.5-9B's shape.

A checkpoint has 32,768 tokens, in scattered blocks of 528, and [V, K] states. It is put, fetched
from the daemon's host memory, and fetched from a cold disk by restarted daemons. The exit status is
1 if a put blocks its caller for 1 ms, or if the median fetch reaches less than 85% of its ceiling.
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from ceilings import cold_rates, drop_cached, pinned_copy_rate, timed

import recurd

BLOCK_TOKENS = 528
ATTENTION_LAYERS = 8
BLOCKING_LIMIT_MS = 1
SHARE_OF_CEILING = 0.85
SAMPLES = 9


class Engine:
    """Slot 0 and half of the blocks hold the checkpoint, which is fetched into the others."""

    def __init__(self, length: int, layers: int, device: str) -> None:
        def pools(count: int, dtype: torch.dtype, *shape: int) -> list[torch.Tensor]:
            return [torch.randn(shape, dtype=dtype, device=device) for _ in range(count)]

        count = -(-length // BLOCK_TOKENS)
        blocks = random.sample(range(2 * count), 2 * count)
        self.tokens = torch.arange(length, dtype=torch.int32).numpy()
        self.source, self.target = blocks[:count], blocks[count:]
        self.layers = recurd.preset("qwen3.5-9b")[:layers]
        self.pools = {
            "states": pools(layers, torch.float32, 2, 32, 128, 128),
            "windows": pools(layers, torch.bfloat16, 2, 3, 8192),
            "pages": pools(ATTENTION_LAYERS, torch.bfloat16, 2 * count, BLOCK_TOKENS, 2, 4, 256),
        }

    def connect(self, client: recurd.Client) -> None:
        self.model = client.define("qwen", self.layers)
        self.tensors = self.model.tensors(**self.pools, state_v_first=True)
        self.tensors.prepare()

    def put(self, **options: Any) -> tuple[float, Any]:
        """The seconds for which the call blocked, and the transfer's report."""
        start = time.perf_counter()
        transfer = self.model.put(
            self.tokens, self.tensors, blocks=self.source, snapshot=True, **options
        )
        return time.perf_counter() - start, transfer.wait()

    def fetch(self) -> tuple[float, Any]:
        """The rate from the call to the end, and the transfer's report."""
        slots = [*self.pools["states"], *self.pools["windows"]]
        for pool in slots:
            pool[1] = 0
        for pool in self.pools["pages"]:
            pool[self.target] = 0
        timed(lambda: None)
        seconds, report = timed(
            lambda: self.model.fetch(self.tokens, self.tensors, slots=1, blocks=self.target).wait()
        )
        pairs = [(pool[0], pool[1]) for pool in slots] + [
            [pool[each].flatten(0, 1)[: len(self.tokens)] for each in (self.source, self.target)]
            for pool in self.pools["pages"]
        ]
        if not all(put.equal(fetched) for put, fetched in pairs):
            sys.exit("the checkpoint came back with other bytes")
        return report.bytes / seconds, report


def judge(what: str, rate: float, ceiling: float) -> bool:
    print(
        f"  {what}: {rate / 1e9:.2f} of {ceiling / 1e9:.2f} GB/s, {rate / ceiling:.0%}", flush=True
    )
    return rate >= SHARE_OF_CEILING * ceiling


def measure(engine: Engine, device: str, folder: Path) -> bool:
    options = {"device": device, "device_memory": "1G", "host_memory": "3G", "state_dir": folder}
    with recurd.serve(**options) as client:
        engine.connect(client)
        _, put = engine.put(durability="memory")
        blocked_ms = 1e3 * statistics.median(
            engine.put(durability="disk")[0] for _ in range(SAMPLES)
        )
        print(
            f"a daemon on {device}: a put of {put.bytes / 1e6:.0f} MB takes "
            f"{1e3 * put.seconds:.0f} ms, and blocks its caller for {blocked_ms:.2f} ms"
        )
        rates, reports = zip(*(engine.fetch() for _ in range(SAMPLES)), strict=True)
        ceiling = pinned_copy_rate(put.bytes, engine.tensors.device)
        judge("the first fetch", rates[0], ceiling)
        is_fast = judge(f"fetch from {reports[-1].tier}", statistics.median(rates), ceiling)

    def fetch_cold() -> float:
        with recurd.serve(**options) as client:
            engine.connect(client)
            drop_cached(folder)
            return engine.fetch()[0]

    is_fast &= judge("fetch from a cold disk", *cold_rates(fetch_cold, folder))
    return is_fast and blocked_ms < BLOCKING_LIMIT_MS


def main() -> int:
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--daemons", default=",".join(sorted({"cpu", device})), help="their devices (%(default)s)")
    add("--folder", type=Path, default=Path(), help="on the disk to fetch from (this one)")
    add("--tiny", action="store_true", help="a small checkpoint, to try the script")
    arguments = parser.parse_args()
    engine, results = Engine(*((1200, 2) if arguments.tiny else (32768, 24)), device), []
    for daemon in arguments.daemons.split(","):
        with tempfile.TemporaryDirectory(prefix="recurd-transfer-", dir=arguments.folder) as folder:
            results.append(measure(engine, daemon, Path(folder)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
