"""Finds the sequence that holds a conversation, and keeps a durable copy while it is replaced.

The daemon has no call that exchanges one saved sequence for another. `backed_up` therefore saves
the new contents under a second id first, and `find` restores that copy if a crash left nothing
under the first. The copy is deleted as soon as the conversation has been saved again.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

from recurd._client import Sequence
from recurd._conversations.record import is_recorded
from recurd._conversations.route import Route
from recurd._errors import ConflictError, LeasedError, NotFoundError, StaleError, StorageError


def _backup_id(id: str) -> str:
    return f"backup/{hashlib.sha256(id.encode()).hexdigest()[:32]}"


def _open_existing(route: Route, id: str) -> Sequence | None:
    """Also one that other weights made, if their layers are the same as this model's."""
    try:
        return route.model.open(id, mode="existing")
    except NotFoundError:
        return None
    except ConflictError:
        for model in route.other_revisions():
            with contextlib.suppress(ConflictError, NotFoundError):
                return model.open(id, mode="existing")
        raise


def find(route: Route, id: str) -> Sequence | None:
    sequence = _open_existing(route, id)
    if sequence and any(map(is_recorded, sequence.checkpoints())):
        return sequence
    backup = None
    with contextlib.suppress(StorageError):  # a store that is down must not block what is here
        backup = _open_existing(route, _backup_id(id))
    if backup is None:
        return sequence
    if sequence:
        sequence.delete()
    sequence = backup.fork(id)
    sequence.save()
    backup.delete()
    return sequence


def delete_backup(route: Route, id: str) -> None:
    with contextlib.suppress(NotFoundError, StorageError):
        route.model.client.delete(_backup_id(id))


@contextlib.contextmanager
def backed_up(route: Route, id: str, source: Sequence, **keywords: Any) -> Iterator[None]:
    """Saves a fork of `source`, with the keywords of `save`. It stays if the block fails.

    StaleError and LeasedError are no such failure: another worker has the conversation then.
    """
    delete_backup(route, id)
    backup = source.fork(_backup_id(id))
    try:
        backup.save(**keywords)
    except BaseException:
        route.unwanted.append(backup.id)
        raise
    try:
        yield
    except (LeasedError, StaleError):
        delete_backup(route, id)
        raise
    delete_backup(route, id)
