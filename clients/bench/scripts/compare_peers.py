#!/usr/bin/env python3
"""Times recurd.ops beside FlashInfer, FlashQLA and flash-linear-attention (FLA), on one GPU.

All get the same tensors, and each peer that is installed counts with its fastest correct setting.
Errors are against recurd's fp32 kernel that runs token by token. A speedup is the best peer's time
over recurd's, and the last column is the row's floor as a share of recurd's time.

A setting that fails is reported, and the rest goes on. The exit status is 1 if recurd fails a row
or errs over 1.25 times as much as FLA, or if none of a peer's settings is correct.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import measuring
import operator_cases
import peer_cases
import peers
import prefill_chart
import torch
from operator_cases import Tensors
from peer_cases import Case
from torch import Tensor

Row = dict[str, Any]

HERE = Path(__file__).resolve().parent
PREFILLS = (HERE if HERE.name == "recurd" else HERE.parent) / "prefill.csv"  # installed, or not
OUR_BOUNDS = {"bf16": 0.008, "fp16": 0.005}
PEERS_BOUND = 0.02
MAX_ERROR_RATIO = 1.25
NEGLIGIBLE_ERROR = 1e-5  # in a decode's fp32 state, only the last bits differ
PREFILLS_A_GRAPH = 4
DECODE_LAYERS = 24
DECODE_STATE_BYTES = 4 << 30  # fewer layers rather than more than this


def compile_cases(peer: str, cases: list[Case], dtype: str) -> None:
    """Fills the peer's cache on disk. FLA keeps no tuning, since other processes use the GPU."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    for case in cases:
        inputs = peer_cases.make_inputs(case, dtype)
        for setting in peers.PEERS[peer](case).values():
            setting(inputs)()


def compile_in_parallel(cases: list[Case], arguments: argparse.Namespace) -> None:
    """The peers compile anew for each shape of heads. Failures show later, when a row is timed."""
    groups: dict[tuple[Any, ...], list[Case]] = {}
    for peer, case in itertools.product(arguments.peers, cases):
        if peers.PEERS[peer](case):
            groups.setdefault((peer, case.op, case.shape, case.decodes), []).append(case)
    print(f"compiling the peers' kernels for {len(groups)} shapes", file=sys.stderr)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for (peer, *_), group in groups.items():
            pool.submit(compile_cases, peer, group, arguments.dtype)


def measure(
    setting: peers.Setting, layers: list[Tensors], want: tuple[Tensor, Tensor], bound: float
) -> Row:
    """The time of one layer's call and the errors of the first, or else the failure."""
    try:
        calls = [setting(x) for x in layers]
        output, state = calls[0]()
        if output.numel() > want[0].numel():  # FLA's stand-in for a step of the delta product
            output = output[:, -1:]
        errors = [
            measuring.error(output.reshape_as(want[0]), want[0]),
            measuring.error(state, want[1]),
        ]
        if not all(each <= bound for each in errors):  # a NaN is not
            raise ArithmeticError(f"errors of {errors[0]:.2g} and {errors[1]:.2g}")
        graph, results = measuring.capture(calls if len(calls) > 1 else calls * PREFILLS_A_GRAPH)
        replayed = results[0][0].fill_(math.nan)
        time_us = measuring.replay_us(graph) / len(results)
        if replayed.isnan().any():
            raise RuntimeError("a replay does not write the output")
    except Exception as failure:
        return {"failure": f"{failure!r:.200}"}
    return {"time_us": time_us, "errors": errors}


def compare(case: Case, arguments: argparse.Namespace, bytes_per_us: float) -> Row:
    torch.manual_seed(0)
    make = partial(peer_cases.make_inputs, case, arguments.dtype)
    layers = [first := make()]
    if case.decodes:  # each layer has its own states, so that few of them stay in the cache
        count = min(DECODE_LAYERS, DECODE_STATE_BYTES // first["initial_state"].nbytes)
        layers += [make() for _ in range(count - 1)]
    exact = {
        name: each.float() if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in first.items()
    }
    want = operator_cases.ours(case.op, exact, decode=True)()
    row: Row = {"case": str(case), "heads": case.heads, "lengths": case.text, "peers": {}}
    row["floor_us"] = peer_cases.floor_us(case, first, bytes_per_us, arguments.tflops)
    row["recurd"] = measure(partial(peers.recurd, case), layers, want, OUR_BOUNDS[arguments.dtype])
    for peer in arguments.peers:
        settings = peers.PEERS[peer](case).items()
        if tried := {name: measure(each, layers, want, PEERS_BOUND) for name, each in settings}:
            best = min(tried, key=lambda name: tried[name].get("time_us", math.inf))
            row["peers"][peer] = tried[best] | {"setting": best, "settings": tried}
    if times := [each["time_us"] for each in row["peers"].values() if "time_us" in each]:
        row["best_us"] = min(times)
    return row


def faults(row: Row) -> list[str]:
    sides = {"recurd": row["recurd"], **row["peers"]}
    found = [f"{name}: {each['failure']}" for name, each in sides.items() if "failure" in each]
    ours, theirs = (sides.get(name, {}).get("errors", []) for name in ("recurd", "fla"))
    ratios = [a / max(b, NEGLIGIBLE_ERROR) for a, b in zip(ours, theirs, strict=False)]
    return found + [f"{each:.2f} times FLA's error" for each in ratios if each > MAX_ERROR_RATIO]


def format_row(row: Row, names: list[str]) -> str:
    sides = [*(row["peers"].get(name, {}) for name in names), row["recurd"]]
    cells = [f"{each['time_us']:.1f}" if "time_us" in each else "-" for each in sides]
    ours_us = row["recurd"].get("time_us", math.nan)
    cells += [f"{row.get('best_us', math.nan) / ours_us:.2f}", f"{row['floor_us'] / ours_us:.0%}"]
    line = f"{row['case']:<48}" + "".join(f"{cell:>11}" for cell in cells)
    return "\n  FAILED ".join([line, *faults(row)])


def print_means(rows: list[Row]) -> None:
    speedups: dict[str, list[float]] = {}
    for row in rows:
        times = {name: each.get("time_us") for name, each in row["peers"].items()}
        for name, time_us in (times | {"the best peer": row.get("best_us")}).items():
            if time_us and "time_us" in row["recurd"]:
                speedups.setdefault(name, []).append(time_us / row["recurd"]["time_us"])
    for name, values in speedups.items():
        print(
            f"against {name}: geometric mean {statistics.geometric_mean(values):.2f}, least"
            f" {min(values):.2f}, slower on {sum(each < 1 for each in values)} of {len(values)}"
        )


def parse_arguments() -> tuple[argparse.Namespace, dict[str, list[Case]]]:
    """Also returns the cases that were asked for, by table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add(
        "tables",
        nargs="*",
        help="decode, prefill, no-forgetting, kda, other-prefills or other-decodes",
    )
    add("--peers", nargs="*", default=peers.INSTALLED, choices=peers.INSTALLED)
    add("--only", default="", help="only the rows whose label has this text, such as 16/32")
    add(
        "--cases", type=Path, default=PREFILLS, help="a CSV file of the gated delta rule's prefills"
    )
    add("--batches", type=int, nargs="+", default=[1, 8, 64, 256], help="of a decode")
    add("--dtype", default="bf16", choices=OUR_BOUNDS)
    add(
        "--tflops", type=float, default=989, help="the card's dense rate (989, an H100's or H200's)"
    )
    add("--jobs", type=int, default=8, help="processes that compile the peers first; 0 for none")
    add("--json", type=Path, help="also write every setting's time and errors to this file")
    add("--chart", type=Path, help="also draw the table prefill in this SVG file")
    arguments = parser.parse_args()
    try:
        known = peer_cases.tables(arguments.cases, arguments.batches)
    except KeyError as error:
        parser.error(f"{arguments.cases} has no column {error}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot list the cases: {error}")
    if unknown := set(arguments.tables) - set(known):
        parser.error(f"there is no table {unknown.pop()!r}; there are {', '.join(known)}")
    tables = {
        name: cases
        for name in arguments.tables or known
        if (cases := [case for case in known[name] if arguments.only in str(case)])
    }
    if not tables:
        parser.error(f"no row has {arguments.only!r} in its label")
    if arguments.chart and not ("prefill" in tables and arguments.peers):
        parser.error("a chart needs the table prefill, and a peer")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return arguments, tables


def main() -> int:
    arguments, tables = parse_arguments()
    if arguments.jobs > 0:
        compile_in_parallel([*itertools.chain(*tables.values())], arguments)
    bytes_per_us, device = measuring.copy_bytes_per_us(), torch.cuda.get_device_name()
    versions = {
        name: import_module(name).__version__ for name in ("recurd", "torch", *arguments.peers)
    }
    print(f"{device}, where a copy moves {bytes_per_us / 1000:.0f} GB/s;", versions)
    figures: dict[str, Any] = {"device": device, "versions": versions, "tables": {}}
    for name, cases in tables.items():
        columns = [*arguments.peers, "recurd", "speedup", "floor"]
        print(f"\n{name + ', in microseconds':<48}" + "".join(f"{each:>11}" for each in columns))
        rows = figures["tables"][name] = []
        for case in cases:
            rows.append(compare(case, arguments, bytes_per_us))
            print(format_row(rows[-1], arguments.peers), flush=True)
        print_means(rows)
        if arguments.json:
            arguments.json.write_text(json.dumps(figures) + "\n")
    if arguments.chart:
        arguments.chart.write_text(prefill_chart.draw(figures), encoding="utf-8")
    return int(any(faults(row) for rows in figures["tables"].values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
