"""The state that an engine's cache, `forward` and `generate` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recurd._conversations.host import Host
from recurd._conversations.registry import Registry
from recurd._conversations.route import Route
from recurd.transformers import _mixers
from recurd.transformers._identity import Identity
from recurd.transformers._step import Step


class Session(Host):
    def __init__(self, model: Any, route: Route, identity: Identity, keep_bytes: int) -> None:
        super().__init__(
            route,
            attends=any(hasattr(each, "is_causal") for each in model.get_decoder().modules()),
            vocabulary=model.config.get_text_config().vocab_size,
        )
        self.model = model
        self.mixers = _mixers.find(model)
        self.conversations = Registry(self, keep_bytes)
        self.step: Step | None = None
        """The forward pass that is running."""
        self.reader: Callable[[Any, list[int]], None]
        """Does `read`. The engine sets it, once the model's `forward` has been replaced."""
        self._identity = identity

    def _inspect(self, thorough: bool) -> str | None:
        for mixer, _ in self.mixers:
            _mixers.check_unwrapped(mixer)
        return self._identity.inspect(thorough=thorough)

    def read(self, conversation: Any, tokens: list[int]) -> None:
        self.reader(conversation, tokens)
