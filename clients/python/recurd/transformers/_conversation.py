"""One sequence with what the model needs besides its state: its token ids, and attention's KV."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from recurd._errors import ConflictError, InvalidError, NotFoundError, PoisonedError
from recurd._route import Route, temporary_id
from recurd._sequence import Sequence

UNKNOWN = -1
"""Stands for a token that came as an embedding or an image, or whose id was not stored."""

KV = dict[int, tuple[Tensor, Tensor]]
"""The keys and the values of each attention layer, as [rows, heads, columns, size]."""

_OURS = "attention."
_KEYS, _VALUES, _OFFSET = f"{_OURS}keys.", f"{_OURS}values.", f"{_OURS}offset"


def _unpack(attachments: Mapping[str, Any]) -> KV:
    layers = [name.removeprefix(_KEYS) for name in attachments if name.startswith(_KEYS)]
    return {int(each): (attachments[_KEYS + each], attachments[_VALUES + each]) for each in layers}


class Conversation:
    """Its KV is one row of a batch's, at certain columns, so that moving it copies nothing."""

    def __init__(self, route: Route, sequence: Sequence, attends: bool, salt: str | None) -> None:
        self.route, self.sequence, self.attends, self.salt = route, sequence, attends, salt
        self.tokens: list[int] = []
        self.kv: KV = {}
        self.row = 0
        self.columns: list[int] = []
        self.offset = 0
        """Added to later tokens' rotary positions, since an image takes fewer than its tokens."""
        self.holder: weakref.ref[Any] | None = None
        """The cache whose layers have `kv` in them."""
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()
        """All that have it as a row."""
        self.overshot = False
        """The state is not at the end of `tokens`, but past it: it needs a rewind."""
        self.is_new = False

    @classmethod
    def open(cls, route: Route, id: str | None, attends: bool, salt: str | None) -> Conversation:
        """Without an id it is temporary, and its sequence goes when it does."""
        try:
            sequence = route.model.open(temporary_id() if id is None else id, mode="new")
        except ConflictError:
            assert id is not None
            conversation = cls(route, route.model.open(id), attends, salt)
            conversation.load()
            return conversation
        conversation = cls(route, sequence, attends, salt)
        conversation.is_new = True
        return conversation._temporary() if id is None else conversation

    def _temporary(self) -> Conversation:
        weakref.finalize(self, self.route.unwanted.append, self.sequence)
        return self

    def is_in_step(self) -> bool:
        """Whether nobody has moved or deleted the sequence."""
        try:
            self.sequence.refresh()
        except NotFoundError:
            return False
        return self.overshot or set(self.sequence.positions) == {len(self.tokens)}

    def load(self) -> None:
        """Takes the tokens and the KV of the latest checkpoint that has what the model needs."""
        sequence, positions = self.sequence, set(self.sequence.positions)
        self.tokens, self.kv, self.row, self.holder = [], {}, 0, None
        for each in reversed(sequence.checkpoints()):
            if each.declared or not (each.attachment_bytes if self.attends else each.has_tokens):
                continue
            if self.attends:
                attachments = self.route.attachments(sequence, each)
                self.kv, self.offset = _unpack(attachments), int(attachments.get(_OFFSET, 0))
            if self.kv or not self.attends:
                self.tokens = sequence.tokens(each.position) or [UNKNOWN] * each.position
                break
        if not self.attends and len(positions) == 1:
            self.tokens += [UNKNOWN] * (sequence.position - len(self.tokens))
        self.columns = list(range(len(self.tokens)))
        self.overshot = positions != {len(self.tokens)}

    def own_kv(self) -> KV:
        """Its row alone, without padding."""
        if not self.columns:
            return {}
        first, last = self.columns[0], self.columns[-1]
        at = slice(first, last + 1) if last - first + 1 == len(self.columns) else self.columns
        rows = slice(self.row, self.row + 1)
        return {layer: (k[rows, :, at], v[rows, :, at]) for layer, (k, v) in self.kv.items()}

    def nbytes(self) -> int:
        return sum(k[0].nbytes + v[0].nbytes for k, v in self.kv.values()) + 72 * len(self.tokens)

    def check_ready(self) -> None:
        if self.overshot:
            raise InvalidError(
                f'sequence "{self.sequence.id}" has gone past token {len(self.tokens)}, where its '
                "last whole record ends: it was interrupted, or not saved with its attention's KV. "
                "Give generate() the whole conversation, or call the cache's rewind() and go on "
                "from the position that it returns"
            )

    def store(self, attachments: Mapping[str, Any] | None, *, durable: bool) -> int:
        self.check_ready()
        if any(str(name).startswith(_OURS) for name in attachments or {}):
            raise InvalidError(f'attachments that begin with "{_OURS}" are the cache\'s own')
        cargo = {_OFFSET: torch.tensor([self.offset])} if self.offset else {}
        for layer, (keys, values) in self.own_kv().items():
            cargo |= {f"{_KEYS}{layer}": keys, f"{_VALUES}{layer}": values}
        cargo |= attachments or {}  # last, so that the KV stays aligned and is read back in place
        tokens = self.tokens if self.tokens and UNKNOWN not in self.tokens else None
        keep = self.sequence.save if durable else self.sequence.checkpoint
        return keep(tokens=tokens, salt=self.salt if tokens else None, attachments=cargo)

    def attachments(self) -> dict[str, Any]:
        """The caller's own, of the latest checkpoint that has any attachments."""
        stored = [each.position for each in self.sequence.checkpoints() if each.attachment_bytes]
        found = self.sequence.attachments(stored[-1], framework="torch") if stored else {}
        return {name: each for name, each in found.items() if not name.startswith(_OURS)}

    def fork(self, id: str | None) -> Conversation:
        self.check_ready()
        sequence = self.sequence.fork(temporary_id() if id is None else id)
        branch = Conversation(self.route, sequence, self.attends, self.salt)
        branch.tokens, branch.columns = list(self.tokens), list(self.columns)
        branch.kv, branch.row, branch.offset = self.kv, self.row, self.offset
        return branch._temporary() if id is None else branch

    def rewind(self, position: int) -> int:
        if position >= len(self.tokens) and not self.overshot:
            return len(self.tokens)
        with contextlib.suppress(PoisonedError):  # which the rewind heals
            self.route.release(self.sequence)
        reached = self.sequence.rewind(min(position, len(self.tokens)))
        del self.tokens[reached:], self.columns[reached:]
        self.overshot, self.holder = False, None
        if self.offset:  # only the checkpoint knows what it was there
            self.offset = 0
            self.load()
            return self.rewind(reached)
        return reached

    def look_up(self, prompt: list[int]) -> None:
        """Moves a new sequence to the longest stored prefix of the prompt."""
        model = self.route.model
        if self.is_new and not self.tokens and prompt and model.match(prompt, salt=self.salt):
            self.route.release(self.sequence)
            self.sequence = model.lookup(self.sequence.id, prompt, salt=self.salt, replace=True)
            self.load()

    def agrees_until(self, prompt: list[int]) -> int:
        if self.tokens == prompt[: len(self.tokens)]:
            return len(self.tokens)
        pairs = enumerate(zip(self.tokens, prompt, strict=False))
        shorter = min(len(self.tokens), len(prompt))
        return next((i for i, (own, given) in pairs if own not in (given, UNKNOWN)), shorter)
