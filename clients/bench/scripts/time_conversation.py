#!/usr/bin/env python3
"""Times `use()` and a long conversation's resumption, at Qwen3.5-9B's shape with random weights.

The conversation is resumed by a new engine and connection, up to the next token: from the daemon's
host memory, and then from a cold disk by restarted daemons. The exit status is 1 if `use()` takes
3 s or more, if resuming from host memory is less than 10 times as fast as reading the conversation
again, or if resuming from the disk reaches less than 80% of the disk's rate.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from ceilings import cold_rates, drop_cached, timed

import recurd

QWEN3_5_9B = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
TINY = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
USE_LIMIT_S = 3
RESUME_SPEEDUP = 10
SHARE_OF_DISK_RATE = 0.8
SAMPLES = 7


def next_token(model: Any, ids: torch.Tensor, open_cache: Callable[[], Any]) -> tuple[float, int]:
    """The seconds until the token is known, and the token. The call goes on a little longer."""
    found: list[tuple[float, int]] = []

    def note(whole: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        token = int(whole[0, -1])
        found.append((time.perf_counter() - start, token))
        return whole.new_ones(1, dtype=torch.bool)

    start = time.perf_counter()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=1,
        do_sample=False,
        past_key_values=open_cache(),
        stopping_criteria=[note],
    )
    return found[0]


def check_ms(engine: recurd.transformers.Engine, thorough: bool) -> float:
    """The first check of a kind also loads its kernels, so it is left out."""

    def once() -> float:
        with engine._session.call():
            return timed(lambda: engine._session.identify(thorough=thorough))[0]

    return 1e3 * min(once(), once())


def save(model: Any, client: recurd.Client, ids: torch.Tensor) -> tuple[float, float, int]:
    """Returns the seconds of `use()` and of reading the conversation, and how it goes on."""
    use_s, engine = timed(lambda: recurd.transformers.use(model, client))
    with engine:
        weights = sum(each.nbytes for each in model.parameters())
        print(f"use(): {use_s:.2f} s for {weights / 1e9:.1f} GB, on the {engine.path} path")
        print(f"weight checks: {check_ms(engine, False):.1f} ms quick, ", end="")
        print(f"{check_ms(engine, True):.1f} ms thorough")
        again_s = min(next_token(model, ids, lambda: None)[0] for _ in range(2))
        cache = engine.cache("long")
        model.base_model(ids[:, :-1], past_key_values=cache)
        print(f"checkpoint: {timed(cache.checkpoint)[0]:.2f} s; ", end="")
        print(f"save: {timed(cache.save)[0]:.2f} s", flush=True)
        return use_s, again_s, next_token(model, ids, cache.fork)[1]


def resume_s(model: Any, url: str, ids: torch.Tensor, want: int) -> tuple[float, int]:
    """The seconds, and the bytes that the daemon has read from its disk."""
    with recurd.transformers.use(model, recurd.connect(url, timeout=None)) as engine:
        seconds, got = next_token(model, ids, lambda: engine.cache("long"))
        read = engine.model.client.stats()["read_bytes"]
        engine.cache("long").rewind(ids.shape[1] - 1)
        engine.model.open("long").offload("host")
    if got != want:
        sys.exit("the resumed conversation went on with another token")
    return seconds, read


def measure(model: Any, ids: torch.Tensor, folder: Path) -> bool:
    options = {"device_memory": "1G", "host_memory": "3G", "state_dir": folder, "timeout": None}
    with recurd.serve(device=str(ids.device), **options) as client:
        use_s, again_s, want = save(model, client, ids)
        samples = [resume_s(model, client.url, ids, want)[0] for _ in range(1 + SAMPLES)]
        host_s = statistics.median(samples[1:])  # the first one's state may be on the device
        print(
            f"{ids.shape[1]} tokens: {1e3 * again_s:.0f} ms to read again, and "
            f"{1e3 * host_s:.0f} ms to resume from host memory: {again_s / host_s:.1f}x",
            flush=True,
        )

    def resume_cold() -> float:
        with recurd.serve(device=str(ids.device), **options) as client:
            drop_cached(folder)
            seconds, read = resume_s(model, client.url, ids, want)
        print(f"from a cold disk: {1e3 * seconds:.0f} ms for {read / 1e6:.0f} MB", flush=True)
        return read / seconds

    rate, ceiling = cold_rates(resume_cold, folder)
    print(f"that is {rate / 1e9:.2f} of the disk's {ceiling / 1e9:.2f} GB/s, {rate / ceiling:.0%}")
    is_fast = again_s >= RESUME_SPEEDUP * host_s and rate >= SHARE_OF_DISK_RATE * ceiling
    return is_fast and use_s < USE_LIMIT_S


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=Path(), help="on the disk to resume from (this one)")
    add("--tiny", action="store_true", help="a small model, to try the script")
    arguments = parser.parse_args()
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    length, sizes = (200, QWEN3_5_9B | TINY) if arguments.tiny else (32768, QWEN3_5_9B)
    with torch.device(device):
        config = transformers.Qwen3_5TextConfig(**sizes)
        maker: Any = transformers.AutoModelForCausalLM
        model = maker.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.randint(1000, (1, length), device=device)
    with tempfile.TemporaryDirectory(prefix="recurd-resume-", dir=arguments.folder) as folder:
        return int(not measure(model, ids, Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
