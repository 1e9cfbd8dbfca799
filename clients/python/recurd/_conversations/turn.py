"""One turn of a conversation: open it, seek to the prompt, stream a reply, and save.

If the daemon restarts on the way, the turn waits for it and goes on after the tokens that have been
streamed. If another turn has the conversation, it raises ConflictError. An exception from the
caller's own functions ends it, and leaves the last save as it was.
"""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from recurd import _cargo, _checks
from recurd._conversations import storing
from recurd._conversations.conversation import Conversation
from recurd._conversations.record import copy_attachments
from recurd._conversations.registry import Registry
from recurd._errors import (
    ConflictError,
    Error,
    InvalidError,
    LeasedError,
    NotFoundError,
    NotWholeError,
    StaleError,
    UnavailableError,
)

Durability = Literal["disk", "store"] | None
Prompt = _cargo.Tokens | Callable[[dict[str, Any]], _cargo.Tokens]
"""The whole conversation, or a function that makes it from the conversation's attachments."""
NewAttachments = Mapping[str, Any] | Callable[[list[int]], Mapping[str, Any]] | None
"""What to save, or a function that makes it from the reply. None keeps what is there."""

Generate = Callable[[Conversation, list[int], int, Callable[[int], None]], None]
"""Seeks to a prompt, marks its end, and passes up to so many new tokens to the last argument."""

_RETRY_PAUSE_S = 0.05


@dataclass
class Turn:
    registry: Registry
    generate: Generate
    id: str
    prompt: Prompt
    max_new_tokens: int
    salt: str | None
    on_token: Callable[[int], object] | None
    attachments: NewAttachments
    durability: Durability
    publish: bool

    _name: str = field(default_factory=lambda: uuid.uuid4().hex)
    _previous: str = ""  # the name of the turn that this one follows
    _tokens: list[int] = field(default_factory=list)
    _reply: list[int] = field(default_factory=list)
    _changes: dict[str, Any] | None = None  # to the notes; known once the reply is complete

    def __post_init__(self) -> None:
        _checks.text("id", self.id)
        _checks.optional_text("salt", self.salt)
        _checks.integer("max_new_tokens", self.max_new_tokens, least=1)
        if self.durability is not None:
            _checks.choice("durability", self.durability, dict.fromkeys(("disk", "store")))
        if _checks.flag("publish", self.publish) and self.durability is None:
            raise InvalidError("only a save can be published, but durability is None")
        if not (self.on_token is None or callable(self.on_token)):
            raise _checks.wrong_type("on_token", self.on_token, "a function")
        if not (self.attachments is None or callable(self.attachments)):
            self.attachments = copy_attachments(self.attachments)

    def take(self) -> list[int]:
        """Returns the reply."""
        route = self.registry.host.route
        patience_s = route.model.client.timeout or math.inf
        deadline, progress = math.inf, -1
        with self.registry.turn_on([self.id]):
            while True:
                restarts = route.restarts
                try:
                    with self.registry.host.call():
                        restarts = route.restarts
                        self._attempt()
                    return self._reply
                except Error as error:
                    if len(self._reply) > progress:
                        deadline, progress = time.monotonic() + patience_s, len(self._reply)
                    if self._is_outage(error, restarts) and time.monotonic() < deadline:
                        time.sleep(_RETRY_PAUSE_S)
                    elif isinstance(
                        error, LeasedError | NotFoundError | NotWholeError | StaleError
                    ):
                        raise self._conflict() from error
                    else:
                        raise

    def _is_outage(self, error: Error, restarts: int) -> bool:
        route = self.registry.host.route
        if route.model.client.daemon or error.status == "timeout":
            return False  # a private daemon does not come back, and a slow one has not gone
        if isinstance(error, UnavailableError) or error.status == "disconnected":
            return True
        try:
            with route.hold():
                return route.restarts != restarts
        except UnavailableError:
            return True

    def _conflict(self) -> ConflictError:
        return ConflictError(
            f'conversation "{self.id}" is in another turn, or was changed during this one, which '
            "is not saved; try again"
        )

    def _attempt(self) -> None:
        conversation = self.registry.open(self.id, self.salt)
        self.registry.remember([conversation])
        if not self._tokens:
            self._previous = conversation.notes.turn
            self._tokens = self._make_prompt(conversation)
        elif conversation.notes.turn not in (self._previous, self._name, ""):
            raise self._conflict()

        whole, wanted = self._tokens + self._reply, self.max_new_tokens - len(self._reply)
        if self._changes is None and wanted:
            self.generate(conversation, whole, wanted, self._emit)
        else:  # only the save is left to do, and the last token of a reply is never read
            self.generate(conversation, whole[:-1], 1, lambda _: None)

        if self._changes is None:
            given = self.attachments
            given = given(list(self._reply)) if callable(given) else given
            self._changes = {} if given is None else {"attachments": copy_attachments(given)}
        storing.store(
            conversation,
            self.durability,
            publish=self.publish,
            turn=self._name,
            asked=len(self._tokens),
            **self._changes,
        )

    def _make_prompt(self, conversation: Conversation) -> list[int]:
        given = self.prompt
        given = (
            given(copy_attachments(conversation.notes.attachments)) if callable(given) else given
        )
        tokens: list[int] = _cargo.token_ids(given).tolist()
        if not tokens:
            raise InvalidError("there is no token to read")
        for token in (min(tokens), max(tokens)):
            _checks.integer("a token's id", token, 0, self.registry.host.vocabulary - 1)
        return tokens

    def _emit(self, token: int) -> None:
        self._reply.append(token)
        if self.on_token:
            self.on_token(token)
