#!/usr/bin/env python3
"""Times a whole transformers model on recurd and on its own layers: prefill and decode.

By default the model has Qwen3.5-0.8B's shape and random weights. On a GPU, install fla-core and
causal-conv1d, or the model's own layers are plain PyTorch. The exit status is 1 if recurd is slower
in a row. A list can be "none".
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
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
    add("--samples", type=int, default=5, help="to take the median of (5)")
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

    def serve(self) -> recurd.Client:
        return recurd.serve(device=self.device, device_memory="4G", timeout=None)

    def prompt(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(1000, (batch, length), device=self.device)

    def generate(self, ids: torch.Tensor, count: int) -> Any:
        mask = torch.ones_like(ids)
        return self.model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)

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


def main() -> int:
    arguments = parse_arguments()
    torch.manual_seed(0)
    bench = Bench(arguments)
    has = [name for name in ("fla", "causal_conv1d") if importlib.util.find_spec(name)]
    print(f"transformers {transformers.__version__}, on {' and '.join(has) or 'plain PyTorch'}")
    return int(not bench.compare_layers())


if __name__ == "__main__":
    sys.exit(main())
