"""The handle that an RWKV engine gives out: a `Sequence` that keeps a record of its tokens.

Its checkpoints and saves carry the tokens that the engine has read into it, so that prompts can be
matched to them, and so that other weights can read them again. All else is as for any sequence.
A state that is set by hand has no tokens, so no prompt is ever matched to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recurd import _checks
from recurd._cargo import Attachments, Framework, Tokens, token_ids
from recurd._checkpoints import Durability
from recurd._client import Sequence
from recurd._conversations import seeking, storing
from recurd._conversations.conversation import Conversation
from recurd._conversations.record import RESERVED, copy_attachments
from recurd._conversations.registry import Registry
from recurd._library import Handle


@_checks.signatures
class RecordedSequence(Sequence):
    """From `Engine.open` or `Engine.import_state`."""

    def __init__(self, registry: Registry, conversation: Conversation) -> None:
        self.model, self.id, self._leased_on = conversation.route.model, conversation.name, "cpu"
        self._registry, self._conversation = registry, conversation
        conversation.users.add(self)
        registry.remember([conversation])

    @property
    def _handle(self) -> Handle:  # type: ignore[override]
        return self._conversation.sequence._handle

    @contextmanager
    def _held(self) -> Iterator[Conversation]:
        """A sequence outlives its engine, and can still be saved then."""
        conversation = self._conversation
        with conversation.route.hold(even_if_closed=True):
            self._notice_advances()
            yield conversation

    def _notice_advances(self) -> None:
        """Advances that the caller sent through this handle read no tokens that are known here."""
        conversation = self._conversation
        if set(self.positions) != {len(conversation.history)} and not conversation.overshot:
            conversation.forget_tokens()

    def refresh(self) -> None:
        with self._held() as conversation:
            conversation.sync()

    def _set(self, *args: Any, **kwargs: Any) -> None:
        with self._held() as conversation:
            super()._set(*args, **kwargs)
            conversation.forget_tokens()

    def checkpoint(self, at: int | None = None, **options: Any) -> int:
        if not self._can_record(at, options.get("tokens")):
            return super().checkpoint(at, **options)
        return self._store(**options, durability=None, publish=False)

    def save(self, at: int | None = None, **options: Any) -> int:
        if not self._can_record(at, options.get("tokens")):
            return super().save(at, **options)
        return self._store(**options)

    def _can_record(self, at: int | None, tokens: Tokens | None) -> bool:
        """The caller's own `tokens` win over the record, if they differ from it."""
        history = self._conversation.history
        is_now = (at is None or at == len(history)) and len(set(self.positions)) == 1
        return is_now and (tokens is None or token_ids(tokens).tolist() == history.tokens)

    @_checks.signature
    def _store(
        self,
        *,
        durability: Durability | None = "disk",
        tokens: Tokens | None = None,
        salt: str | None = None,
        attachments: Attachments | None = None,
        share: bool = False,
        publish: bool = False,
    ) -> int:
        changes = {} if attachments is None else {"attachments": copy_attachments(attachments)}
        _checks.optional_text("salt", salt)
        with self._held() as conversation:
            conversation.keep_salt(salt)
            return storing.store(conversation, durability, share=share, publish=publish, **changes)

    def attachments(
        self, at: int | None = None, *, framework: Framework = "numpy"
    ) -> dict[str, Any]:
        found = super().attachments(at, framework=framework)
        return {name: each for name, each in found.items() if not name.startswith(RESERVED)}

    def fork(self, id: str, *, at: int | None = None, temporary: bool = False) -> Sequence:
        _checks.text("id", id)
        with self._held() as conversation:
            if at is None and not (temporary or conversation.overshot):
                return RecordedSequence(self._registry, storing.fork(conversation, id))
            super().fork(id, at=at, temporary=temporary)
            return RecordedSequence(self._registry, self._registry.open(id))

    def rewind(self, position: int) -> int:
        with self._held() as conversation:
            return seeking.rewind(conversation, _checks.size("position", position))

    def delete(self) -> None:
        with self._held() as conversation:
            self._registry.delete(conversation)
