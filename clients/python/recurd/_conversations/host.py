"""What an engine provides to its conversations: a route, its identity, and a way to read tokens."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from recurd._client import Sequence
from recurd._conversations.route import Route
from recurd._errors import ConflictError


class Host(abc.ABC):
    def __init__(self, route: Route, *, attends: bool, vocabulary: int) -> None:
        self.route = route
        self.attends = attends
        """Whether the model has attention layers, and so needs their KV beside the state."""
        self.vocabulary = vocabulary
        self._adapters: dict[bool, str] = {}  # what this call has found, by thoroughness

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Surrounds a public call. The weights may have changed since the last."""
        with self.route.hold():
            self.route.settle()
            self._adapters.clear()
            yield

    def identify(self, *, thorough: bool) -> str:
        """The fingerprint of the active adapters, or "". Raises if the weights have changed."""
        if True not in self._adapters and thorough not in self._adapters:
            if (adapters := self._inspect(thorough)) is None:
                raise ConflictError(
                    f'the weights of model "{self.route.model.name}" have changed since its engine '
                    "was made: close the engine, and make another. Saved conversations go on there"
                )
            self._adapters[thorough] = adapters
        return self._adapters[max(self._adapters)]

    @abc.abstractmethod
    def _inspect(self, thorough: bool) -> str | None:
        """What `identify` returns, or None if the weights have changed."""

    def initialise(self, sequence: Sequence, origin: Tensor | None) -> bool:
        """Sets the initial state to `origin`, or else to the model's own. False if that is zero."""
        return False

    @abc.abstractmethod
    def read(self, conversation: Any, tokens: list[int]) -> None:
        """Runs the model on these tokens of one conversation."""
