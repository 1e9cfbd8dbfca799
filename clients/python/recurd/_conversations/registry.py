"""An engine's named conversations: the copies that it keeps between calls, and which are in a turn.

A copy is used again only if the daemon confirms it. Dropping one can cost a second reading of its
tokens, but never changes a save.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator

from recurd._conversations import storing
from recurd._conversations.conversation import Conversation
from recurd._conversations.host import Host
from recurd._errors import ConflictError

_ENTRY_BYTES = 1 << 14  # so that the number of copies is bounded too


class Registry:
    """`keep_bytes` bounds the copies that the caller no longer has a cache or a handle of."""

    def __init__(self, host: Host, keep_bytes: int) -> None:
        self.host = host
        self._keep_bytes = keep_bytes
        self._kept: collections.OrderedDict[str, Conversation] = collections.OrderedDict()
        self._in_turn: set[str] = set()
        self._turn_lock = threading.Lock()

    def open(self, id: str, salt: str | None = None) -> Conversation:
        """This engine's copy if the daemon confirms it, and otherwise a new one."""
        conversation = self._kept.get(id)
        if conversation is None or not conversation.is_current():
            outlived = conversation if conversation and conversation.outlived_its_daemon else None
            conversation = Conversation.open(self.host, id)
            if outlived and not (salt or conversation.notes.salt):
                salt = outlived.notes.salt
        conversation.keep_salt(salt)
        return conversation

    def remember(self, conversations: Iterable[Conversation]) -> None:
        """Keeps these, and hands the least recently used back to the daemon if there is no room."""
        fresh = {each.id: each for each in conversations if each.id is not None}
        for id, conversation in fresh.items():
            self._kept[id] = conversation
            self._kept.move_to_end(id)
        room = self._keep_bytes
        for id, kept in reversed(list(self._kept.items())):
            if id not in fresh and id not in self._in_turn and not kept.users:
                room -= kept.nbytes() + _ENTRY_BYTES
                if room < 0:
                    del self._kept[id]
                    storing.hand_back(kept)

    def delete(self, conversation: Conversation) -> None:
        self._kept.pop(conversation.name, None)
        conversation.delete()

    def clear(self) -> None:
        self._kept.clear()

    @contextlib.contextmanager
    def turn_on(self, ids: Iterable[str | None]) -> Iterator[None]:
        """Refuses a second turn in this process, as the daemon does one in another.

        It comes before `Host.call`, where the second would wait and then undo the first.
        """
        names = {id for id in ids if id is not None}
        with self._turn_lock:
            if taken := names & self._in_turn:
                raise ConflictError(f'conversation "{min(taken)}" is in another turn; try again')
            self._in_turn |= names
        try:
            yield
        finally:
            with self._turn_lock:
                self._in_turn -= names
