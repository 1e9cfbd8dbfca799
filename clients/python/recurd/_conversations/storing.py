"""Checkpoints, saves and forks a conversation, with its record.

Each first confirms this process's copy. If another caller has changed the history, it raises
StaleError and stores nothing. After any other failure the earlier saves stand.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from recurd._client import Sequence
from recurd._conversations import seeking, sequences
from recurd._conversations.conversation import Conversation
from recurd._conversations.record import Notes, is_recorded
from recurd._errors import Error, FullError, NotFoundError, StaleError


def store(
    conversation: Conversation,
    durability: str | None,
    *,
    share: bool = False,
    publish: bool = False,
    **changes: Any,
) -> int:
    """Saves it, or with no durability checkpoints it, with these changes to its notes."""
    seeking.prepare_to_keep(conversation)
    try:
        position = _store(conversation, durability, changes)
    except StaleError:  # another worker may only have leased it
        seeking.recover(conversation)
        seeking.prepare_to_keep(conversation)
        position = _store(conversation, durability, changes)
    conversation.firm = len(conversation.history)
    if share or publish:
        _share(conversation, durability is not None, publish)
    return position


def _store(conversation: Conversation, durability: str | None, changes: dict[str, Any]) -> int:
    if 0 < conversation.first_prompt < len(conversation.history):
        with contextlib.suppress(FullError, NotFoundError):  # others may well begin with the same
            conversation.write(None, at=conversation.first_prompt)
    conversation.first_prompt = 0

    notes = dataclasses.replace(conversation.notes, **changes)
    if conversation.home:
        position = _store_stand_in(conversation, conversation.home, durability, notes)
    else:
        position = conversation.write(durability, notes=notes)
    conversation.notes = notes
    return position


def _store_stand_in(
    conversation: Conversation, home: Sequence, durability: str | None, notes: Notes
) -> int:
    """The stand-in takes its home's place, unless a checkpoint would then replace a save."""
    route, stand_in = conversation.route, conversation.sequence
    is_saved = any(each.saved and is_recorded(each) for each in home.checkpoints())
    if is_saved and durability is None:
        return conversation.write(None, notes=notes)
    if not conversation.is_current():
        raise conversation.overtaken()
    home.rewind(max(home.positions))  # a new epoch, which only one worker can get
    with contextlib.ExitStack() as stack:
        if is_saved:
            keywords = conversation.pack(notes=notes) | {"durability": durability}
            stack.enter_context(sequences.backed_up(route, home.id, stand_in, **keywords))
        if not conversation.is_current():
            raise conversation.overtaken()
        home.delete()
        conversation.use_sequence(stand_in.fork(home.id), is_temporary=False)
        conversation.home = None
        conversation.note_records()
        return conversation.write(durability, notes=notes)


def _share(conversation: Conversation, is_durable: bool, publish: bool) -> None:
    """A shared prefix outlives the conversation, so it is a copy without the attachments."""
    keywords = conversation.pack(notes=dataclasses.replace(conversation.notes, attachments={}))
    fork = conversation.route.fork(conversation.sequence, None)
    try:
        if is_durable:
            fork.save(**keywords, share=True, publish=publish)
        else:
            fork.checkpoint(**keywords, share=True)
    finally:
        conversation.route.unwanted.append(fork.id)


def fork(conversation: Conversation, id: str | None) -> Conversation:
    seeking.prepare_to_keep(conversation)
    return conversation.branch(id)


def hand_back(conversation: Conversation) -> None:
    """Checkpoints what only this copy knows, so that the daemon's automatic save has it too.

    It changes no save, and does nothing if it cannot be done.
    """
    length, sequence = len(conversation.history), conversation.sequence
    is_apart = conversation.home or conversation.unusable or conversation.overshot
    if is_apart or not 0 < length == conversation.history.known:
        return
    with contextlib.suppress(Error):  # then the tokens are read again
        conversation.release()
        is_stored = any(
            each.position == length and (each.has_tokens or (each.saved and is_recorded(each)))
            for each in sequence.checkpoints()
        )
        if not is_stored and sequence.position == length and conversation.has_same_records():
            if conversation.unchecked:
                conversation.host.identify(thorough=True)
            conversation.write(None)
