"""What a request's checkpoints are named by: its tokens, its salt, its adapter and its images."""

import hashlib
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recurd.vllm.connector._messages import Prefix


def has_plain_tokens(request: Any) -> bool:
    """Embeddings have no name, and a streaming input rewrites tokens that it has computed."""
    return request.prompt_embeds is None and not request.resumable


class Prompt:
    """`adapter` gives the digest of the request's adapter, or None if it has no reliable one."""

    def __init__(self, request: Any, adapter: Future[str | None] | None) -> None:
        self.request = request
        self._adapter = adapter
        self._media = [
            (
                each.mm_position.offset,
                each.mm_position.offset + each.mm_position.length,
                "media:" + hashlib.sha256(each.identifier.encode()).hexdigest(),
            )
            for each in request.mm_features
        ]

    def awaits_adapter(self) -> bool:
        return self._adapter is not None and not self._adapter.done()

    def tokens(self, length: int) -> NDArray[np.int32]:
        return np.frombuffer(self.request._all_token_ids, np.int32, length).copy()

    def prefix(self, length: int) -> Prefix | None:
        """None if the adapter is not known."""
        context: list[tuple[int, int | None, str]] = [*self._media]
        if self._adapter is not None:
            if self.awaits_adapter() or (digest := self._adapter.result()) is None:
                return None
            context.append((0, None, f"adapter:{digest}"))
        return Prefix(self.tokens(length), self.request.cache_salt or None, context)

    def outside_media(self, position: int) -> int:
        """A model may need to see an image whole, so a position inside one moves to its start."""
        return next((start for start, end, _ in self._media if start < position < end), position)
