"""Listing, erasing and backing up what a daemon stores."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from recurd import _checks, _files, _records
from recurd._handles import ClientHandle, ModelHandle
from recurd._library import c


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
    """A shared prefix of `position` tokens. `tier` is the slowest that a part would come from."""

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


def _filter(model: str | ModelHandle | None, salt: str | None, id_prefix: str | None = None) -> Any:
    return c.recurd_filter(
        model=_checks.optional_text(
            "model", model.name if isinstance(model, ModelHandle) else model
        ),
        salt=_checks.optional_text("salt", salt),
        id_prefix=_checks.optional_text("id_prefix", id_prefix),
    )


@_checks.signatures
class ListingCalls(ClientHandle):
    def models(self) -> list[ModelInfo]:
        """The models that are defined, by name."""
        found = _records.collect(ModelInfo, c.recurd_model_fn, c.recurd_list_models, self._handle)
        return sorted(found, key=lambda entry: entry.name)

    def sequences(
        self,
        model: str | ModelHandle | None = None,
        *,
        salt: str | None = None,
        id_prefix: str | None = None,
    ) -> list[SequenceInfo]:
        """The sequences that meet every condition that is given, by id."""
        wanted = _filter(model, salt, id_prefix)
        found = _records.collect(
            SequenceInfo, c.recurd_list_fn, c.recurd_list_matching, self._handle, wanted
        )
        found = [
            dataclasses.replace(each, saved=None) if each.saved == -1 else each for each in found
        ]
        return sorted(found, key=lambda entry: entry.id)

    def prefixes(
        self, model: str | ModelHandle | None = None, *, salt: str | None = None
    ) -> list[PrefixInfo]:
        """The prefixes on this daemon that were stored with `share` or `publish`."""
        wanted = _filter(model, salt)
        found = _records.collect(
            PrefixInfo, c.recurd_prefix_fn, c.recurd_list_prefixes, self._handle, wanted
        )
        return sorted(found, key=lambda entry: (entry.model, entry.salt, entry.position))

    def erase(
        self,
        model: str | ModelHandle | None = None,
        *,
        salt: str | None = None,
        id_prefix: str | None = None,
    ) -> Erased:
        """Deletes the sequences and shared prefixes that meet every condition, in the store too.

        It needs a condition, and none may be empty. No shared prefix matches an `id_prefix`.
        """
        report = c.recurd_erase_report()
        c.recurd_erase(self._handle, _filter(model, salt, id_prefix), report)
        return _records.copy(Erased, report)

    def backup(self, folder: _files.Place) -> BackupInfo:
        """Has the daemon save every sequence, and copies its state directory to a new folder."""
        report = c.recurd_backup_report()
        c.recurd_backup(self._handle, _checks.path("folder", folder), report)
        return _records.copy(BackupInfo, report)
