"""A conversation's attention KV, as one row of a batch's, so that moving it copies nothing."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

KV = dict[int, tuple[Tensor, Tensor]]
"""The keys and the values of each attention layer, as [rows, heads, columns, size]."""


@dataclass
class KVRow:
    batch: KV = field(default_factory=dict)
    row: int = 0
    columns: list[int] = field(default_factory=list)
    """The column of each token. The others are padding."""
    holder: weakref.ref[Any] | None = None
    """The cache whose batch this is, for as long as its layout fits the conversation."""

    def own(self, length: int | None = None) -> KV:
        """The row alone, without padding, for all of its tokens or the first few."""
        if not (columns := self.columns[:length]):
            return {}
        first, last = columns[0], columns[-1]
        at = slice(first, last + 1) if last - first + 1 == len(columns) else columns
        rows = slice(self.row, self.row + 1)
        return {layer: (k[rows, :, at], v[rows, :, at]) for layer, (k, v) in self.batch.items()}

    def truncate(self, length: int) -> None:
        del self.columns[length:]
        self.holder = None

    def copy(self) -> KVRow:
        return KVRow(dict(self.batch), self.row, list(self.columns))

    def nbytes(self) -> int:
        return sum(k[0].nbytes + v[0].nbytes for k, v in self.batch.values())
