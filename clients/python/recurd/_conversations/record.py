"""What a conversation stores with a checkpoint, as its tokens, context, pages and attachments.

A full record has the notes, the history and the KV. A short one has only the notes: its checkpoint
is a place to rewind to, for a caller that knows the history from a later record. Checkpoints that
were made without this module have no notes, and are read as far as they go. Those of format 1
have their KV among the attachments.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from recurd import _cargo, _checks
from recurd._checkpoints import CheckpointInfo
from recurd._client import Sequence
from recurd._conversations.history import History, Range
from recurd._conversations.kv import KV, KVRow, as_pages, fetch_row, layout_of
from recurd._conversations.route import Route
from recurd._errors import InvalidError

Attachments = dict[str, Tensor | bytes]

RESERVED = ("attention.", "recurd.")
_KEYS, _VALUES = "attention.keys.", "attention.values."
_OFFSET = "attention.offset"  # of format 1, in place of the history if the tokens are not known
_HISTORY, _ORIGIN, _NOTES = "recurd.history", "recurd.origin", "recurd.notes"
_EDITIONS = 256


@dataclass(frozen=True)
class Notes:
    """What belongs to a conversation as a whole, and is carried from each record to the next."""

    salt: str | None = None
    adapters: str = ""
    """The fingerprint of the adapters under which it was read, if any."""
    start: str = ""
    """Names its initial state, unless that is the model's own."""
    turn: str = ""
    """Names the last turn that was stored."""
    asked: int = 0
    """The length of the last prompt."""
    origin: Tensor | None = None
    """The initial state that `start` names, if it is known."""
    attachments: Attachments = field(default_factory=dict)
    """The caller's own."""

    def key(self, history: History) -> dict[str, Any]:
        """The keywords by which the daemon matches these tokens of the conversation."""
        whole = {"adapters": self.adapters, "start": self.start}
        ranges: list[Range] = [(0, None, f"{k} {v}".encode()) for k, v in whole.items() if v]
        return {"tokens": history.tokens, "salt": self.salt, "context": ranges + history.context()}

    def nbytes(self) -> int:
        return size_of(self.attachments) + (0 if self.origin is None else self.origin.nbytes)


_TEXT_FIELDS = ("salt", "adapters", "start", "turn", "asked")


@dataclass
class Record:
    notes: Notes
    has_notes: bool
    history: History | None
    """None unless the model can go on from this record alone."""
    fetch_kv: Callable[[], KVRow] = KVRow


def is_recorded(checkpoint: CheckpointInfo) -> bool:
    return not checkpoint.declared and (checkpoint.has_tokens or checkpoint.attachment_bytes > 0)


def newest_of(checkpoints: list[CheckpointInfo]) -> tuple[int, int]:
    """The position and the size of the last record, which together identify it."""
    found = ((each.position, each.attachment_bytes) for each in checkpoints if is_recorded(each))
    return max(found, default=(-1, 0))


def size_of(attachments: Attachments) -> int:
    return sum(len(x) if isinstance(x, bytes) else x.nbytes for x in attachments.values())


def copy_attachments(given: Any) -> Attachments:
    """A copy on the host, which no later change to the caller's arrays can reach."""
    if not isinstance(given, Mapping):
        raise _checks.wrong_type("attachments", given, "a dict of arrays or bytes")
    copied: Attachments = {}
    for name, value in given.items():
        if _checks.text("an attachment's name", name) and name.startswith(RESERVED):
            raise InvalidError(
                f'attachment {name!r} cannot be stored: names that begin with "attention." or '
                '"recurd." are the conversation\'s own'
            )
        if isinstance(value, bytes | bytearray | memoryview):
            copied[name] = bytes(value)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            copied[name] = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
        elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            tensor = value if isinstance(value, Tensor) else from_dlpack(value)
            copied[name] = tensor.detach().to("cpu", copy=True)
        else:
            raise _checks.wrong_type(f"attachment {name!r}", value, "an array of numbers, or bytes")
    return copied


def pack(
    route: Route,
    notes: Notes,
    history: History | None = None,
    kv: KV | None = None,
    replaced_bytes: int = 0,
) -> dict[str, Any]:
    """The keywords for `Sequence.checkpoint` or `save`. Without a history the record is short.

    A listing of checkpoints shows only the size of a record. So that other workers can tell from
    that whether one was rewritten, the size counts the editions, modulo 256: `replaced_bytes` is
    that of the record which this one replaces.
    """
    keywords: dict[str, Any] = {}
    cargo: Attachments = {}
    if history and (kv or history.known == len(history)):
        keywords = notes.key(history)
    if kv:
        keywords["pages"] = as_pages(route.model, kv, route.device)
    if history and not history.is_text:
        rows = [history.marks, history.offsets, *([] if keywords else [history.tokens])]
        cargo[_HISTORY] = zlib.compress(np.array(rows, "<i8").tobytes())
    if notes.origin is not None:
        cargo[_ORIGIN] = notes.origin
    cargo |= notes.attachments

    fields = {name: getattr(notes, name) for name in _TEXT_FIELDS}
    fields["bytes"] = [name for name, each in cargo.items() if isinstance(each, bytes)]
    fields["kv"] = layout_of(kv or {})
    text = json.dumps(fields).encode()
    size = len(text) + size_of(cargo)
    cargo[_NOTES] = text + b" " * ((replaced_bytes + 1 - size) % _EDITIONS)
    return keywords | {"attachments": cargo}


def fetch(route: Route, sequence: Sequence, checkpoint: CheckpointInfo, attends: bool) -> Record:
    """A model that `attends` can go on only from a record that has the KV."""
    position = checkpoint.position
    cargo = sequence.attachments(position, framework="torch") if checkpoint.attachment_bytes else {}
    fields = json.loads(cargo[_NOTES].numpy().tobytes()) if _NOTES in cargo else {}
    record = Record(_read_notes(sequence, checkpoint, cargo, fields), bool(fields), None)
    if checkpoint.page_bytes and fields.get("kv"):
        record.fetch_kv = functools.partial(
            fetch_row, sequence, position, fields["kv"], route.device
        )
    elif any(name.startswith(_KEYS) for name in cargo):
        record.fetch_kv = functools.partial(_attached_kv, cargo, route.device)
    elif attends:
        return record
    record.history = _read_history(sequence, checkpoint, cargo)
    return record


def _attached_kv(cargo: dict[str, Tensor], device: torch.device) -> KVRow:
    layers = [name.removeprefix(_KEYS) for name in cargo if name.startswith(_KEYS)]
    kv = {int(x): (cargo[_KEYS + x].to(device), cargo[_VALUES + x].to(device)) for x in layers}
    return KVRow(kv)


def _read_history(
    sequence: Sequence, checkpoint: CheckpointInfo, cargo: dict[str, Tensor]
) -> History | None:
    tokens = sequence.tokens(checkpoint.position) if checkpoint.has_tokens else None
    if _HISTORY in cargo:
        rows = np.frombuffer(zlib.decompress(cargo[_HISTORY].numpy().tobytes()), "<i8")
        marks, offsets, *own = rows.reshape(-1, checkpoint.position).tolist()
        return History(tokens or own[0], marks, offsets)
    if tokens:
        return History.plain(tokens)
    if any(name.startswith(_KEYS) for name in cargo):
        return History.unknown(checkpoint.position, int(cargo.get(_OFFSET, 0)))
    return None


def _read_notes(
    sequence: Sequence, checkpoint: CheckpointInfo, cargo: dict[str, Tensor], fields: dict[str, Any]
) -> Notes:
    own = {name: each.clone() for name, each in cargo.items() if not name.startswith(RESERVED)}
    if fields:
        as_bytes = fields["bytes"]
        origin = cargo[_ORIGIN].clone() if _ORIGIN in cargo else None
        notes = Notes(**{name: fields[name] for name in _TEXT_FIELDS}, origin=origin)
    else:
        as_bytes = [name for name, x in own.items() if x.dtype == torch.uint8 and x.dim() == 1]
        notes = Notes(_cargo.fetch_salt(sequence._handle, checkpoint.position))
    attachments = {n: x.numpy().tobytes() if n in as_bytes else x for n, x in own.items()}
    return dataclasses.replace(notes, attachments=attachments)


def fetch_attachments(route: Route, sequence: Sequence) -> Attachments:
    """The caller's own, from the newest record."""
    recorded = list(filter(is_recorded, sequence.checkpoints()))
    return fetch(route, sequence, recorded[-1], True).notes.attachments if recorded else {}


def fetch_latest(
    route: Route, sequence: Sequence, checkpoints: list[CheckpointInfo], attends: bool
) -> Record:
    """The newest notes, with the newest history that the model can go on from."""
    records: list[Record] = []
    for checkpoint in reversed(list(filter(is_recorded, checkpoints))):
        records.append(fetch(route, sequence, checkpoint, attends))
        # Older records of format 1 may each hold all the KV, which is too much to search for notes.
        if any(each.history for each in records) and (attends or records[-1].has_notes):
            break
    if not records:
        return Record(Notes(), False, None)
    newest = records[0].notes
    notes = next((each.notes for each in records if each.has_notes), newest)
    salt = next((each.notes.salt for each in records if each.notes.salt), None)
    usable = next((each for each in records if each.history), records[0])
    notes = dataclasses.replace(notes, salt=salt, attachments=newest.attachments)
    return dataclasses.replace(usable, notes=notes)
