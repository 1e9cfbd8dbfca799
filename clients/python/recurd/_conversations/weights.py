"""Tells one set of weights from another, and notices when a set changes.

`fingerprint` names weights for good, and gives the same result on every device. A `Watch` only
compares weights with what they were, which is cheap enough to do at each call. Both work on the
tensors' own device, and move only a few bytes in a thousand to the host.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from recurd._errors import UnsupportedError

Weights = Mapping[str, Any]
"""Tensors by name. A value may also be a setting, or a tuple of both, as in a state_dict."""

_ROW_BYTES = 1 << 14
_PIECE_BYTES = 1 << 24  # bounds the temporary memory, which is twice as much
_PLAIN = (Tensor, torch.nn.Parameter)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def _parts(value: Any) -> Iterator[Tensor | str]:
    """Takes a value apart into plain tensors and text. A quantised tensor has several of each."""
    if type(value) in _PLAIN and not value.is_quantized:
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _parts(item)
    elif not isinstance(value, Tensor):
        yield _ADDRESS.sub("", repr(value))
    elif is_traceable_wrapper_subclass(value):
        names, settings = value.__tensor_flatten__()
        yield from _parts([type(value).__name__, settings, *(getattr(value, n) for n in names)])
    else:
        yield value.dequantize() if value.is_quantized else value


def raw_bytes(tensor: Tensor) -> Tensor:
    """The elements in order, as 1-D uint8 that is aligned to 8 bytes. It is a view if it can be."""
    flat = tensor.detach().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    noise = bytearray(hashlib.shake_256(b"recurd").digest(2 * _ROW_BYTES))
    return torch.frombuffer(noise, dtype=torch.int64).to(device)


def _hash_rows(tensor: Tensor) -> bytes:
    """64 bits for each row: the sum of its 32-bit words times fixed random numbers, modulo 2^64."""
    sums = []
    for piece in torch.split(raw_bytes(tensor), _PIECE_BYTES):
        if missing := -len(piece) % _ROW_BYTES:
            piece = torch.nn.functional.pad(piece, (0, missing))
        words = piece.view(torch.int32).view(-1, _ROW_BYTES // 4)
        sums.append((words * _multipliers(tensor.device)).sum(1))
    return torch.cat(sums).cpu().numpy().tobytes()


def fingerprint(weights: Weights) -> str:
    """32 hex digits that depend on every name, shape, type and byte."""
    digest = hashlib.blake2b(digest_size=16)
    for name in sorted(weights):
        for part in _parts(weights[name]):
            if isinstance(part, str):
                digest.update(f"{name} {part}\n".encode())
                continue
            if part.is_meta:
                raise UnsupportedError(
                    f"{name} is not in memory, so it has no fingerprint: name these weights with "
                    "revision="
                )
            digest.update(f"{name} {list(part.shape)} {part.dtype}\n".encode())
            digest.update(_hash_rows(part) if part.numel() else b"")
    return digest.hexdigest()


def _counters(weights: Weights) -> list[object]:
    """What changes when a tensor is replaced or written, unless that is done through `.data`."""
    return [
        (name, id(each), 0 if each.is_inference() else each._version)
        if isinstance(each, Tensor)
        else (name, each)
        for name, each in weights.items()
    ]


class _Sums:
    """The sum of each row of the large tensors, and a copy of the small ones. It takes one pass.

    On a GPU, PyTorch's calls take longer than that pass, so the usual tensor gets few of them.
    """

    @torch.inference_mode()
    def __init__(self, weights: Weights) -> None:
        self._layout: list[object] = []
        pieces: dict[object, list[Tensor]] = collections.defaultdict(list)
        for name in sorted(weights):
            for part in _parts(weights[name]):
                if isinstance(part, str):
                    self._layout.append((name, part))
                    continue
                device = part.device
                self._layout.append((name, part.shape, part.dtype, device))
                for piece in self._fold(part) if part.numel() and not part.is_meta else ():
                    pieces[device, piece.dtype].append(piece)
        self._values = {kind: torch.cat(each) for kind, each in pieces.items()}

    @staticmethod
    def _fold(tensor: Tensor) -> list[Tensor]:
        size = tensor.nbytes
        if size <= 16 * _ROW_BYTES:
            return [raw_bytes(tensor)]
        is_aligned = (
            type(tensor) in _PLAIN and tensor.is_contiguous() and not tensor.storage_offset()
        )
        if is_aligned and size % _ROW_BYTES == 0:
            return [tensor.view(size // _ROW_BYTES, -1).view(torch.int64).sum(1)]
        data = raw_bytes(tensor)
        whole = size - size % _ROW_BYTES
        return [data[:whole].view(torch.int64).view(-1, _ROW_BYTES // 8).sum(1), data[whole:]]

    def equal(self, other: _Sums) -> bool:
        return self._layout == other._layout and all(
            each.equal(other._values[kind]) for kind, each in self._values.items()
        )


class Watch:
    """Remembers weights without holding them. `critical` has the endings of some small ones' names.

    A thorough check reads every byte, as one decode step does. A quick one reads only the critical
    tensors, and for the others relies on PyTorch's version counters.
    """

    def __init__(self, weights: Weights, critical: tuple[str, ...] = ()) -> None:
        self._critical = [name for name in weights if name.endswith(critical)]
        self._counters = _counters(weights)
        self._sums, self._critical_sums = _Sums(weights), self._sum_critical(weights)
        self._changed = False

    def _sum_critical(self, weights: Weights) -> _Sums:
        return _Sums({name: weights[name] for name in self._critical})

    def matches(self, weights: Weights, *, thorough: bool) -> bool:
        counters = _counters(weights)
        if not thorough and not self._changed and counters == self._counters:
            return self._critical_sums.equal(self._sum_critical(weights))
        self._counters, self._changed = counters, not self._sums.equal(_Sums(weights))
        return not self._changed
