"""One forward pass as the recurrent layers see it: padded rows, packed for recurd.

A pass may end in tentative columns, which speculative decoding can take back. Up to 16 are a
draft. More run on forks, and those that are kept are then sent again. A pass can also pause before
its last column, so that a checkpoint there costs no second pass through the model. After a failure
the layers may be at different positions, and the sequences need a rewind.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recurd._client import Sequence
from recurd._conversations.route import Route
from recurd._errors import Error

MAX_DRAFT = 16

Mask = list[list[bool]]
"""For each row and column, whether it holds a token rather than padding."""


class _Span:
    """Some columns of the pass, for some sequences."""

    def __init__(
        self, route: Route, sequences: list[Sequence], mask: Mask, columns: slice, **fixed: Any
    ) -> None:
        rows = [row[columns] for row in mask]
        self._columns = columns
        self._shape = (len(rows), len(rows[0]))
        self._places: Tensor | None = None
        lengths = [sum(row) for row in rows]
        if min(lengths) < self._shape[1]:
            self._places = torch.tensor(rows).flatten().nonzero().flatten().to(route.device)
        self._launch = route.prepare(sequences, lengths, **fixed)

    def _pack(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        whole = value.shape[1] == self._shape[1]
        packed = (value if whole else value[:, self._columns]).flatten(0, 1)
        return packed if self._places is None else packed.index_select(0, self._places)

    def advance(self, layer: int, inputs: dict[str, Any]) -> Tensor:
        o = self._launch(layer, **{name: self._pack(value) for name, value in inputs.items()})
        if self._places is not None:
            padded = o.new_zeros((self._shape[0] * self._shape[1], *o.shape[1:]))
            o = padded.index_copy_(0, self._places, o)
        return o.view(*self._shape, *o.shape[1:])


class Step:
    """`pause` is called by `finish`, with the states before the last column."""

    def __init__(
        self,
        route: Route,
        sequences: list[Sequence],
        mask: Mask,
        tentative: int,
        pause: Callable[[], None] | None = None,
    ) -> None:
        route.settle()
        self._route, self._sequences, self._mask, self._pause = route, sequences, mask, pause
        self.tentative = tentative = 1 if pause else tentative
        self.started = False
        self._firm = len(mask[0]) - tentative
        self._forks: list[Sequence] = []
        self._inputs: dict[int, dict[str, Any]] = {}  # of the tentative columns, to send again
        self._spans = [_Span(route, sequences, mask, slice(self._firm))] if self._firm else []
        if tentative > MAX_DRAFT:
            self._forks.extend(route.fork(sequence, None) for sequence in sequences)
            self._trial = _Span(route, self._forks, mask, slice(None))
        elif tentative:
            self._spans.append(_Span(route, sequences, mask, slice(self._firm, None), draft=True))
        if tentative:
            route.pending = self.commit

    def advance(self, layer: int, **inputs: Any) -> Tensor:
        self.started = True
        outputs = [span.advance(layer, inputs) for span in self._spans]
        if self._forks or self._pause:
            self._inputs[layer] = {
                name: value[:, self._firm :].clone() if isinstance(value, Tensor) else value
                for name, value in inputs.items()
            }
        if self._forks:
            return self._trial.advance(layer, inputs)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def finish(self) -> None:
        """After the last layer."""
        if self._pause:
            self._end()
            self._drop_draft()
            self._pause()
            self._send_again(1)

    def commit(self, dropped: int = 0) -> None:
        """Keeps the tentative columns but the last few."""
        kept = self.tentative - dropped
        self._end()
        if not self._forks:
            counts = [sum(row[self._firm : self._firm + kept]) for row in self._mask]
            self._route.commit(self._sequences, counts)
        elif kept:
            self._send_again(kept)
        self._route.sweep()

    def abandon(self) -> None:
        """After a failure in the middle of the pass."""
        if self.tentative and not self._forks:
            with contextlib.suppress(Error):
                self._drop_draft()
        self._end()

    def _drop_draft(self) -> None:
        self._route.commit(self._sequences, [0] * len(self._sequences))

    def _send_again(self, count: int) -> None:
        mask = [row[self._firm :] for row in self._mask]
        span = _Span(self._route, self._sequences, mask, slice(count))
        while self._inputs:
            span.advance(*self._inputs.popitem())

    def _end(self) -> None:
        self.tentative, self._route.pending = 0, None
        self._route.unwanted.extend(fork.id for fork in self._forks)
