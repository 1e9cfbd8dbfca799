"""A conversation's attention KV, in this process and as the daemon's pages.

Here it is one row of a batch's, so that moving it copies nothing.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recurd import _arrays
from recurd._client import Model, Sequence
from recurd._errors import Error
from recurd._tensors import Tensors
from recurd._transfer import Transfer

KV = dict[int, tuple[Tensor, Tensor]]
"""The keys and the values of each attention layer, as [rows, heads, columns, size]."""
Layout = dict[str, list[list[Any]]]
"""For each layer's keys and values: the type, the heads and the size. It is stored as JSON."""

_LEAST_PAGE_TOKENS, _MOST_PAGE_TOKENS = 64, 256


@dataclass
class KVRow:
    batch: KV = field(default_factory=dict)
    row: int = 0
    columns: list[int] = field(default_factory=list)
    """The column of each token. The others are padding."""
    holder: weakref.ref[Any] | None = None
    """The cache whose batch this is, for as long as its layout fits the conversation."""
    arriving: Transfer | None = None
    """Fills the batch, while the call that resumes the conversation does its other work."""

    @property
    def is_lost(self) -> bool:
        """Whether it has failed to arrive."""
        try:
            if self.arriving and self.arriving.done():
                self.await_arrival()
        except Error:
            return True
        return False

    def stop_arriving(self) -> None:
        """Returns once the daemon no longer holds the pages for it."""
        if self.arriving:
            self.arriving.cancel()
            self.arriving.done(None)

    def await_arrival(self) -> None:
        if self.arriving:
            self.arriving.wait()
            self.arriving = None

    def own(self, length: int | None = None, *, wait: bool = True) -> KV:
        """The row alone, without padding, for all of its tokens or the first few.

        A row that is arriving has no padding, so without a `wait` this gives views of it.
        """
        if not (columns := self.columns[:length]):
            return {}
        if wait:
            self.await_arrival()
        first, last = columns[0], columns[-1]
        at = slice(first, last + 1) if last - first + 1 == len(columns) else columns
        rows = slice(self.row, self.row + 1)
        return {layer: (k[rows, :, at], v[rows, :, at]) for layer, (k, v) in self.batch.items()}

    def truncate(self, length: int) -> None:
        del self.columns[length:]
        self.holder = None

    def copy(self) -> KVRow:
        self.await_arrival()
        return KVRow(dict(self.batch), self.row, list(self.columns))

    def nbytes(self) -> int:
        return sum(k[0].nbytes + v[0].nbytes for k, v in self.batch.values())


def layout_of(kv: KV) -> Layout:
    return {
        str(layer): [[_arrays.torch_name(x.dtype), x.shape[1], x.shape[3]] for x in kv[layer]]
        for layer in sorted(kv)
    }


def as_pages(model: Model, kv: KV, device: torch.device) -> Tensors:
    """A save writes its state and one page again, so pages are large only where the state is."""
    tensors = [each.to(device).transpose(1, 2) for layer in sorted(kv) for each in kv[layer]]
    token_elements = sum(each[0, 0].numel() for each in tensors)
    state_elements = sum(each.value_heads * each.key_dim * each.value_dim for each in model.layers)
    is_large = state_elements >= _MOST_PAGE_TOKENS * token_elements
    return model.tensors(
        pages=tensors, page_tokens=_MOST_PAGE_TOKENS if is_large else _LEAST_PAGE_TOKENS
    )


def fetch_row(sequence: Sequence, position: int, layout: Layout, device: torch.device) -> KVRow:
    def empty(dtype: str, heads: int, size: int) -> Tensor:
        return torch.empty(1, heads, position, size, dtype=getattr(torch, dtype), device=device)

    kv = {int(layer): (empty(*keys), empty(*values)) for layer, (keys, values) in layout.items()}
    return KVRow(kv, arriving=sequence.fetch_pages(as_pages(sequence.model, kv, device), position))
