"""Brings a conversation to where a call needs it, with as little reading as can be.

A call that has the whole conversation uses `seek`, which takes the best of the present state, the
conversation's checkpoints and other conversations' prefixes. A call that has only new tokens uses
`prepare_to_append`. That raises StaleError if another caller has changed the history, and
InvalidError if the state has overshot, or must be read again from tokens that are not all text.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from recurd._client import Sequence
from recurd._conversations import record, sequences
from recurd._conversations.conversation import Conversation
from recurd._conversations.history import History, unique_range
from recurd._conversations.record import Record, is_recorded, newest_of
from recurd._errors import FullError, InvalidError


def check_continues(conversation: Conversation, prompt: History) -> None:
    """Refuses a prompt that edits the history. The last prompt may be given again."""
    history = conversation.history
    agreed = history.agreement(prompt)
    is_repeat = agreed == len(prompt) == conversation.notes.asked
    agreed = min(agreed, len(prompt) - 1)
    if agreed < min(conversation.firm, history.known) and not is_repeat:
        raise InvalidError(
            f'sequence "{conversation.name}" has read {len(history)} tokens, but the prompt goes '
            f"on from only {agreed} of them. Give generate() the whole conversation; or call the "
            "cache's seek() with an edited one; or use a new id"
        )


def _is_outdated(conversation: Conversation, *, thorough: bool) -> bool:
    adapters = conversation.host.identify(thorough=thorough)
    conversation.unchecked |= not thorough
    if not conversation.history:
        conversation.note(adapters=adapters)
    return conversation.unusable or conversation.notes.adapters != adapters


def seek(conversation: Conversation, wanted: History, *, look_up: bool = True) -> None:
    """Moves to the longest prefix of `wanted` that has a state. The notes stay.

    If that discards a save, the place that it moves to is saved instead.
    """
    if _is_outdated(conversation, thorough=conversation.id is not None):
        conversation.start_on_stand_in()
    agreed = conversation.history.agreement(wanted)
    if 0 < agreed == len(conversation.history) and not conversation.overshot:
        return
    if not conversation.has_same_records():
        raise conversation.overtaken()
    checkpoints = [each for each in conversation.sequence.checkpoints() if not each.declared]
    own = max((each.position for each in checkpoints if each.position <= agreed), default=0)
    records = list(filter(is_recorded, checkpoints))
    if look_up and _go_to_prefix(conversation, wanted, own, any(x.saved for x in records)):
        return
    discarded = [each for each in records if each.position > own]
    discards_a_save = any(each.saved for each in discarded)
    if own and (discards_a_save or any(each.has_tokens for each in discarded)):
        conversation.write("disk" if discards_a_save else None, at=own)
    if conversation.history or conversation.overshot or conversation.needs_reset:
        with _notes_backed_up(conversation, discards_a_save and not own):
            conversation.fence()
            conversation.go_back(own)


@contextlib.contextmanager
def _notes_backed_up(conversation: Conversation, discards_a_save: bool) -> Iterator[None]:
    """Surrounds a move that keeps no checkpoint, so that a crash cannot lose the notes."""
    route, id = conversation.route, conversation.id
    if not discards_a_save or id is None:
        yield
        return
    keywords = record.pack(route, conversation.notes)
    with route.trial(tokens=[]) as blank, sequences.backed_up(route, id, blank, **keywords):
        yield
        conversation.write("disk")


def _go_to_prefix(conversation: Conversation, wanted: History, beyond: int, is_saved: bool) -> bool:
    """Whether a stored prefix of more than `beyond` tokens was found, and taken.

    A hit is tried in a temporary sequence first, since it may lack its KV.
    """
    route, host = conversation.route, conversation.host
    while (
        len(wanted) > beyond
        and route.model.match(**(key := conversation.notes.key(wanted))) > beyond
    ):
        with contextlib.ExitStack() as stack:
            try:
                trial = stack.enter_context(route.trial(**key))
            except FullError:  # reading the tokens takes no room
                break
            if trial.position <= beyond:
                break
            found = record.fetch(route, trial, trial.checkpoints()[-1], host.attends)
            if found.history:
                if host.identify(thorough=True) != conversation.notes.adapters:
                    break
                with _notes_backed_up(conversation, is_saved):
                    _adopt(conversation, trial, found)
                return True
            wanted = wanted[: trial.position - 1]
    return False


def _adopt(conversation: Conversation, trial: Sequence, found: Record) -> None:
    """Replaces the sequence with the trial's checkpoint, but never takes its attachments."""
    assert found.history
    route, sequence, row = conversation.route, conversation.sequence, found.fetch_kv()
    row.columns = list(range(len(found.history)))
    kv = row.own()  # which waits, so that a failure changes nothing
    key = conversation.notes.key(found.history)
    if found.notes.attachments or conversation.notes.attachments:
        # So that the look-up below finds only this copy. It shares all pages but the last.
        key["context"].append(unique_range(len(found.history) - 1))
        trial.checkpoint(**record.pack(route, conversation.notes, found.history, kv) | key)
    conversation.fence()
    conversation.release()
    sequence._handle = route.model.lookup(sequence.id, **key, replace=True)._handle
    firm = min(conversation.firm, len(found.history))
    conversation.use_history(found.history, row)
    conversation.firm = firm
    conversation.note_records()
    if newest_of(sequence.checkpoints()) != newest_of(trial.checkpoints()):
        conversation.go_back(0)  # the prefix was evicted or rewritten meanwhile


def read_again(conversation: Conversation, history: History) -> None:
    """Brings the state to the end of this history, by reading what no checkpoint covers."""
    if not history.is_text or max(history.tokens, default=0) >= conversation.host.vocabulary:
        raise InvalidError(
            f'conversation "{conversation.name}" must be read again, as its state is lost or is '
            "that of other weights, but its token ids are not enough for that: give it the whole "
            "conversation, with any images or embeddings"
        )
    history = history[:]
    seek(conversation, history)
    if unread := history.tokens[len(conversation.history) :]:
        conversation.host.read(conversation, unread)
    conversation.firm = len(history)


def rewind(conversation: Conversation, position: int) -> int:
    """Goes to the latest checkpoint at or before a position, and takes its attachments."""
    conversation.sync()
    if conversation.unusable:
        read_again(conversation, conversation.history[:position])
    else:
        conversation.go_back(min(position, len(conversation.history)), keep_attachments=False)
    return len(conversation.history)


def confirm(conversation: Conversation) -> None:
    """For a call that relies on this copy's history. It costs one request if all is well."""
    if not conversation.has_same_records():
        recover(conversation)


def recover(conversation: Conversation) -> None:
    """Takes the daemon's copy if it has the same history, and reads again what a restart lost."""
    ours, notes = conversation.history, conversation.notes
    conversation.route.reconnect()
    restarted = conversation.outlived_its_daemon
    conversation.sync()
    theirs = conversation.history
    if theirs is ours or (theirs == ours and (restarted or ours.known == len(ours))):
        return
    if not (restarted and ours.is_text and theirs.agreement(ours) == theirs.known):
        raise conversation.overtaken()
    if not theirs.known:
        conversation.notes = notes
    read_again(conversation, ours)


def prepare_to_append(conversation: Conversation, *, thorough: bool) -> None:
    """Before the engine reads tokens that follow the history."""
    confirm(conversation)
    _settle(conversation, _is_outdated(conversation, thorough=thorough))


def prepare_to_keep(conversation: Conversation) -> None:
    """Before a store or a fork, which keep a state under the adapters that made it."""
    confirm(conversation)
    _settle(conversation, conversation.unusable)
    if conversation.unchecked:
        conversation.host.identify(thorough=True)
        conversation.unchecked = False
    conversation.route.release(conversation.sequence.id)
    if set(conversation.sequence.positions) != {len(conversation.history)}:
        raise conversation.overtaken()


def _settle(conversation: Conversation, is_outdated: bool) -> None:
    if conversation.overshot:
        raise InvalidError(
            f'sequence "{conversation.name}" has gone past token {len(conversation.history)}, '
            "where its last whole record ends: it was interrupted, or not saved with its "
            "attention's KV. Give generate() the whole conversation, or call the cache's rewind() "
            "and go on from the position that it returns"
        )
    if is_outdated:
        read_again(conversation, conversation.history)
    elif conversation.needs_reset:
        conversation.go_back(0)
