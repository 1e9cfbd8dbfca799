"""What the scheduler's half and the workers' half send each other. vLLM pickles all of it."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from recurd._layer import Layer


@dataclass(frozen=True)
class Identity(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """The engine's models in the daemon: one for each tensor-parallel rank, all with one shape."""

    names: tuple[str, ...]
    layers: tuple[Layer, ...]


@dataclass(frozen=True, eq=False)
class Prefix:
    """Names a checkpoint within a model. `context` has ranges of tokens: (start, end, key)."""

    tokens: NDArray[np.int32]
    salt: str | None
    context: list[tuple[int, int | None, str]]


@dataclass(frozen=True)
class Place:
    """A checkpoint's blocks in vLLM's cache, by group."""

    states: dict[int, int]
    pages: dict[int, list[int]]


@dataclass(frozen=True)
class Load:
    request_id: str
    prefix: Prefix
    place: Place
    start: int  # vLLM has the KV of the tokens before this one


@dataclass(frozen=True)
class Store:
    """`place` is read. Before that, its states may have to be put together from other blocks."""

    id: int
    prefix: Prefix
    place: Place
    copy_from: dict[int, int] | None = None  # the blocks of a request that goes on
    window_from: dict[int, int] | None = None  # the blocks that hold the windows of all drafts
    window_offset: int = 0


@dataclass
class Plan(KVConnectorMetadata):  # type: ignore[misc]
    """The transfers to start before a step."""

    stores: list[Store] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    after_reset: bool = False  # vLLM's cache is empty, and the weights may be new


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Counts, by a store's id, the ranks that have read all its blocks, and those that are done."""

    read: Counter[int] = field(default_factory=Counter)
    ended: Counter[int] = field(default_factory=Counter)
    late: set[int] = field(default_factory=set)  # the stores that some rank is slow with
    identity: Identity | None = None  # if the weights have changed

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.read + other.read,
            self.ended + other.ended,
            self.late | other.late,
            other.identity or self.identity,
        )
