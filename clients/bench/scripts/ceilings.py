"""The machine's own rates, in bytes a second, against which a transfer is judged."""

from __future__ import annotations

import concurrent.futures
import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

_PIECE_BYTES = 16 << 20
_READERS = (1, 4, 8)
_COLD_ROUNDS = 3

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """The seconds until the GPU has finished it too, and its result."""
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def pinned_copy_rate(nbytes: int, device: str) -> float:
    """Of one copy from pinned host memory, at the best of five."""
    source = torch.zeros(nbytes, dtype=torch.uint8, pin_memory=device != "cpu")
    target = torch.empty_like(source, device=device)
    return nbytes / min(timed(lambda: target.copy_(source, non_blocking=True))[0] for _ in range(5))


def _files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.rglob("*") if each.is_file())


def drop_cached(folder: Path) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_through(paths: list[Path]) -> int:
    """Past the page cache, where the file system allows that."""
    total = 0
    with mmap.mmap(-1, _PIECE_BYTES, flags=mmap.MAP_PRIVATE) as piece:
        piece.madvise(mmap.MADV_HUGEPAGE)  # a virtual disk is far slower into scattered pages
        for path in paths:
            with path.open("rb", buffering=0) as file:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                while file.readinto(piece) == len(piece):
                    pass
                total += file.tell()
    return total


def cold_read_rate(folder: Path) -> float:
    """Of reading all its files, with the number of threads that does best."""
    paths, rates = _files(folder), []
    for readers in _READERS:
        drop_cached(folder)
        with concurrent.futures.ThreadPoolExecutor(readers) as pool:
            start = time.perf_counter()
            total = sum(pool.map(_read_through, (paths[i::readers] for i in range(readers))))
            rates.append(total / (time.perf_counter() - start))
    return max(rates)


def cold_rates(sample: Callable[[], float], folder: Path) -> tuple[float, float]:
    """A rate that `sample` gives, and the disk's just after it: the median of a few such pairs.

    A virtual disk's own rate can change by a third within seconds.
    """
    pairs = [(sample(), cold_read_rate(folder)) for _ in range(_COLD_ROUNDS)]
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[_COLD_ROUNDS // 2]
