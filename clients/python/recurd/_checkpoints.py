"""Making a sequence's checkpoints and saves, reading them back, and going back to them."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any, Literal, overload

from recurd import _arrays, _cargo, _checks, _files, _records, _tensors
from recurd._buffer import Buffer
from recurd._cargo import Attachments, Context, Framework, Tokens
from recurd._handles import SequenceHandle
from recurd._library import Handle, c
from recurd._tensors import Blocks, Tensors
from recurd._transfer import Transfer

Durability = Literal["disk", "store"]


@dataclass(frozen=True)
class CheckpointInfo:
    """`tier` is the fastest that holds it. It is `declared` until every layer has passed it."""

    position: int
    tier: str
    saved: bool
    declared: bool
    has_tokens: bool
    attachment_bytes: int
    page_bytes: int


@_checks.signatures
class CheckpointCalls(SequenceHandle):
    def _checkpoint_with(
        self, function: Any, options: ctypes.Structure, pages: Tensors | None, blocks: Blocks | None
    ) -> int:
        keep: list[object] = []
        if pages is not None:
            options.pages = ctypes.pointer(_tensors.source(pages, 0, blocks, keep))
        options.stream, position = self._finish_calls(), ctypes.c_int64()
        function(self._handle, options, ctypes.byref(position))
        return position.value

    def checkpoint(
        self,
        at: int | None = None,
        *,
        tokens: Tokens | None = None,
        salt: str | None = None,
        context: Context = (),
        pages: Tensors | None = None,
        blocks: Blocks | None = None,
        attachments: Attachments | None = None,
        share: bool = False,
    ) -> int:
        """Makes an immutable copy of the sequence, and returns its position.

        An `at` ahead declares the checkpoint, and each layer fills its part as it passes. An `at`
        that names a checkpoint adds to it. `tokens`, all the ids up to it, let `Model.lookup` find
        it under the same `salt` and `context`. `pages` has what belongs to those tokens, in
        `blocks`; only the pages that the daemon lacks move. `attachments` are arrays or bytes that
        travel with it. Deleting the sequence erases the checkpoint, unless it has tokens and
        `share` is set.
        """
        keep: list[object] = []
        options = _cargo.options(at, tokens, salt, context, attachments, keep)
        options.share = _checks.flag("share", share)
        return self._checkpoint_with(c.recurd_checkpoint, options, pages, blocks)

    def save(
        self,
        at: int | None = None,
        *,
        tokens: Tokens | None = None,
        salt: str | None = None,
        context: Context = (),
        pages: Tensors | None = None,
        blocks: Blocks | None = None,
        attachments: Attachments | None = None,
        durability: Durability = "disk",
        share: bool = False,
        publish: bool = False,
    ) -> int:
        """A checkpoint that survives a kill or a power cut once this returns.

        `publish` puts it in the store as a prefix for other daemons, and implies `share`.
        """
        keep: list[object] = []
        options = _cargo.options(at, tokens, salt, context, attachments, keep)
        options.durability = _checks.text("durability", durability)
        options.share = _checks.flag("share", share)
        options.publish = _checks.flag("publish", publish)
        return self._checkpoint_with(c.recurd_save, options, pages, blocks)

    def checkpoints(self) -> list[CheckpointInfo]:
        """Those that `rewind` can reach, by position."""
        return _records.collect(
            CheckpointInfo, c.recurd_checkpoint_fn, c.recurd_list_checkpoints, self._handle
        )

    def tokens(self, at: int | None = None) -> list[int] | None:
        """The token ids of the checkpoint at a position, or of the latest, if it has any."""
        return _cargo.fetch_tokens(self._handle, at)

    def context(self, at: int | None = None) -> list[tuple[int, int | None, bytes]]:
        """Likewise the context of those tokens."""
        return _cargo.fetch_context(self._handle, at)

    def fetch_pages(
        self,
        tensors: Tensors,
        at: int | None = None,
        *,
        start: int = 0,
        end: int | None = None,
        blocks: Blocks | None = None,
    ) -> Transfer:
        """Starts to write what its pages hold for the tokens from `start` to `end` into tensors."""
        keep: list[object] = []
        selection, transfer = _tensors.destination(tensors, 0, blocks, start, keep), Transfer(keep)
        selection.end = 0 if end is None else _checks.integer("end", end, 1, _checks.INT64_MAX)
        position = -1 if at is None else _checks.size("at", at)
        c.recurd_fetch_pages(self._handle, position, selection, transfer._handle.receiver)
        return transfer

    def read_pages(self, /, tensors: Tensors, at: int | None = None, **where: Any) -> None:
        """The same, and waits for it."""
        self.fetch_pages(tensors, at, **where).wait()

    def attachments(
        self, at: int | None = None, *, framework: Framework = "numpy"
    ) -> dict[str, Any]:
        """Likewise its attachments, in host memory.

        With "numpy", 1-D uint8 comes as bytes, and a type that NumPy lacks as a PyTorch tensor.
        """
        return _cargo.fetch_attachments(self._handle, at, framework)

    def attachments_into(self, buffer: Buffer, at: int | None = None) -> dict[str, Any]:
        """The same as PyTorch tensors in a shared buffer, which the daemon fills from its start.

        With a buffer on the GPU they never pass through this process's host memory.
        """
        return _cargo.fetch_into(self._handle, at, buffer)

    def rewind(self, position: int) -> int:
        """Goes back to the latest checkpoint at or before `position`, or to 0, and says which."""
        wanted, reached = _checks.size("position", position), ctypes.c_int64()
        self._finish_calls()
        c.recurd_rewind(self._handle, wanted, ctypes.byref(reached))
        return reached.value

    @overload
    def export(
        self, path: None = ..., *, at: int | None = ..., state_v_first: bool = ..., dtype: Any = ...
    ) -> bytes: ...

    @overload
    def export(
        self,
        path: _files.Place,
        *,
        at: int | None = ...,
        state_v_first: bool = ...,
        dtype: Any = ...,
    ) -> None: ...

    def export(
        self,
        path: _files.Place | None = None,
        *,
        at: int | None = None,
        state_v_first: bool = False,
        dtype: Any = None,
    ) -> bytes | None:
        """Writes the sequence, or a checkpoint, as safetensors; without a path, returns the bytes.

        `dtype`, by name or as a dtype, converts the states. By default they keep every bit.
        """
        keep: list[object] = []
        options = c.recurd_export_options(
            at=_cargo.position(at, keep),
            state_v_first=_checks.flag("state_v_first", state_v_first),
            dtype=None if dtype is None else _checks.text("dtype", _arrays.type_name(dtype)),
            stream=self._finish_calls(),
        )
        file, size = Handle(c.recurd_file_free), ctypes.c_size_t()
        c.recurd_export(self._handle, options, file.receiver, ctypes.byref(size))
        data = (ctypes.c_char * size.value).from_address(file.pointer.value or 0)
        if path is None:
            return bytes(data)
        _files.write(path, data)
        return None
