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
from pathlib import Path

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


def time_recurd(bench: Path, case: Case, dtype: str, threads: int) -> float:
    """Return the median microseconds of one layer. The program also checks its own results."""
    command = [str(bench), "kernels", "--device", "cpu", "--json", "--l2norm", "--forgetting", "1"]
    command += ["--dtype", dtype, "--heads", f"{KEY_HEADS}/{VALUE_HEADS}"]
    if case.decodes:
        command += ["--batches", str(case.batch), "--layers", str(DECODE_LAYERS)]
    else:
        command += ["--lengths", f"{case.batch}x{case.tokens}"]
    environment = {**os.environ, "RECURD_CPU_THREADS": str(threads)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}{done.stdout}")
    return float(json.loads(done.stdout)["cases"][0]["time_us"])


def make_inputs(case: Case, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    rows = (case.batch, case.tokens)
    # Repeating q and k for each value head suits every release, and is left out of the time.
    query, key = (
        torch.randn(*rows, KEY_HEADS, HEAD_DIM).repeat_interleave(VALUE_HEADS // KEY_HEADS, dim=2)
        for _ in range(2)
    )
    return {
        "query": query.to(dtype),
        "key": key.to(dtype),
        "value": torch.randn(*rows, VALUE_HEADS, HEAD_DIM).to(dtype),
        "g": torch.nn.functional.logsigmoid(torch.randn(*rows, VALUE_HEADS)) / 16,
        "beta": torch.randn(*rows, VALUE_HEADS).sigmoid().to(dtype),
    }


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
    built = Path(__file__).resolve().parents[3] / "build" / "bin" / "recurd-bench"
    parser.add_argument("--bench", type=Path, default=built, help="the recurd-bench program")
    parser.add_argument(
        "--threads", type=int, default=torch.get_num_threads(), help="for both (PyTorch's choice)"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="of PyTorch for each row")
    arguments = parser.parse_args()
    if not arguments.bench.is_file():
        parser.error(f"there is no {arguments.bench}: build it, or name it with --bench")
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    print(
        f"{arguments.threads} threads, {KEY_HEADS}/{VALUE_HEADS} heads of {HEAD_DIM} x {HEAD_DIM}, "
        f"transformers {transformers.__version__}, torch {torch.__version__}\n\n"
        "mode    type batch tokens   recurd us transformers us speed-up"
    )
    speedups = []
    for dtype in DTYPES:
        for case in CASES:
            ours = time_recurd(arguments.bench.resolve(), case, dtype, arguments.threads)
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
    sys.exit(main())
