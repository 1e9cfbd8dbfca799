"""Times and errors of PyTorch work on a GPU. A time is from replaying a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SAMPLES = 9
BURST_US = 1000
WARM_UP_US = 3000
MAX_BURST = 100
COPY_BYTES = 1 << 30


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want).norm() / want.float().norm())


@functools.cache
def _shared_memory() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one pool of memory alive for all captures on that stream.

    To allocate and free a pool for each capture would take longer than the timing itself.
    """
    stream, owner = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(owner, stream=stream):
        torch.zeros(1, device=DEVICE)
    return stream, owner


def capture(calls: Sequence[Callable[[], Any]]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """A graph of the calls, and the results that it writes. The first call must have run once."""
    stream, owner = _shared_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(owner.pool())
        # A call that waits for the GPU then raises, and does not spoil the later captures.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return graph, [call() for call in calls]
        finally:
            torch.cuda.set_sync_debug_mode("default")
            graph.capture_end()


def _median_us(graph: torch.cuda.CUDAGraph, warm_up: int, samples: int, burst: int) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    for mark in marks:
        for _ in range(warm_up if mark is marks[0] else burst):
            graph.replay()
        mark.record()
    torch.cuda.synchronize()
    elapsed_ms = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return float(1000 * statistics.median(elapsed_ms) / burst)


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    """The median time of a replay, in bursts that hide the host's launches."""
    rough_us = _median_us(graph, warm_up=1, samples=1, burst=1)
    warm_up = min(int(WARM_UP_US / rough_us), MAX_BURST)
    burst = min(max(int(BURST_US / rough_us), 1), MAX_BURST)
    return _median_us(graph, warm_up, SAMPLES, burst)


def time_us(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of one of the calls, when a graph replays them in turn."""
    calls[0]()  # compiles and tunes, which a graph cannot record
    graph, results = capture(calls)
    return replay_us(graph) / len(results)


def copy_bytes_per_us() -> float:
    """Read and written. In a graph a plain copy is far slower than a kernel, so this negates."""
    source, target = torch.empty(2, COPY_BYTES // 4, device=DEVICE)
    return 2 * COPY_BYTES / time_us([functools.partial(torch.neg, source, out=target)])
