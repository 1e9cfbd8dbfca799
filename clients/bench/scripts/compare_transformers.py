#!/usr/bin/env python3
"""Time recurd's CPU back end beside transformers' PyTorch fallback for the gated delta rule.

Both get the same cores, shapes and types, start from a state, return the final one, and normalise
q and k themselves. PyTorch suffers more from other work on the machine, so its best time is set
against recurd's median. Needs torch and transformers. The exit status is 1 if recurd loses a row.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

import operator_cases
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

KEY_HEADS, VALUE_HEADS, HEAD_DIM = 16, 32, 128
DECODE_LAYERS = 8
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Case:
    batch: int
    tokens: int

    @property
    def decodes(self) -> bool:
        return self.tokens == 1


CASES = [
    *(Case(1, tokens) for tokens in (16, 64, 256, 1024, 4096)),
    Case(4, 512),
    Case(16, 128),
    *(Case(batch, 1) for batch in (1, 8, 64)),
]


def time_recurd(bench: str, case: Case, dtype: str) -> float:
    """Return the median microseconds of one layer. The program also checks its own results."""
    flags = ["--device=cpu", "--l2norm", "--forgetting=1", f"--dtype={dtype}"]
    flags += [f"--heads={KEY_HEADS}/{VALUE_HEADS}"]
    if case.decodes:
        flags += [f"--batches={case.batch}", f"--layers={DECODE_LAYERS}"]
    else:
        flags += [f"--lengths={case.batch}x{case.tokens}"]
    report = json.loads(subprocess.check_output([bench, "kernels", "--json", *flags]))
    return float(report["cases"][0]["time_us"])


def make_inputs(case: Case, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    shape = operator_cases.Shape(KEY_HEADS, VALUE_HEADS, HEAD_DIM, HEAD_DIM)
    x = operator_cases.make_inputs("gated_delta_rule", shape, case.batch, case.tokens, dtype, 1)
    # Repeating q and k for each value head suits every release, and is left out of the time.
    query, key = (x[name].repeat_interleave(VALUE_HEADS // KEY_HEADS, dim=2) for name in "qk")
    return {"query": query, "key": key, "value": x["v"], "g": x["g"], "beta": x["beta"].to(dtype)}


def time_transformers(case: Case, dtype: str, seconds: float) -> float:
    """Return the microseconds of one layer in the best of three passes or more."""
    function = (
        qwen.torch_recurrent_gated_delta_rule if case.decodes else qwen.torch_chunk_gated_delta_rule
    )
    inputs = make_inputs(case, DTYPES[dtype])
    layers = DECODE_LAYERS if case.decodes else 1
    states = [torch.randn(case.batch, VALUE_HEADS, HEAD_DIM, HEAD_DIM) for _ in range(layers)]

    def one_pass() -> float:
        start = time.perf_counter()
        for layer, state in enumerate(states):
            _, states[layer] = function(
                **inputs, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
            )
        return (time.perf_counter() - start) / layers * 1e6

    with torch.inference_mode():
        one_pass()
        deadline = time.perf_counter() + seconds
        samples: list[float] = []
        while len(samples) < 3 or time.perf_counter() < deadline:
            samples.append(one_pass())
    return min(samples)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", default="recurd-bench", help="the path of recurd-bench")
    parser.add_argument(
        "--threads", type=int, default=torch.get_num_threads(), help="for both (PyTorch's choice)"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="of PyTorch for each row")
    arguments = parser.parse_args()
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    os.environ["RECURD_CPU_THREADS"] = str(arguments.threads)
    print(
        f"{arguments.threads} threads, {KEY_HEADS}/{VALUE_HEADS} heads of {HEAD_DIM} x {HEAD_DIM}, "
        f"transformers {transformers.__version__}, torch {torch.__version__}\n\n"
        "mode    type batch tokens   recurd us transformers us speed-up"
    )
    speedups = []
    for dtype in DTYPES:
        for case in CASES:
            ours = time_recurd(arguments.bench, case, dtype)
            theirs = time_transformers(case, dtype, arguments.seconds)
            speedups.append(theirs / ours)
            mode = "decode" if case.decodes else "prefill"
            print(
                f"{mode:7} {dtype} {case.batch:5} {case.tokens:6}"
                f" {ours:11.0f} {theirs:15.0f} {speedups[-1]:7.1f}x",
                flush=True,
            )
    print(
        f"\ngeometric mean {statistics.geometric_mean(speedups):.1f}x, least {min(speedups):.1f}x"
    )
    return int(min(speedups) <= 1)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare_transformers.py: {error}")
