"""A handle to a model. Dropping one never deletes anything in the daemon."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from recurd import _advance, _cargo, _checks, _files, _layer, _operands, _tensors
from recurd._advance import Advance, Call
from recurd._attachment import Attachment
from recurd._cargo import Context, Tokens
from recurd._errors import InvalidError
from recurd._layer import Layer
from recurd._library import Handle, c, decode
from recurd._sequence import Sequence
from recurd._tensors import Blocks, Pools, Slots, Tensors
from recurd._transfer import Transfer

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
        tokens: Tokens,
        *,
        salt: str | None = None,
        context: Context = (),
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
        self._look(_checks.text("id", id), tokens, salt, context, flags, handle.receiver)
        return Sequence(self, id, handle)

    def match(self, tokens: Tokens, *, salt: str | None = None, context: Context = ()) -> int:
        """How many of the tokens `lookup` would cover."""
        return self._look(None, tokens, salt, context, 0, None)

    def _look(
        self,
        id: bytes | None,
        tokens: Tokens,
        salt: str | None,
        context: Context,
        flags: int,
        receiver: int | None,
    ) -> int:
        keep: list[object] = []
        prefix, matched = _cargo.prefix(tokens, salt, context, keep), ctypes.c_int64()
        c.recurd_lookup(self._handle, id, prefix, flags, receiver, ctypes.byref(matched))
        return matched.value

    def tensors(
        self,
        *,
        states: Pools | None = None,
        windows: Pools | None = None,
        spares: Pools | None = None,
        pages: Pools | None = None,
        state_v_first: bool = False,
        page_tokens: int | None = None,
    ) -> Tensors:
        """Describes the caller's own memory, with any strides, on the CPU or on one GPU.

        For each layer, `states` has [slots, Hv, K, V], `windows` [slots, conv_width - 1, channels]
        and `spares` [slots, n]. Each of `pages` is [blocks, block_tokens, ...], of any type. A page
        has `page_tokens` tokens, by default those of a block.
        """
        pools = {"states": states, "windows": windows, "spares": spares, "pages": pages}
        return Tensors(self._handle, len(self.layers), pools, state_v_first, page_tokens)

    def put(
        self,
        tokens: Tokens,
        tensors: Tensors,
        *,
        slots: Slots = 0,
        blocks: Blocks | None = None,
        salt: str | None = None,
        context: Context = (),
        durability: Literal["memory", "disk"] | None = None,
        publish: bool = False,
        snapshot: bool = False,
    ) -> Transfer:
        """Starts to store a shared checkpoint of these tokens, behind the current stream's work.

        `slots` is one for all layers, or one for each. `blocks` is one list for all page tensors,
        or one for each. With `snapshot`, the stream first copies the slots aside, so that its later
        work may overwrite them. Without a `durability`, the disk follows in the background.
        """
        keep: list[object] = []
        prefix = _cargo.prefix(tokens, salt, context, keep)
        selection, transfer = _tensors.source(tensors, slots, blocks, keep), Transfer(keep)
        options = c.recurd_put_options(
            _checks.optional_text("durability", durability), _checks.flag("publish", publish)
        )
        if _checks.flag("snapshot", snapshot):
            room, selection.snapshot = tensors._snapshot_room()
            keep.append(room)
        c.recurd_put(self._handle, prefix, selection, options, transfer._handle.receiver)
        return transfer

    def fetch(
        self,
        tokens: Tokens,
        tensors: Tensors,
        *,
        slots: Slots = 0,
        blocks: Blocks | None = None,
        salt: str | None = None,
        context: Context = (),
        start: int = 0,
    ) -> Transfer:
        """Starts to read the checkpoint of exactly these tokens, with its pages from `start` on.

        `blocks` begins at token 0 all the same. If there is no such checkpoint, the transfer ends
        with NotFoundError.
        """
        keep: list[object] = []
        prefix, transfer = _cargo.prefix(tokens, salt, context, keep), Transfer(keep)
        selection = _tensors.destination(tensors, slots, blocks, start, keep)
        c.recurd_fetch(self._handle, prefix, selection, transfer._handle.receiver)
        return transfer

    def find(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        context: Context = (),
        hold: bool = False,
        others: Iterable[Model] = (),
    ) -> Transfer:
        """Starts a `match`, for a position at which the `others` have a checkpoint too.

        With `hold`, the hit is not evicted until the transfer is released or dropped.
        """
        keep: list[object] = []
        models = [self, *_checks.items("others", others, "a list of models")]
        if not all(isinstance(each, Model) for each in models):
            raise InvalidError("others must be a list of what Client.model() returns")
        handles = (ctypes.c_void_p * len(models))(*(each._handle.pointer for each in models))
        prefix, transfer = _cargo.prefix(tokens, salt, context, keep), Transfer([])
        flags = c.RECURD_FIND_HOLD * _checks.flag("hold", hold)
        c.recurd_find(handles, len(models), prefix, flags, transfer._handle.receiver)
        return transfer

    def missing_pages(
        self, tokens: Tokens, tensors: Tensors, *, salt: str | None = None, context: Context = ()
    ) -> range:
        """The numbers of the pages that a checkpoint of these tokens would have to send."""
        keep: list[object] = []
        first, count = ctypes.c_int64(), ctypes.c_int64()
        c.recurd_missing_pages(
            self._handle,
            _cargo.prefix(tokens, salt, context, keep),
            _tensors.check("tensors", tensors)._handle,
            ctypes.byref(first),
            ctypes.byref(count),
        )
        return range(first.value, first.value + count.value)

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

    def commit(self, sequences: Iterable[Sequence | None], counts: Tokens) -> None:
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
