"""A handle to a model. Dropping one never deletes anything in the daemon."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from recurd import _advance, _cargo, _checks, _files, _layer, _operands
from recurd._advance import Advance, Call
from recurd._attachment import Attachment
from recurd._errors import InvalidError
from recurd._layer import Layer
from recurd._library import Handle, c, decode
from recurd._sequence import Sequence

if TYPE_CHECKING:
    from recurd._client import Client

OpenMode = Literal["any", "existing", "new"]

_OPEN_FLAGS = {"any": 0, "existing": c.RECURD_OPEN_EXISTING, "new": c.RECURD_OPEN_NEW}


@_checks.signatures
class Model:
    """From `Client.define` or `Client.model`."""

    def __init__(self, client: Client, handle: Handle) -> None:
        self.client = client
        self._handle = handle
        self.name = decode(c.recurd_model_name(handle))
        self.revision = decode(c.recurd_model_revision(handle))
        self.deterministic = bool(c.recurd_model_deterministic(handle))
        self.layers = tuple(map(self._describe, range(c.recurd_model_layer_count(handle))))

    def _describe(self, index: int) -> Layer:
        struct = c.recurd_layer()
        c.recurd_model_layer(self._handle, index, struct)
        return _layer.from_struct(struct)

    def __repr__(self) -> str:
        return f"<recurd.Model {self.name!r} of {len(self.layers)} layers>"

    def open(self, id: str, *, mode: OpenMode = "any", temporary: bool = False) -> Sequence:
        """Creates the sequence with a zero state, or resumes it. `mode` can rule out either.

        The daemon deletes a `temporary` one when this client's connection closes, however that is.
        """
        handle = Handle(c.recurd_sequence_release)
        flags = _checks.choice("mode", mode, _OPEN_FLAGS)
        flags |= c.RECURD_TEMPORARY * _checks.flag("temporary", temporary)
        c.recurd_open(self._handle, _checks.text("id", id), flags, handle.receiver)
        return Sequence(self, id, handle)

    def lookup(
        self,
        id: str,
        tokens: _cargo.Tokens,
        *,
        salt: str | None = None,
        replace: bool = False,
        temporary: bool = False,
    ) -> Sequence:
        """Creates a sequence at the longest checkpoint whose token ids `tokens` begins with.

        Its `position` says how many of them that covers, and is 0 if no checkpoint matches. With
        `replace`, a sequence of that id gives way. `temporary` is as for `open`.
        """
        handle = Handle(c.recurd_sequence_release)
        flags = c.RECURD_REPLACE * _checks.flag("replace", replace)
        flags |= c.RECURD_TEMPORARY * _checks.flag("temporary", temporary)
        self._look(_checks.text("id", id), tokens, salt, flags, handle.receiver)
        return Sequence(self, id, handle)

    def match(self, tokens: _cargo.Tokens, *, salt: str | None = None) -> int:
        """How many of the tokens `lookup` would cover."""
        return self._look(None, tokens, salt, 0, None)

    def _look(
        self, id: bytes | None, tokens: Any, salt: str | None, flags: int, receiver: int | None
    ) -> int:
        ids, matched = _cargo.token_ids(tokens), ctypes.c_int64()
        prefix = c.recurd_prefix(
            tokens=ids.ctypes.data,
            token_count=len(ids),
            salt=_checks.optional_text("salt", salt),
        )
        c.recurd_lookup(self._handle, id, prefix, flags, receiver, ctypes.byref(matched))
        return matched.value

    def import_state(
        self,
        id: str,
        source: _files.Place | bytes | bytearray | memoryview,
        *,
        replace: bool = False,
    ) -> Sequence:
        """Creates a sequence from what `Sequence.export` gave: a file's path, or its bytes."""
        name, flags = _checks.text("id", id), c.RECURD_REPLACE * _checks.flag("replace", replace)
        data, handle = _files.read(source), Handle(c.recurd_sequence_release)
        c.recurd_import(self._handle, name, data, len(data), flags, handle.receiver)
        return Sequence(self, id, handle)

    def commit(self, sequences: Iterable[Sequence | None], counts: _cargo.Tokens) -> None:
        """Each sequence keeps the first `counts[i]` of its drafted tokens, and drops the rest."""
        rows, kept = self._check_members(sequences), _operands.host_integers("counts", counts)
        if len(kept) != len(rows):
            raise InvalidError(f"there are {len(rows)} sequences, but {len(kept)} counts")
        pairs = [(row._handle.pointer, count) for row, count in zip(rows, kept, strict=True) if row]
        handles = (ctypes.c_void_p * len(pairs))(*(handle for handle, _ in pairs))
        numbers = (ctypes.c_int32 * len(pairs))(*(count for _, count in pairs))
        self.client._abandoned.collect(wait=True)
        c.recurd_commit(handles, numbers, len(pairs))

    def advance(self, layer: int, sequences: Iterable[Sequence | None], **keywords: Any) -> Any:
        """Advances one layer of the sequences by their packed tokens, and returns the output.

        The operator's tensors and options are keywords. So are `cu_seqlens`, `path`, `out`,
        `kernel`, `context_parallel` and `draft`. None among the sequences is padding.
        """
        call = _advance.one(Advance(self, layer, sequences, **keywords))
        return call._run()

    def submit(
        self, layer: int, sequences: Iterable[Sequence | None], **keywords: Any
    ) -> Call[Any]:
        """Like `advance`, but returns once the request has been sent."""
        return _advance.one(Advance(self, layer, sequences, **keywords))._send()

    def attach(self, *, workspace_bytes: int | None = None) -> Attachment:
        """Maps the daemon's pool, so that this process can run the kernels on leased sequences.

        The workspace serves context parallelism, and by default also the convolution of 8,192
        16-bit tokens. An advance of more takes its room from PyTorch.
        """
        return Attachment(self, workspace_bytes)

    def _check_layer(self, layer: int) -> int:
        index = _checks.integer("layer", layer, -_checks.INT64_MAX, _checks.INT64_MAX)
        if not 0 <= index < len(self.layers):
            raise InvalidError(
                f'there is no layer {index}: model "{self.name}" has layers 0 to '
                f"{len(self.layers) - 1}"
            )
        return index

    def _check_member(self, sequence: Sequence) -> None:
        if not isinstance(sequence, Sequence):
            raise _checks.wrong_type("a sequence", sequence, "what Model.open() returns")
        if sequence.model.client is not self.client:
            raise InvalidError(f'sequence "{sequence.id}" was opened through another client')
        if sequence.model.name != self.name:
            raise InvalidError(
                f'sequence "{sequence.id}" is of model "{sequence.model.name}", not "{self.name}"'
            )

    def _check_members(self, sequences: Iterable[Sequence | None]) -> list[Sequence | None]:
        rows = _checks.items("sequences", sequences, "a list of sequences")
        for sequence in rows:
            if sequence is not None:
                self._check_member(sequence)
        return rows
