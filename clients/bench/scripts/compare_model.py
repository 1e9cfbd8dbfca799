#!/usr/bin/env python3
"""Times a whole transformers model on recurd and on its own layers: prefill, decode and resuming.

By default the model has Qwen3.5-0.8B's shape and random weights. On a GPU, install fla-core and
causal-conv1d, or the model's own layers are plain PyTorch. The exit status is 1 if recurd is slower
in a row, or if resuming is less than 5 times as fast as reading again. A list can be "none".
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import functools
import importlib.util
import mmap
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import recurd

QWEN3_5_0_8B = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
RESUME_SPEEDUP = 5
RESUMES = 3


def parse_arguments() -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return [] if text == "none" else [int(each) for each in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a hub name or a folder, in place of random weights")
    add("--layers", type=int, default=24, help="of the random model (24)")
    add("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    add("--prefills", type=numbers, default="512,8192,32768", help="lengths (512,8192,32768)")
    add("--batches", type=numbers, default="1,32", help="for decode (1,32)")
    add("--steps", type=int, default=64, help="of decode (64)")
    add("--resume", type=int, default=32768, help="the saved conversation's length (32768)")
    add("--samples", type=int, default=5, help="to take the median of (5)")
    add("--folder", type=Path, default=Path(), help="on the disk to resume from (this one)")
    return parser.parse_args()


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.device = arguments, arguments.device
        dtype = torch.float32 if self.device == "cpu" else torch.bfloat16
        maker = transformers.AutoModelForCausalLM
        if arguments.model:
            model = maker.from_pretrained(arguments.model, dtype=dtype)
        else:
            sizes = QWEN3_5_0_8B | {"num_hidden_layers": arguments.layers}
            with torch.device(self.device):
                model = maker.from_config(transformers.Qwen3_5TextConfig(**sizes), dtype=dtype)
        self.model = model.to(self.device).eval()
        self.model.generation_config.eos_token_id = None

    def serve(self, **options: Any) -> recurd.Client:
        return recurd.serve(device=self.device, device_memory="4G", timeout=None, **options)

    def prompt(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(1000, (batch, length), device=self.device)

    def generate(self, ids: torch.Tensor, count: int, **keywords: Any) -> Any:
        mask = torch.ones_like(ids)
        return self.model.generate(
            ids, attention_mask=mask, max_new_tokens=count, do_sample=False, **keywords
        )

    def once_ms(self, work: Callable[[], object]) -> float:
        """The work ends by reading a token, which waits for the GPU."""
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start)

    def generate_ms(self, ids: torch.Tensor, count: int) -> float:
        times = [
            self.once_ms(lambda: self.generate(ids, count).tolist())
            for _ in range(1 + self.arguments.samples)
        ]
        return statistics.median(times[1:])

    def prefill_ms(self, length: int) -> float:
        return self.generate_ms(self.prompt(1, length), 1)

    def step_ms(self, batch: int) -> float:
        ids, steps = self.prompt(batch, 64), int(self.arguments.steps)
        return (self.generate_ms(ids, 1 + steps) - self.generate_ms(ids, 1)) / steps

    def rows(self) -> Iterator[tuple[str, Callable[[], float]]]:
        for length in self.arguments.prefills:
            yield f"prefill 1x{length}", functools.partial(self.prefill_ms, length)
        for batch in self.arguments.batches:
            yield f"decode step, batch {batch}", functools.partial(self.step_ms, batch)

    @contextlib.contextmanager
    def engine(self, **options: Any) -> Iterator[recurd.transformers.Engine]:
        with self.serve(**options) as client, recurd.transformers.use(self.model, client) as engine:
            yield engine

    def compare_layers(self) -> bool:
        """Whether recurd is as fast in every row."""
        slower = False
        with self.serve() as client:
            with recurd.transformers.use(self.model, client) as engine:
                print(f"{client.info().device_name}, {engine.path}")
            print(f"\n{'':<24} {'own ms':>9} {'recurd ms':>9} speedup", flush=True)
            for name, measure in self.rows():
                own = measure()
                with recurd.transformers.use(self.model, client):
                    ours = measure()
                print(f"{name:<24} {own:9.2f} {ours:9.2f} {own / ours:6.2f}x", flush=True)
                slower |= ours > own
        return not slower

    def resume_ms(self, folder: Path, ids: torch.Tensor, want: list[list[int]]) -> float:
        """From a restarted daemon and a cold page cache to the next token."""
        with self.engine(state_dir=folder) as engine:
            self.generate(self.prompt(1, 64), 2)
            drop_cached(folder)

            def resume() -> None:
                if self.generate(ids, 1, past_key_values=engine.cache("saved")).tolist() != want:
                    sys.exit("the resumed conversation went on with another token")

            elapsed_ms = self.once_ms(resume)
            engine.cache("saved").rewind(ids.shape[1] - 1)
            return elapsed_ms

    def compare_resuming(self, folder: Path) -> bool:
        """Whether it is fast enough."""
        length = self.arguments.resume
        with self.engine(state_dir=folder) as engine:
            again_ms = self.prefill_ms(length)
            cache = engine.cache("saved")
            ids = self.generate(self.prompt(1, length), 1, past_key_values=cache)
            cache.save()
            want = self.generate(ids, 1, past_key_values=cache.fork()).tolist()
        (save,) = folder.glob("*.save.safetensors")
        resume_ms = statistics.median(self.resume_ms(folder, ids, want) for _ in range(RESUMES))
        drop_cached(folder)
        disk_ms = self.once_ms(lambda: read_through(save))
        print(
            f"\n{length} tokens: {again_ms:.0f} ms to read again, {resume_ms:.0f} ms to resume "
            f"from disk, {again_ms / resume_ms:.1f}x\nthe save has "
            f"{save.stat().st_size / 1e6:.0f} MB, and a cold read takes {disk_ms:.0f} ms"
        )
        return again_ms >= RESUME_SPEEDUP * resume_ms


def drop_cached(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path: Path) -> None:
    """Past the page cache, where the file system allows that."""
    with path.open("rb", buffering=0) as file, mmap.mmap(-1, 16 << 20) as piece:
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        while file.readinto(piece) == len(piece):
            pass


def main() -> int:
    arguments = parse_arguments()
    torch.manual_seed(0)
    bench = Bench(arguments)
    has = [name for name in ("fla", "causal_conv1d") if importlib.util.find_spec(name)]
    print(f"transformers {transformers.__version__}, on {' and '.join(has) or 'plain PyTorch'}")
    as_fast = bench.compare_layers()
    with tempfile.TemporaryDirectory(prefix="recurd-resume-", dir=arguments.folder) as folder:
        resumes_fast = bench.compare_resuming(Path(folder))
    return 0 if as_fast and resumes_fast else 1


if __name__ == "__main__":
    sys.exit(main())
