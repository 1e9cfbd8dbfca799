#!/usr/bin/env python3
"""Times a whole transformers model on recurd and on its own layers: prefill, decode and resuming.

By default the model has Qwen3.5-0.8B's shape and random weights. On a GPU, install fla-core and
causal-conv1d, or the model's own layers are plain PyTorch. The exit status is 1 if recurd is slower
in a row, or if resuming is less than 5 times as fast as reading again.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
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


def parse_arguments() -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return [int(each) for each in text.split(",")]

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

    def generate_ms(self, batch: int, length: int, count: int) -> float:
        ids = self.prompt(batch, length)
        times = [
            self.once_ms(lambda: self.generate(ids, count).tolist())
            for _ in range(1 + self.arguments.samples)
        ]
        return statistics.median(times[1:])

    def table(self) -> dict[str, float]:
        rows = {f"prefill 1x{n}": self.generate_ms(1, n, 1) for n in self.arguments.prefills}
        steps = self.arguments.steps
        for batch in self.arguments.batches:
            whole, prefill = (self.generate_ms(batch, 64, count) for count in (1 + steps, 1))
            rows[f"decode step, batch {batch}"] = (whole - prefill) / steps
        return rows

    def resume_ms(self, folder: Path) -> tuple[float, float]:
        """From a restarted daemon and a cold page cache to the next token; and reading it again."""
        with (
            self.serve(state_dir=folder) as client,
            recurd.transformers.use(self.model, client) as engine,
        ):
            again_ms = self.generate_ms(1, self.arguments.resume, 1)
            cache = engine.cache("saved")
            ids = self.generate(self.prompt(1, self.arguments.resume), 1, past_key_values=cache)
            cache.save()
            want = self.generate(ids, 1, past_key_values=cache.fork()).tolist()
        for path in folder.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        with (
            self.serve(state_dir=folder) as client,
            recurd.transformers.use(self.model, client) as engine,
        ):
            self.generate(self.prompt(1, 64), 2)

            def resume() -> None:
                if self.generate(ids, 1, past_key_values=engine.cache("saved")).tolist() != want:
                    sys.exit("the resumed conversation went on with another token")

            return self.once_ms(resume), again_ms


def main() -> int:
    arguments = parse_arguments()
    torch.manual_seed(0)
    bench = Bench(arguments)
    has = [name for name in ("fla", "causal_conv1d") if importlib.util.find_spec(name)]
    own = bench.table()
    with bench.serve() as client, recurd.transformers.use(bench.model, client) as engine:
        ours = bench.table()
        print(
            f"{client.info().device_name}, {engine.path}; transformers {transformers.__version__}"
        )
    print(f"its own layers use {' and '.join(has) or 'plain PyTorch'}\n")
    print(f"{'':<24} {'own ms':>9} {'recurd ms':>9} speedup")
    for name in own:
        print(f"{name:<24} {own[name]:9.2f} {ours[name]:9.2f} {own[name] / ours[name]:6.2f}x")
    with tempfile.TemporaryDirectory(prefix="recurd-resume-", dir=arguments.folder) as folder:
        resume_ms, again_ms = bench.resume_ms(Path(folder))
    print(
        f"\n{arguments.resume} tokens: {again_ms:.0f} ms to read again, {resume_ms:.0f} ms to "
        f"resume from disk, {again_ms / resume_ms:.1f}x"
    )
    return int(any(ours[name] > own[name] for name in own) or again_ms < RESUME_SPEEDUP * resume_ms)


if __name__ == "__main__":
    sys.exit(main())
