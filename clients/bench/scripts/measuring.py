"""Times and errors of PyTorch work on a GPU, measured as recurd-bench measures its own."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SAMPLES = 15
BURST_US = 1000
WARM_UP_US = 5000
MAX_BURST = 100


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm())


def _median_us(graph: torch.cuda.CUDAGraph, warm_up: int, samples: int, burst: int) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    for mark in marks:
        for _ in range(warm_up if mark is marks[0] else burst):
            graph.replay()
        mark.record()
    torch.cuda.synchronize()
    elapsed_ms = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return float(1000 * statistics.median(elapsed_ms) / burst)


def time_us(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of one of the calls, when a CUDA graph replays them in turn."""
    # This tunes the kernels, and caches the chunk tables, whose making a graph cannot record.
    calls[0]()
    torch.cuda.synchronize()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Kept, or the allocator would give every call the same memory to write.
        results = [call() for call in calls]
    rough_us = _median_us(graph, warm_up=1, samples=1, burst=1)
    warm_up = min(int(WARM_UP_US / rough_us), MAX_BURST)
    burst = min(max(int(BURST_US / rough_us), 1), MAX_BURST)
    return _median_us(graph, warm_up, SAMPLES, burst) / len(results)
