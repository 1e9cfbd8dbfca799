"""One sequence, with this process's copy of what else the model needs: history, KV and notes.

This module keeps the copy and the daemon in step. `seeking` moves a conversation to a prompt, and
`storing` saves it. Every change is sent with a claim on the sequence, so if another worker got
there first, the daemon refuses it with StaleError or LeasedError and nothing is overwritten.

The state can part from the history in two ways. It has *overshot* if it is past the history's end,
after an interrupt or another worker's unsaved turn; a rewind mends that. It is *outdated* if other
weights or adapters made it. The history is then read again on a temporary *stand-in*, and the named
sequence, its *home*, stays as it is until the stand-in is saved.
"""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from recurd._checks import INT64_MAX
from recurd._client import Sequence
from recurd._conversations import record, sequences
from recurd._conversations.history import History
from recurd._conversations.host import Host
from recurd._conversations.kv import KVRow
from recurd._conversations.record import Notes, is_recorded, newest_of
from recurd._errors import ConflictError, Error, FullError, NotFoundError, PoisonedError, StaleError

_BYTES_PER_TOKEN = 100  # of the Python lists


class Conversation:
    """It is used only inside `Host.call`. Without an id it is temporary."""

    def __init__(self, host: Host, id: str | None, sequence: Sequence) -> None:
        self.host, self.route, self.id, self.sequence = host, host.route, id, sequence
        self.history, self.kv, self.notes = History(), KVRow(), Notes()
        self.home: Sequence | None = None
        """The named sequence, while `sequence` is a stand-in."""
        self.firm = 0
        """The tokens that a prompt must repeat. The rest are of a reply that was broken off."""
        self.first_prompt = 0
        """The position of a mark that the next store is to make a prefix, or 0."""
        self.overshot = False
        self.unusable = False
        """Other weights made the state, or it was temporary and went with its daemon."""
        self.needs_reset = False
        """It was found at position 0, where a killed worker may have left half of a pass."""
        self.unchecked = False
        """It has read tokens since the last thorough check of the weights."""
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        """The caches and handles that the caller has of it."""

        self._deleted = False
        self._newest = newest_of([])  # the newest record that this copy knows of
        self._restarts = self.route.restarts
        self._drop_temporary: Callable[[], object] = lambda: None
        if id is None:
            self.use_sequence(sequence, is_temporary=True)

    @classmethod
    def open(cls, host: Host, id: str | None) -> Conversation:
        """Resumes the conversation, or begins it."""
        found = None if id is None else sequences.find(host.route, id)
        conversation = cls(host, id, found or host.route.open(id))
        if found:
            conversation._load(found)
        else:
            conversation.begin()
        return conversation

    @property
    def name(self) -> str:
        return self.id or self.sequence.id

    @property
    def outlived_its_daemon(self) -> bool:
        return self._restarts != self.route.restarts

    def nbytes(self) -> int:
        return self.kv.nbytes() + self.notes.nbytes() + _BYTES_PER_TOKEN * len(self.history)

    def note(self, **fields: Any) -> None:
        self.notes = dataclasses.replace(self.notes, **fields)

    def keep_salt(self, salt: str | None) -> None:
        """A conversation can be given a salt, but never loses or changes it."""
        if not salt or salt == self.notes.salt:
            return
        if self.notes.salt:
            raise ConflictError(
                f'conversation "{self.name}" has another salt: leave the salt out to go on under '
                "its own, or use a new id"
            )
        self.note(salt=salt)
        if not (self.history or self.overshot or self.unusable):
            with contextlib.suppress(Error):  # the next record has the salt too
                self._write_notes(0)

    def use_sequence(self, sequence: Sequence, *, is_temporary: bool) -> None:
        """A temporary one is deleted once it has been replaced, or this copy has gone."""
        self._drop_temporary()
        self.sequence = sequence
        if is_temporary:
            self._drop_temporary = weakref.finalize(self, self.route.unwanted.append, sequence.id)

    def use_history(self, history: History, kv: KVRow | None = None) -> None:
        self.history, self.kv = history, kv or KVRow()
        self.kv.columns = list(range(len(history)))
        self.firm, self.first_prompt = len(history), 0
        self.overshot = self.needs_reset = False

    def forget_tokens(self) -> None:
        """After the caller has changed the state by hand, no prompt may be matched to it."""
        self.use_history(History.unknown(self.sequence.position))
        self.note(start=uuid.uuid4().hex, origin=None)

    # Staying in step with the daemon

    def _load(self, sequence: Sequence) -> None:
        checkpoints, attends = sequence.checkpoints(), self.host.attends
        latest = record.fetch_latest(self.route, sequence, checkpoints, attends)
        is_foreign = sequence.model.name != self.route.model.name
        if latest.history and attends and not is_foreign:
            with contextlib.suppress(Error):  # so that the state does not queue behind the KV
                sequence.prefetch()
        history, kv = latest.history or History(), None if is_foreign else latest.fetch_kv()
        self.use_sequence(sequence, is_temporary=False)
        self.notes, self.home, self.unusable = latest.notes, None, is_foreign
        positions = set(sequence.positions)
        if len(positions) == 1 and not (attends or self.unusable):
            history.extend(History.unknown(sequence.position - len(history)))
        if checkpoints and checkpoints[0].position == 0 and not any(map(is_recorded, checkpoints)):
            self.note(start=uuid.uuid4().hex)  # its caller may have set an initial state
        self.use_history(history, kv)
        self.overshot = positions != {len(history)} or sequence.drafted > 0
        self.needs_reset = not history
        self._newest, self._restarts = newest_of(checkpoints), self.route.restarts

    def has_same_records(self) -> bool:
        """Whether nobody has rewound or replaced the sequence, or added a record to it.

        A copy whose KV has failed to arrive is as good as overtaken, and is loaded again.
        """
        self._check_not_deleted()
        if self.id is None:
            return not self.outlived_its_daemon
        if self.kv.is_lost:
            return False
        try:
            newest = newest_of((self.home or self.sequence).checkpoints())
        except (NotFoundError, StaleError):
            return False
        return newest == self._newest or newest[0] < self._newest[0]  # ours may have been evicted

    def note_records(self) -> None:
        """After this copy has moved the sequence to a checkpoint."""
        if self.id is not None and self.home is None:
            self._newest = newest_of(self.sequence.checkpoints())

    def _note_written(self, position: int, keywords: dict[str, Any]) -> None:
        """Asking the daemon could pass off another worker's newer record as known."""
        if self.home is None and position >= self._newest[0]:
            self._newest = position, record.size_of(keywords["attachments"])

    def fence(self) -> None:
        """Before a move that discards checkpoints, and that claims no more than the epoch.

        A rewind to where the sequence is gives it a new epoch, so no other turn can still be
        stored. One that was stored first then shows among the records.
        """
        if self.id is not None and self.home is None:
            self.release()
            self.sequence.rewind(INT64_MAX)
            if not self.has_same_records():
                raise self.overtaken()

    def is_current(self) -> bool:
        """Whether the daemon, and its store if it has one, confirm this copy.

        Within one epoch a sequence only moves forward. So the same epoch, which listing its
        checkpoints tests, and the same positions mean the same history.
        """
        if self.id is None:
            return self.has_same_records()
        named = self.home or self.sequence
        if named is self.sequence:
            self.release()
        try:
            fresh = named.model.open(self.id, mode="existing")
        except (ConflictError, NotFoundError):
            return False
        apart = self.home or self.overshot or self.unusable
        expected = named.positions if apart else (len(self.history),) * len(fresh.positions)
        if not self.has_same_records() or fresh.positions != expected or fresh.drafted:
            return False
        named._handle = fresh._handle  # which has the daemon's count of changes
        return True

    def sync(self) -> None:
        """Replaces this copy with the daemon's, unless they are the same."""
        self._check_not_deleted()
        if self.is_current():
            return
        self.route.reconnect()
        if self.id is None:
            self.unusable, self._restarts = True, self.route.restarts
            return
        salt = self.notes.salt
        self._load(sequences.find(self.route, self.id) or self.route.open(self.id))
        self._deleted = bool(salt and self.notes.salt not in (None, salt))  # and the id used again
        self.keep_salt(salt)

    def _check_not_deleted(self) -> None:
        if self._deleted:
            raise NotFoundError(f'conversation "{self.name}" has been deleted')

    def overtaken(self) -> StaleError:
        return StaleError(
            f'conversation "{self.name}" was changed by another caller, or by a restart of the '
            "daemon, and nothing was overwritten: open it again, and give it the whole conversation"
        )

    def claim(self) -> None:
        """Before each pass. A lease, unlike an advance, is granted wherever the sequence is."""
        if self.route.lease(self.sequence) and set(self.sequence.positions) != {len(self.history)}:
            raise self.overtaken()

    def release(self) -> None:
        with contextlib.suppress(PoisonedError):  # the next lease or checkpoint says so again
            self.route.release(self.sequence.id)

    # Changing the sequence

    def begin(self) -> None:
        """At position 0: sets the initial state, and records what a restart could not infer."""
        notes = self.notes
        is_set_by_hand = notes.start and notes.origin is None
        is_set = not is_set_by_hand and self.host.initialise(self.sequence, notes.origin)
        if self.id is not None and (is_set or notes.start or notes.salt or notes.attachments):
            self._write_notes(0)

    def go_back(self, position: int, *, keep_attachments: bool = True) -> None:
        """To the latest checkpoint at or before `position`. The later ones are discarded."""
        self.release()
        reached = self.sequence.rewind(position)
        if reached < len(self.history) and not keep_attachments:
            self.note(attachments=record.fetch_attachments(self.route, self.sequence), asked=0)
        self.history.truncate(reached)
        self.kv.truncate(reached)
        self.firm = min(self.firm, reached)
        self.overshot = self.needs_reset = False
        if self.first_prompt > reached:
            self.first_prompt = 0
        self.note_records()
        if reached == 0:
            self.begin()

    def start_on_stand_in(self) -> None:
        """Leaves an outdated state behind, and begins again with no tokens."""
        stand_in = self.route.open(None)
        if self.id is not None and self.home is None:
            self.release()
            self.home = self.sequence
        self.use_sequence(stand_in, is_temporary=True)
        self.use_history(History())
        self.unusable = False
        self.note(adapters=self.host.identify(thorough=False))
        if self.notes.origin is None:
            self.note(start="")
        self.begin()

    def mark(self, position: int) -> None:
        """Checkpoints the state, which is at `position`, before the last token of a prompt.

        A repeated prompt, or one with the reply rewritten, goes on from there. The record is short,
        so this copies no KV. It is left out if there is no room.
        """
        if self.id is None or position == 0:
            return
        if not self.has_same_records():
            raise self.overtaken()
        checkpoints = self.sequence.checkpoints()
        if all(each.position != position for each in checkpoints):
            self._write_notes(position)
            if not any(each.position and is_recorded(each) for each in checkpoints):
                self.first_prompt = position

    def _size_at(self, position: int) -> int:
        sizes = (x.attachment_bytes for x in self.sequence.checkpoints() if x.position == position)
        return next(sizes, 0)

    def _write_notes(self, position: int) -> None:
        with contextlib.suppress(FullError):
            keywords = record.pack(self.route, self.notes, replaced_bytes=self._size_at(position))
            self._note_written(self.sequence.checkpoint(**keywords), keywords)

    def pack(self, at: int | None = None, notes: Notes | None = None) -> dict[str, Any]:
        """A full record of all of its tokens, or of those up to a position."""
        size = self._size_at(len(self.history) if at is None else at)
        return record.pack(
            self.route, notes or self.notes, self.history[:at], self.kv.own(at), size
        )

    def write(self, durability: Any, at: int | None = None, notes: Notes | None = None) -> int:
        """Gives a full record to the checkpoint `at` a position, or to a new one.

        With a durability that is a save.
        """
        self.route.release(self.sequence.id)
        keywords = self.pack(at, notes)
        if durability is None:
            position = self.sequence.checkpoint(at, **keywords)
        else:
            position = self.sequence.save(at, **keywords, durability=durability)
        self._note_written(position, keywords)
        return position

    def branch(self, id: str | None) -> Conversation:
        """A fork, for a caller that has confirmed this copy."""
        branch = Conversation(self.host, id, self.route.fork(self.sequence, id))
        branch.history, branch.kv, branch.notes = self.history[:], self.kv.copy(), self.notes
        branch.firm, branch.unchecked = len(self.history), self.unchecked
        branch.note_records()
        return branch

    def delete(self) -> None:
        self.kv.stop_arriving()
        self.release()
        if self.id is not None:
            sequences.delete_backup(self.route, self.id)
        (self.home or self.sequence).delete()
        self._drop_temporary()
        self._deleted = True
