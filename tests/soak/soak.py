"""Runs mixed, verified load on a private daemon while callers are killed at random.

Fails if a caller that was left alone fails, or if the daemon's memory or descriptors grow. Run it
with the `recurd` package installed, or with PYTHONPATH=clients/python RECURD_PREFIX=build.
"""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import recurd
from _recurd_programs import prefix

PATHS = ["inline", "shared", "shared-device", "attached"]
MODELS = ["qwen3.5-9b", "kimi-linear-48b", "mamba2-2.7b", "rwkv6-7b", "rwkv7-2.9b"]
CHAT = "--workload=chat --callers=2 --conversations=24 --idle=0.2 --reply-tokens=8"
WORKLOADS = [
    "--workload=decode --decode-streams=2 --batch=3",
    "--workload=prefill --prefill-tokens=700",
    "--workload=mixed --decode-streams=2 --rate=200",
    CHAT,
    f"{CHAT} --save=disk --rate=10",
]
SLACK_BYTES, SLACK_SHARE = 16 << 20, 0.1
PATIENCE_S = 120


@dataclass
class Caller:
    process: "subprocess.Popen[bytes]"
    output: IO[bytes]
    kill_at: float | None


class Soak:
    def __init__(self, client: recurd.Client, arguments: argparse.Namespace) -> None:
        self.client, self.arguments = client, arguments
        self.random = random.Random(arguments.seed)
        self.callers: list[Caller] = []
        self.samples: list[tuple[float, float, float]] = []
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []

    def start_caller(self) -> None:
        seconds = self.random.uniform(0.2, 1) * self.arguments.run_seconds
        command = [
            *(str(prefix() / "bin/recurd-bench"), "load", "--verify", "--json"),
            *(f"--url={self.client.url}", f"--seconds={seconds}", "--layers=3"),
            *(f"--heads={self.arguments.heads}", f"--seed={self.random.randrange(1 << 30)}"),
            *(f"--path={self.random.choice(PATHS)}", f"--model={self.random.choice(MODELS)}"),
            *self.random.choice(WORKLOADS).split(),
        ]
        output = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the caller
        process = subprocess.Popen(command, stdout=output, stderr=output)
        doomed = self.random.random() < 0.5
        kill_at = time.monotonic() + self.random.uniform(0, seconds) if doomed else None
        self.callers.append(Caller(process, output, kill_at))

    def clear_after(self, caller: Caller) -> None:
        """A dead caller's sequences stay, as they should, until someone deletes them."""
        own = f"recurd-bench-{caller.process.pid}-"
        deadline = time.monotonic() + PATIENCE_S
        models = set()
        while left := [info for info in self.client.sequences() if info.id.startswith(own)]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"a dead caller still holds {left[0].id}")
            for info in left:
                models.add(info.model)
                if not info.leased:
                    self.client.delete(info.id)
            time.sleep(0.02)
        for model in models:
            self.client.undefine(model)

    def tend(self, caller: Caller) -> None:
        killed = caller.kill_at is not None and time.monotonic() >= caller.kill_at
        if killed:
            caller.process.kill()
            caller.process.wait()
        if caller.process.poll() is None:
            return
        self.callers.remove(caller)
        with caller.output as output:
            output.seek(0)
            text = output.read().decode(errors="replace")
        if caller.process.returncode == 0:
            self.counts["finished"] += 1
            self.counts["verified outputs"] += json.loads(text)["verified"]["outputs"]
        elif killed and "float64" not in text:
            self.counts["killed"] += 1
        else:
            self.failures.append(f"{caller.process.args!r}:\n{text[:2000]}")
        self.clear_after(caller)

    def sample(self) -> tuple[float, float]:
        metrics = self.client.metrics()
        return metrics["recurd_resident_memory_bytes"], metrics["recurd_open_descriptors"]

    def run_for(self, seconds: float) -> None:
        """Ends when the last caller has, so that the daemon is then at rest."""
        start = time.monotonic()
        while self.callers or time.monotonic() < start + seconds:
            if len(self.callers) < self.arguments.callers and time.monotonic() < start + seconds:
                self.start_caller()
            for caller in list(self.callers):
                self.tend(caller)
            if not self.samples or time.time() >= self.samples[-1][0] + 1:
                self.samples.append((time.time(), *self.sample()))
            time.sleep(0.05)

    def check_growth(self, descriptors_at_rest: float) -> None:
        """The pool and the host tier fill at first, so the last third is held to the second."""
        third = max(len(self.samples) // 3, 1)
        before, after = (
            statistics.median(memory for _, memory, _ in part)
            for part in (self.samples[-2 * third : -third], self.samples[-third:])
        )
        print(f"resident memory: {before / 2**20:.1f} MiB, then {after / 2**20:.1f} MiB")
        if after > before + max(SLACK_BYTES, SLACK_SHARE * before):
            self.failures.append("the daemon's memory grew")

        deadline = time.monotonic() + 10
        while (
            descriptors := self.sample()[1]
        ) > descriptors_at_rest and time.monotonic() < deadline:
            time.sleep(0.1)
        print(f"descriptors at rest: {descriptors_at_rest:.0f}, then {descriptors:.0f}")
        if descriptors > descriptors_at_rest:
            self.failures.append("the daemon's descriptors grew")
        info = self.client.info()
        if info.sequences or info.leases or info.buffers:
            self.failures.append(f"the daemon still holds something: {info}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--callers", type=int, default=3, help="processes at once")
    parser.add_argument("--run-seconds", type=float, default=8, help="the longest run of one")
    parser.add_argument("--heads", default="2", help="of each layer, in place of the presets' own")
    parser.add_argument("--device", default="auto")
    # The pool never shrinks, and device buffers get only what it has not reached. So the number of
    # slots is what keeps the device tier small, and the budget has room for every caller's buffers.
    parser.add_argument("--max-sequences", type=int, default=64, help="slots on the device")
    parser.add_argument("--device-memory", default="256M")
    parser.add_argument("--host-memory", default="16M")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--csv", type=Path, help="write the samples here")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    names = ("device", "max_sequences", "device_memory", "host_memory")
    budgets = {name: getattr(arguments, name) for name in names}
    with (
        tempfile.TemporaryDirectory() as folder,
        recurd.serve(state_dir=folder, **budgets) as client,
    ):
        soak = Soak(client, arguments)
        try:
            soak.run_for(arguments.minutes * 60 / 3)
            time.sleep(1)
            descriptors_at_rest = soak.sample()[1]
            soak.run_for(arguments.minutes * 60 * 2 / 3)
            soak.check_growth(descriptors_at_rest)
        finally:
            for caller in soak.callers:
                caller.process.kill()
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            csv.writer(file).writerows([("time", "resident_bytes", "descriptors"), *soak.samples])
    print(", ".join(f"{count:,} {name}" for name, count in soak.counts.items()))
    for failure in soak.failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if soak.failures or not soak.counts["verified outputs"] else 0


if __name__ == "__main__":
    sys.exit(main())
