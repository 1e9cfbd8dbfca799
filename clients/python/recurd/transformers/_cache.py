"""The cache that transformers is given: a batch of conversations, laid out in padded columns.

Each row is a `Conversation`, which may be in several caches. The cache that ran it last holds its
KV, and any other lays its rows out again before a pass. A pass that fails leaves its rows overshot.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from recurd import _checks
from recurd._client import Sequence
from recurd._conversations import seeking, storing
from recurd._conversations.conversation import Conversation
from recurd._conversations.history import History
from recurd._conversations.kv import KV
from recurd._conversations.record import copy_attachments
from recurd._errors import InvalidError
from recurd.transformers._prompt import check_supported, lead_of, read_prompts
from recurd.transformers._session import Session
from recurd.transformers._step import MAX_DRAFT, Mask, Step

_FOREIGN = "this cache serves only the model that its engine was made for"


class _NoLayers(list[Any]):
    """Only a recurrent layer that is not on recurd would look here for its state."""

    def __getitem__(self, index: object) -> Any:
        raise InvalidError(_FOREIGN)


class Cache(transformers.Cache):
    """From `Engine.cache`. Recurrent states are in the daemon, and attention's KV is here.

    Dropping it deletes no named sequence. Its methods act on every row, and give a list.
    """

    is_croppable = True
    is_compileable = False

    def __init__(self, session: Session, rows: list[Conversation]) -> None:
        super().__init__(layers=_NoLayers())
        self._session, self._route, self._rows = session, session.route, rows
        self._speculating = False
        self._step: Step | None = None
        self._kv: KV = {}
        self._width = 0
        for row in rows:
            row.users.add(self)

    @classmethod
    def _temporary(cls, session: Session, size: int) -> Cache:
        return cls(session, [Conversation.open(session, None) for _ in range(size)])

    def __repr__(self) -> str:
        return f"<recurd.transformers.Cache of {[row.name for row in self._rows]}>"

    @property
    def sequences(self) -> list[Sequence]:
        return [row.sequence for row in self._rows]

    @property
    def positions(self) -> list[int]:
        """How many tokens each row has read. Padding does not count."""
        return [len(row.history) for row in self._rows]

    @property
    def tokens(self) -> list[list[int]]:
        """Their ids, with -1 for any that came as embeddings, or are not known."""
        return [list(row.history.tokens) for row in self._rows]

    def save(
        self,
        attachments: Mapping[str, Any] | None = None,
        *,
        durability: Literal["disk", "store"] = "disk",
        share: bool = False,
        publish: bool = False,
    ) -> list[int]:
        """Stores each row durably: its state, its KV, its token ids and its attachments.

        `attachments` replace the row's own; None keeps them. `share` also makes the row a prefix
        that outlives it, without the attachments. `publish` puts that prefix in the store too.
        """
        _checks.choice("durability", durability, dict.fromkeys(("disk", "store")))
        return self._store(attachments, durability, share, publish)

    def checkpoint(
        self, attachments: Mapping[str, Any] | None = None, *, share: bool = False
    ) -> list[int]:
        """Like `save`, but only for as long as the daemon runs and has room."""
        return self._store(attachments, None, share, False)

    def _store(self, given: Any, durability: str | None, share: bool, publish: bool) -> list[int]:
        options: dict[str, Any] = {} if given is None else {"attachments": copy_attachments(given)}
        options.update(share=_checks.flag("share", share), publish=_checks.flag("publish", publish))
        with self._session.call():
            return [storing.store(row, durability, **options) for row in self._rows]

    def attachments(self) -> list[dict[str, Any]]:
        """What was last given to `save` or `checkpoint`: bytes as bytes, and arrays as tensors."""
        with self._session.call():
            for row in self._rows:
                seeking.confirm(row)
            return [copy_attachments(row.notes.attachments) for row in self._rows]

    def fork(self, ids: Iterable[str] | str | None = None) -> Cache:
        """A copy under new ids. Without ids it is temporary, and goes when it is dropped."""
        names = [None] * len(self._rows) if ids is None else check_ids(ids)
        if len(names) != len(self._rows):
            raise InvalidError(f"the cache has {len(self._rows)} rows, but got {len(names)} ids")
        with self._session.call():
            copy = self._copy(
                [storing.fork(row, id) for row, id in zip(self._rows, names, strict=True)]
            )
            self._session.conversations.remember(copy._rows)
            return copy

    def _copy(self, branches: list[Conversation]) -> Cache:
        copy = Cache(self._session, branches)
        if self._is_laid_out():
            copy._width = self._width
            copy._own(dict(self._kv))
        return copy

    def rewind(self, position: int | None = None) -> list[int]:
        """Goes back to the latest checkpoint at or before `position`, or else to the start.

        Without a position it goes only as far as it must, after an interrupt or a restart.
        """
        limit = _checks.INT32_MAX if position is None else _checks.integer("position", position)
        with self._session.call():
            return [seeking.rewind(row, limit) for row in self._rows]

    def seek(self, input_ids: Any, attention_mask: Any = None, **inputs: Any) -> list[int]:
        """Makes the rows fit prompts that edit their history, so that the least is left to read.

        Each goes to its best checkpoint, or to a longer stored prefix. At least one token is left.
        `inputs` are the prompts' images, embeddings or position ids, as `generate` takes them.
        """
        keywords = dict(inputs)
        for name, given in (("input_ids", input_ids), ("attention_mask", attention_mask)):
            if given is not None:
                tensor = torch.as_tensor(given)
                keywords[name] = tensor[None] if tensor.dim() == 1 else tensor
        check_supported(keywords)
        self._check_batch(len(lead_of(keywords)))
        with self._session.call(), torch.no_grad():
            self._sync()
            prompts = read_prompts(self._session.model, keywords, self._histories(), whole=True)
            for row, prompt in zip(self._rows, prompts, strict=True):
                seeking.seek(row, prompt.history[:-1])
            return self.positions

    def delete(self) -> None:
        """Deletes the sequences, with all that was saved of them."""
        with self._session.call():
            for row in self._rows:
                self._session.conversations.delete(row)

    # What transformers calls

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if self._step is None or self._step is not self._session.step:
            raise InvalidError(_FOREIGN)
        if old := self._kv.get(layer_idx):
            key_states = torch.cat([old[0], key_states], dim=-2)
            value_states = torch.cat([old[1], value_states], dim=-2)
        self._kv[layer_idx] = key_states, value_states
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._width if self._is_laid_out() else max(self.positions)

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self.get_seq_length() > 0

    def __bool__(self) -> bool:
        return True

    def activate_past_recording(self, **_: Any) -> None:
        """From now on, the end of each forward pass is a draft, until `crop` or the next pass."""
        self._speculating = True

    def crop(self, tokens_to_remove: int) -> None:
        count, drafted = -int(tokens_to_remove), self._step.tentative if self._step else 0
        if not 0 <= count <= drafted:
            raise InvalidError(
                f"crop({tokens_to_remove}) must be from {-drafted} to 0: only a draft can be taken "
                "back, after activate_past_recording(); otherwise use checkpoint() and rewind()"
            )
        if self._step and drafted:
            with self._route.hold():
                self._step.commit(count)
        self._width -= count
        for layer, (keys, values) in self._kv.items():
            self._kv[layer] = keys[:, :, : self._width], values[:, :, : self._width]
        for row in self._rows:
            while row.kv.columns and row.kv.columns[-1] >= self._width:
                row.kv.columns.pop()
            row.history.truncate(len(row.kv.columns))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """A row that is chosen twice is forked. A named one that drops out stays as it is."""
        with self._route.hold():
            self._route.settle()
            self._lay_out()
            self._rows[0].kv.await_arrival()
            chosen: list[int] = torch.arange(len(self._rows))[beam_idx.cpu()].tolist()
            firsts = {source: place for place, source in reversed(list(enumerate(chosen)))}
            self._rows = [
                self._rows[source] if firsts[source] == place else self._rows[source].branch(None)
                for place, source in enumerate(chosen)
            ]
            self._own({layer: (k[chosen], v[chosen]) for layer, (k, v) in self._kv.items()})
            self._route.sweep()

    batch_select_indices = reorder_cache  # type: ignore[assignment]

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._rows)).repeat_interleave(repeats))

    def reset(self) -> None:
        self.rewind(0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Cache:
        return self.fork()

    # What `forward` and `generate` call

    def _histories(self) -> list[History]:
        return [row.history for row in self._rows]

    def _sync(self) -> None:
        for row in self._rows:
            row.sync()
        self._session.conversations.remember(self._rows)

    def _check_batch(self, size: int) -> None:
        if size != len(self._rows):
            raise InvalidError(
                f"the batch has {size} rows, but the cache has {len(self._rows)}: give "
                "engine.cache() one id for each"
            )

    def _is_laid_out(self) -> bool:
        return all(row.kv.holder and row.kv.holder() is self for row in self._rows)

    def _own(self, kv: KV) -> None:
        self._kv = kv
        for place, row in enumerate(self._rows):
            row.kv.batch, row.kv.row, row.kv.holder = kv, place, weakref.ref(self)

    def _lay_out(self, columns: list[list[int]] | None = None, width: int = 0) -> None:
        """Puts each row's tokens in these columns. By default they stay, or are left-padded.

        A lone row's KV may still be arriving afterwards.
        """
        if self._is_laid_out() and (
            columns is None
            or (width, columns) == (self._width, [row.kv.columns for row in self._rows])
        ):
            return
        if columns is None:
            width = max(self.positions)
            columns = [list(range(width - length, width)) for length in self.positions]
        is_dense = len(self._rows) == 1 and len(columns[0]) == width
        parts = [row.kv.own(wait=not is_dense) for row in self._rows]
        kv = parts[0] if is_dense else _stack(parts, columns, width)
        for row, own in zip(self._rows, columns, strict=True):
            row.kv.columns = own
        self._width = width
        self._own(kv)

    @contextlib.contextmanager
    def _pass(
        self, pieces: list[History], mask: Mask, candidates: int, pause: Callable[[], None] | None
    ) -> Iterator[None]:
        """Surrounds a forward pass, whose last columns may be a draft's `candidates`."""
        self._route.settle()
        for row in self._rows:
            row.claim()
            row.kv.await_arrival()  # as late as can be, but before any layer has advanced
        length = len(mask[0])
        tentative = min(length, max(candidates, MAX_DRAFT)) if self._speculating else 0
        step = Step(self._route, self.sequences, mask, tentative, pause)
        self._step = self._session.step = step
        try:
            yield
            step.finish()
        except BaseException:
            step.abandon()
            for row in self._rows:
                row.kv.holder, row.overshot = None, step.started
            raise
        finally:
            self._session.step = None
        for row, piece, real in zip(self._rows, pieces, mask, strict=True):
            row.history.extend(piece)
            row.kv.columns += itertools.compress(itertools.count(self._width), real)
        self._width += length


def _stack(parts: list[KV], columns: list[list[int]], width: int) -> KV:
    def side(layer: int, which: int, like: Tensor) -> Tensor:
        batch = like.new_zeros((len(parts), like.shape[1], width, like.shape[3]))
        for row, part in enumerate(parts):
            if part:
                batch[row, :, columns[row]] = part[layer][which][0]
        return batch

    sample = max(parts, key=len)
    return {layer: (side(layer, 0, k), side(layer, 1, v)) for layer, (k, v) in sample.items()}


def check_ids(ids: Iterable[str] | str) -> list[str]:
    names = [ids] if isinstance(ids, str) else _checks.items("ids", ids, "a list of sequence ids")
    for name in names:
        _checks.text("a sequence's id", name)
    if not names or len(set(names)) < len(names):
        raise InvalidError(f"ids is {names!r:.200}, but needs one id of its own for each row")
    return names
