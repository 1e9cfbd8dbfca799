"""Times a 48 MiB state to and from a private SeaweedFS, beside rclone; and steps meanwhile.

Run it with PYTHONPATH=clients/python RECURD_PREFIX=build. The one argument is the count of rounds.
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import seaweed

import recurd

LAYER = recurd.Layer("gated_delta_rule", key_heads=16, value_heads=32, key_dim=128, value_dim=128)
SMALL = recurd.Layer("gated_delta_rule", key_heads=1, value_heads=2, key_dim=128, value_dim=128)
LAYERS, STATE_MIB = 24, 48
RCLONE_FLAGS = {
    "rclone": [],
    "rclone, in parts": [
        *("--s3-upload-cutoff=8M", "--s3-chunk-size=8M", "--s3-upload-concurrency=8"),
        *("--multi-thread-cutoff=8M", "--multi-thread-chunk-size=8M", "--multi-thread-streams=8"),
    ],
}


def seconds_of(action: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    start = time.perf_counter()
    action(*arguments, **keywords)
    return time.perf_counter() - start


def fill(sequence: recurd.Sequence, seed: int) -> None:
    random = np.random.default_rng(seed)
    for layer in range(LAYERS):
        sequence.set_state(layer, random.random((32, 128, 128), np.float32))
    sequence.save()


class Rclone:
    def __init__(self, program: Path, port: int, folder: Path) -> None:
        self.command = [str(program), "copyto", f"--config={folder / 'rclone.conf'}"]
        self.command += ["--no-check-dest", "--s3-no-check-bucket", "--ignore-checksum"]
        self.command += ["--s3-disable-checksum", "--s3-provider=SeaweedFS"]
        self.command += [f"--s3-endpoint=http://{seaweed.HOST}:{port}"]
        self.command += [f"--s3-access-key-id={seaweed.KEY_ID}"]
        self.command += [f"--s3-secret-access-key={seaweed.SECRET}"]
        self.environment = {"HOME": str(folder)}

    def round_trip(self, path: Path, flags: list[str]) -> list[float]:
        remote = f":s3:{seaweed.BUCKET}/rclone/{time.time_ns()}"
        return [
            seconds_of(
                subprocess.run,
                [*self.command, *flags, *ends],
                env=self.environment,
                check=True,
                stderr=subprocess.DEVNULL,
            )
            for ends in ([str(path), remote], [remote, f"{path}.back"])
        ]


def compare_rates(models: list[recurd.Model], rclone: Rclone, folder: Path, rounds: int) -> None:
    """rclone is not charged for starting: the time that it takes for one byte is taken off."""
    times: dict[str, list[list[float]]] = defaultdict(list)
    (folder / "byte").write_bytes(b"x")
    for number in range(rounds):
        sequence = models[0].open(f"timed-{number}")
        fill(sequence, number)
        (folder / "state").write_bytes(sequence.export())
        os.sync()
        up = seconds_of(sequence.save, durability="store")
        os.sync()
        times["recurd"].append([up, seconds_of(models[1].open, sequence.id)])
        for name, flags in RCLONE_FLAGS.items():
            os.sync()
            times[name].append(rclone.round_trip(folder / "state", flags))
        times["start"].append(rclone.round_trip(folder / "byte", []))
        for model in models:
            model.client.delete(sequence.id)

    medians = {name: np.median(values, axis=0) for name, values in times.items()}
    start = medians.pop("start")
    rates = {name: STATE_MIB / seconds for name, seconds in medians.items()}
    rates |= {
        f"{name}, less its start": STATE_MIB / (medians[name] - start) for name in RCLONE_FLAGS
    }
    print(f"{'MiB/s':34}{'up':>8}{'down':>8}{'both':>8}")
    for name, (up, down) in rates.items():
        print(f"{name:34}{up:8.0f}{down:8.0f}{1 / (1 / up + 1 / down):8.0f}")


def compare_steps(model: recurd.Model, server: seaweed.Seaweed) -> None:
    inputs = {name: np.full((1, 1 + (name == "v"), 128), 0.01, np.float32) for name in "qkv"}

    def save_for_a_while(sequence: recurd.Sequence) -> None:
        with contextlib.suppress(recurd.StorageError):
            sequence.save(durability="store")

    with recurd.connect(model.client.url) as client, ThreadPoolExecutor(1) as pool:
        stream = client.define("small", [SMALL]).open("stream")
        print(f"\n{'a resident step, in us':34}{'p50':>8}{'p99':>8}")
        for number, state in enumerate(("idle", "frozen", "killed")):
            sequence = model.open(state)
            fill(sequence, number)
            if state != "idle":
                server.process.send_signal(signal.SIGSTOP if state == "frozen" else signal.SIGKILL)
                pool.submit(save_for_a_while, sequence)
            steps = [1e6 * seconds_of(stream.advance, 0, **inputs) for _ in range(5000)]
            percentiles = statistics.quantiles(steps, n=100)
            print(f"{'the store ' + state:34}{percentiles[49]:8.0f}{percentiles[98]:8.0f}")
            if state == "frozen":
                server.process.send_signal(signal.SIGCONT)
                pool.submit(int).result()


def main() -> None:
    found = seaweed.find_programs()
    if found.returncode:
        sys.exit(found.stderr)
    programs = Path(found.stdout.strip())
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = seaweed.Seaweed(programs, folder)
        server.start()
        stack.callback(server.kill)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(seaweed.variables(server.port))
        options = {"store": f"s3://{seaweed.BUCKET}", "store_drain": "no", "device_memory": "512M"}
        clients = [
            stack.enter_context(recurd.serve(timeout=60, state_dir=folder / name, **options))
            for name in "ab"
        ]
        models = [client.define("qwen", [LAYER] * LAYERS) for client in clients]
        rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 9
        compare_rates(models, Rclone(programs / "rclone", server.port, folder), folder, rounds)
        compare_steps(models[0], server)


if __name__ == "__main__":
    main()
