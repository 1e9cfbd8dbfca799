#!/usr/bin/env python3
"""Times `use()` and a long conversation's resumption, at Qwen3.5-9B's shape with random weights.

The conversation is resumed by a new engine and connection, from the daemon's host memory, up to the
next token. The exit status is 1 if `use()` takes 3 s or more, or if resuming is less than 10 times
as fast as reading the conversation again.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers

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

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def next_token(model: Any, ids: torch.Tensor, cache: Any = None) -> Any:
    mask = torch.ones_like(ids)
    return model.generate(
        ids, attention_mask=mask, max_new_tokens=1, do_sample=False, past_key_values=cache
    )


def check_ms(engine: recurd.transformers.Engine, thorough: bool) -> float:
    with engine._session.call():
        return 1e3 * timed(lambda: engine._session.identify(thorough=thorough))[0]


def resume_s(model: Any, url: str, ids: torch.Tensor, want: torch.Tensor) -> float:
    with recurd.transformers.use(model, recurd.connect(url, timeout=None)) as engine:
        engine.model.open("long").offload("host")
        seconds, got = timed(lambda: next_token(model, ids, engine.cache("long")))
        engine.cache("long").rewind(ids.shape[1] - 1)
    if not got.equal(want):
        sys.exit("the resumed conversation went on with another token")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script")
    arguments = parser.parse_args()
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    length, sizes = (200, QWEN3_5_9B | TINY) if arguments.tiny else (32768, QWEN3_5_9B)
    with torch.device(device):
        config = transformers.Qwen3_5TextConfig(**sizes)
        maker: Any = transformers.AutoModelForCausalLM
        model = maker.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.randint(1000, (1, length), device=device)
    memory = "256M" if arguments.tiny else "6G"

    with recurd.serve(
        device=device, device_memory=memory, host_memory=memory, timeout=None
    ) as client:
        use_s, engine = timed(lambda: recurd.transformers.use(model, client))
        with engine:
            weights = sum(each.nbytes for each in model.parameters())
            print(f"use(): {use_s:.2f} s for {weights / 1e9:.1f} GB, on the {engine.path} path")
            print(f"weight checks: {check_ms(engine, False):.1f} ms quick, ", end="")
            print(f"{check_ms(engine, True):.1f} ms thorough")
            again_s = min(timed(lambda: next_token(model, ids))[0] for _ in range(2))
            cache = engine.cache("long")
            model.base_model(ids[:, :-1], past_key_values=cache)
            print(f"checkpoint of {length} tokens: {timed(cache.checkpoint)[0]:.2f} s")
            want = next_token(model, ids, cache.fork())
        resumed_s = statistics.median(resume_s(model, client.url, ids, want) for _ in range(3))

    print(
        f"read again: {1e3 * again_s:.0f} ms; resume from host memory: {1e3 * resumed_s:.0f} ms; "
        f"{again_s / resumed_s:.1f}x"
    )
    return int(use_s >= USE_LIMIT_S or again_s < RESUME_SPEEDUP * resumed_s)


if __name__ == "__main__":
    sys.exit(main())
