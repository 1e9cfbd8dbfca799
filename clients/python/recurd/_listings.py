"""What the client's listings, `erase` and `backup` return, and the filter that selects it."""

from dataclasses import dataclass
from typing import Any

from recurd import _checks
from recurd._library import c
from recurd._model import Model


@dataclass(frozen=True)
class SequenceInfo:
    """`position` is that of the layer furthest behind. `whole` says that all layers are there."""

    id: str
    model: str
    position: int
    bytes: int
    whole: bool
    poisoned: bool
    leased: bool
    lost: bool
    pinned: bool
    drafted: int
    checkpoints: int
    saved: int | None
    """The position of its latest save."""
    tier: str
    """The fastest that holds it: "device", "host", "disk" or "store"."""
    held_bytes: int
    """Its state and all its checkpoints, with what it shares with others."""
    idle_ms: int
    """Since its last use, or the daemon's start."""


@dataclass(frozen=True)
class ModelInfo:
    """`state_bytes` is the size of one sequence's state."""

    name: str
    revision: str
    layers: int
    deterministic: bool
    state_bytes: int
    sequences: int


@dataclass(frozen=True)
class PrefixInfo:
    """A shared prefix of `position` tokens. `tier` is the fastest that holds its state."""

    model: str
    salt: str
    position: int
    bytes: int
    tier: str
    idle_ms: int


@dataclass(frozen=True)
class Erased:
    """`prefixes` were on this daemon, and `published_prefixes` in the store."""

    sequences: int
    prefixes: int
    published_prefixes: int


@dataclass(frozen=True)
class BackupInfo:
    """What a backup has copied."""

    files: int
    bytes: int


def make_filter(model: str | Model | None, salt: str | None, id_prefix: str | None = None) -> Any:
    return c.recurd_filter(
        model=_checks.optional_text("model", model.name if isinstance(model, Model) else model),
        salt=_checks.optional_text("salt", salt),
        id_prefix=_checks.optional_text("id_prefix", id_prefix),
    )
