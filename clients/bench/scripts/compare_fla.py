#!/usr/bin/env python3
"""Times recurd's kernels beside flash-linear-attention (FLA) on one GPU, in one run.

Needs PyTorch, Triton and fla-core. Speedups are FLA's time over ours; errors are ours over FLA's,
each against float64 on the same input. The exit status is 1 if a part fails, or if an error is more
than 1.25 times FLA's. A part that fails leaves a gap in the table, and the others go on.

By default it times the gated delta rule in many shapes, through recurd-bench, and the prefills
of FlashQLA and FlashInfer too if they are installed. --operators times each operator in one shape,
through recurd.ops, and needs the recurd package.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import prefill_chart
import recurd_bench
from recurd_bench import HERE, PREFILL_CASES, TIMEOUT_S

Case = dict[str, Any]

MAX_ERROR_RATIO = 1.25
SHAPE_KEYS = ("mode", "key_heads", "value_heads", "key_dim", "value_dim")
DECODE_FLAGS = ["--defer=auto", "--samples=64"]  # as in the daemon, and through four folds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    recurd_bench.add_flag(parser)
    add("--operators", help="all, or some such as kda,rwkv7; --cases none leaves out prefill")
    add("--cases", default=str(PREFILL_CASES), help="a CSV file of prefills, or none")
    add("--batches", default="1,8,64,256", help="decode batch sizes, or none")
    add("--kernels", default="auto", help="our prefill kernels to time, such as auto,portable")
    add("--dtype", default="bf16", choices=("bf16", "fp16"))
    add("--forgetting", default=0.75, type=float, help="the share of heads that forget")
    add("--no-errors", action="store_true", help="compare times only")
    add(
        "--jobs",
        default=min(len(os.sched_getaffinity(0)), 16),
        type=int,
        help="processes that compile FLA beforehand; 0 if Triton's cache is warm",
    )
    add("--json", type=Path, help="also write every figure to this file")
    add("--chart", type=Path, help="also draw the first kernel's prefills in this SVG file")
    arguments = parser.parse_args()
    if arguments.chart and (arguments.cases == "none" or arguments.operators):
        parser.error("a chart needs the gated delta rule's prefill cases")
    if arguments.cases == arguments.batches == "none":
        parser.error("with no cases and no batches there is nothing to time")
    return arguments


class Comparison:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments = arguments
        self.scratch = scratch
        self.failures: list[str] = []
        self.started_s = time.monotonic()

    def progress(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started_s:5.1f} s] {text}", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failures:
                traceback.print_exc(limit=-3)
            self.failures.append(name)
            self.progress(f"{name} failed: {error!r:.200}")

    def bench(self, *flags: str) -> dict[str, Any]:
        arguments = self.arguments
        inputs = [f"--dtype={arguments.dtype}", f"--forgetting={arguments.forgetting}"]
        report, passed = recurd_bench.kernels(arguments.bench, "--device=cuda", *flags, *inputs)
        if not passed:
            self.failures.append("recurd-bench")
        return report

    def precompile(self, cases: list[Case]) -> None:
        """Compiles in parallel the 35 or so kernels that FLA has for each head count."""
        shapes = list({tuple(case[key] for key in SHAPE_KEYS): case for case in cases}.values())
        prefills = sum(shape["mode"] == "prefill" for shape in shapes)
        jobs = []
        for shape in shapes:
            shares = max(self.arguments.jobs // prefills, 1) if shape["mode"] == "prefill" else 1
            small = {key: shape[key] for key in SHAPE_KEYS} | {"lengths": [128]}
            job = {"case": small, "dtype": self.arguments.dtype, "shares": shares}
            jobs += [json.dumps(job | {"share": share}) for share in range(shares)]

        def run(job: str) -> None:
            command = [sys.executable, str(HERE / "peers.py"), job]
            environment = os.environ | {"FLA_CACHE_RESULTS": "0", "OMP_NUM_THREADS": "1"}
            done = subprocess.run(
                command, env=environment, capture_output=True, timeout=TIMEOUT_S, check=False
            )
            if done.returncode != 0:
                raise RuntimeError(done.stderr.decode(errors="replace")[-180:])

        self.progress(f"compiling FLA in {len(jobs)} processes")
        with ThreadPoolExecutor(self.arguments.jobs + 1) as pool:
            list(pool.map(run, jobs))

    def run_ours(self, flags: list[str], kernels: list[str], cases: list[Case]) -> None:
        dump = self.scratch / cases[0]["mode"]
        for kernel in kernels:
            self.progress(f"timing recurd's {cases[0]['mode']}, kernel {kernel}")
            checks = ["--check-heads=2"]
            if not self.arguments.no_errors and not dump.exists():
                checks.append(f"--dump={dump}")
            with self.part(f"recurd ({kernel})"):
                report = self.bench(*flags, f"--kernel={kernel}", *checks)
                for case, row in zip(cases, report["cases"], strict=False):
                    row.update({key: report.get(key) for key in ("device_name", "copy_gb_per_s")})
                    case["recurd"][kernel] = row

    def run_fla(self, case: Case, number: int) -> None:
        import peers

        arguments, name = self.arguments, f"FLA on {label(case)}"
        with self.part(f"timing {name}"):
            case["fla_us"] = peers.time_fla(case, arguments.dtype, arguments.forgetting)
        for peer in peers.INSTALLED if case["mode"] == "prefill" else []:
            with self.part(f"timing {peer} on {label(case)}"):
                time_us = peers.time_other(peer, case, arguments.dtype, arguments.forgetting)
                case.setdefault("others_us", {})[peer] = time_us
        checks = [row["check"] for row in case["recurd"].values() if "check" in row]
        if checks and not arguments.no_errors:
            with self.part(f"checking {name}"):
                dump = self.scratch / case["mode"] / str(number)
                errors = peers.fla_errors(case, arguments.dtype, checks[0]["heads"], dump)
                case["fla_errors"] = dict(zip(("output_error", "state_error"), errors, strict=True))


def label(case: Case) -> str:
    return f"{case['key_heads']}/{case['value_heads']} {case['label']}"


def ratio(numerator: float | None, denominator: float | None) -> float:
    return numerator / denominator if numerator and denominator else math.nan


def speedup(case: Case, kernel: str) -> float:
    return ratio(case.get("fla_us"), case["recurd"].get(kernel, {}).get("time_us"))


def error_ratios(case: Case, kernel: str) -> list[float]:
    ours, theirs = case["recurd"].get(kernel, {}).get("check", {}), case.get("fla_errors", {})
    return [ratio(ours.get(key), theirs.get(key)) for key in ("output_error", "state_error")]


def format_row(case: Case, kernels: list[str]) -> str:
    line = f"{label(case):<24} {case.get('fla_us', math.nan):8.1f}"
    for kernel in kernels:
        row = case["recurd"].get(kernel, {})
        output, state = error_ratios(case, kernel)
        line += f" | {row.get('kernel', 'FAILED'):<12} {row.get('time_us', math.nan):8.1f}"
        line += f" {speedup(case, kernel):6.2f}x {output:5.2f} {state:5.2f}"
        if row.get("copy_gb_per_s") and row.get("gb_per_s"):
            line += f" {row['gb_per_s'] / row['copy_gb_per_s']:.1%} of a copy"
            line += f" ({row['copy_gb_per_s']:.0f} GB/s)"
        if not row.get("check", {}).get("within_bounds", True):
            line += " OUT OF BOUNDS"
        if "failure" in row:
            line += f" {row['failure']:.80}"
    others = case.get("others_us", {})
    return line + "".join(f" | {peer} {time_us:.1f}" for peer, time_us in others.items())


def summarize(cases: list[Case], kernel: str) -> float:
    """Prints the means, and returns the worst ratio of errors."""
    speedups = {"FLA in this run": [speedup(case, kernel) for case in cases]}
    for case in cases:
        time_us = case["recurd"].get(kernel, {}).get("time_us")
        for peer, peer_us in case.get("others_us", {}).items():
            speedups.setdefault(f"{peer} in this run", []).append(ratio(peer_us, time_us))
        for peer, peer_us in case["peers_us"].items():
            speedups.setdefault(f"{peer}_us in the file", []).append(ratio(peer_us, time_us))
    for peer, values in speedups.items():
        if known := [value for value in values if not math.isnan(value)]:
            print(
                f"{kernel} against {peer}: geometric mean {statistics.geometric_mean(known):.2f}x,"
                f" least {min(known):.2f}x, {len(known)} rows"
            )
    ratios = [value for case in cases for value in error_ratios(case, kernel)]
    worst = max((value for value in ratios if not math.isnan(value)), default=math.nan)
    if not math.isnan(worst):
        print(f"{kernel}: the worst error is {worst:.2f} times FLA's")
    return worst


def compare(comparison: Comparison) -> list[Case]:
    arguments = comparison.arguments
    tables = []
    for flag, value, kernels, others in (
        ("--cases", arguments.cases, arguments.kernels.split(","), []),
        ("--batches", arguments.batches, ["auto"], DECODE_FLAGS),
    ):
        if value != "none":
            listed = comparison.bench(f"{flag}={value}", "--list")["cases"]
            cases = [case | {"recurd": {}} for case in listed]
            tables.append(([f"{flag}={value}", *others], kernels, cases))
    everything = [case for _, _, cases in tables for case in cases]

    if arguments.jobs > 0:
        with comparison.part("compiling FLA beforehand"):
            comparison.precompile(everything)
    for table in tables:
        comparison.run_ours(*table)

    has_fla = False
    with comparison.part("importing FLA"):
        import peers

        peers.prepare()
        has_fla = True

    for _, kernels, cases in tables:
        comparison.progress(f"timing FLA's {cases[0]['mode']}")
        columns = f" | {'kernel':<12} {'us':>8} speedup o err S err"
        print(f"\n{cases[0]['mode']:<24} {'FLA us':>8}{columns * len(kernels)}")
        for number, case in enumerate(cases):
            if has_fla:
                comparison.run_fla(case, number)
            print(format_row(case, kernels), flush=True)
        for kernel in kernels:
            if summarize(cases, kernel) > MAX_ERROR_RATIO:
                comparison.failures.append(f"the error of {kernel} in {cases[0]['mode']}")
    return everything


def compare_every_operator(comparison: Comparison) -> list[Case]:
    import compare_operators
    import peers

    peers.prepare()
    rows = compare_operators.compare(comparison.arguments, comparison.part)
    for row in rows:
        if any(ratio > MAX_ERROR_RATIO for ratio in compare_operators.error_ratios(row)):
            comparison.failures.append(f"the error of {row['op']}")
    return rows


def main() -> int:
    arguments = parse_arguments()
    # Otherwise FLA hands the work to other libraries, if they are installed.
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    with tempfile.TemporaryDirectory(prefix="recurd-compare-") as scratch:
        comparison = Comparison(arguments, Path(scratch))
        try:
            cases = (compare_every_operator if arguments.operators else compare)(comparison)
        except (ImportError, OSError, RuntimeError) as error:
            sys.exit(f"compare_fla.py: {error}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"cases": cases}) + "\n")
    if arguments.chart:
        with comparison.part("drawing the chart"):
            chart = prefill_chart.draw(cases, arguments.kernels.split(",")[0])
            arguments.chart.write_text(chart, encoding="utf-8")
    comparison.progress(f"failed: {comparison.failures[:5]}" if comparison.failures else "done")
    return 1 if comparison.failures else 0


if __name__ == "__main__":
    sys.exit(main())
