"""A handle to a sequence. Dropping one never deletes anything in the daemon."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import numpy.typing as npt

from recurd import _arrays, _cargo, _checks, _files, _layer, _records, _tensors
from recurd._advance import Call
from recurd._arrays import Array, ArrayT
from recurd._buffer import Buffer
from recurd._cargo import Attachments, Context, Framework, Tokens
from recurd._errors import InvalidError
from recurd._library import Handle, c, decode
from recurd._tensors import Blocks, Tensors

if TYPE_CHECKING:
    from recurd._model import Model

Durability = Literal["disk", "store"]
Tier = Literal["host", "disk"]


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
class Sequence:
    """From `Model.open`, `Model.lookup`, `Model.import_state` or `Sequence.fork`."""

    def __init__(self, model: Model, id: str, handle: Handle) -> None:
        self.model = model
        self.id = id
        self._handle = handle
        self._leased_on = "cpu"  # the device whose current stream a checkpoint must wait for

    def __repr__(self) -> str:
        return f"<recurd.Sequence {self.id!r} of model {self.model.name!r}>"

    @property
    def positions(self) -> tuple[int, ...]:
        """The tokens that each layer had taken in when this handle last heard from the daemon."""
        self.model.client._abandoned.collect()
        layers = range(len(self.model.layers))
        positions = tuple(c.recurd_position(self._handle, layer) for layer in layers)
        if positions[0] < 0:
            self.refresh()  # which raises the cause
        return positions

    @property
    def position(self) -> int:
        """The position of the layer that is furthest behind."""
        return min(self.positions)

    @property
    def drafted(self) -> int:
        """The most tokens that wait for a `commit` in any layer."""
        self.model.client._abandoned.collect()
        layers = range(len(self.model.layers))
        return max(int(c.recurd_drafted(self._handle, layer)) for layer in layers)

    @property
    def found_in(self) -> str | None:
        """The tier that held its state when it was opened, looked up or refreshed, if any did."""
        return decode(c.recurd_sequence_tier(self._handle)) or None

    def refresh(self) -> None:
        """Learns where the sequence is, once the requests that the daemon has accepted are done."""
        self.model.client._abandoned.collect(wait=True)
        c.recurd_refresh(self._handle)

    def advance(self, layer: int, **keywords: Any) -> Any:
        """Advances one layer by tensors of [T, H, D], and returns the output.

        The keywords are those of `Model.advance`.
        """
        return self.model.advance(layer, [self], **keywords)

    def submit(self, layer: int, **keywords: Any) -> Call[Any]:
        """Like `advance`, but returns once the request has been sent."""
        return self.model.submit(layer, [self], **keywords)

    @overload
    def get_state(self, layer: int, *, state_v_first: bool = ...) -> npt.NDArray[np.float32]: ...

    @overload
    def get_state(self, layer: int, *, state_v_first: bool = ..., like: ArrayT) -> ArrayT: ...

    def get_state(self, layer: int, *, state_v_first: bool = False, like: Any = None) -> Any:
        """A float32 copy of a layer's state: [Hv, K, V], or [Hv, V, K] with `state_v_first`.

        It is a NumPy array, or else the same kind of array as `like`, on the same device.
        """
        if like is not None and not hasattr(like, "__dlpack__"):
            raise _checks.wrong_type("like", like, "an array")
        index = self.model._check_layer(layer)
        v_first = c.RECURD_STATE_V_FIRST * _checks.flag("state_v_first", state_v_first)
        shape = self.model.layers[index]
        sides = (shape.value_dim, shape.key_dim) if v_first else (shape.key_dim, shape.value_dim)
        state = self._get(index, v_first, (shape.value_heads, *sides))
        return state if like is None else _arrays.like(like, state)

    def _get(self, index: int, flags: int, shape: tuple[int, ...]) -> npt.NDArray[np.float32]:
        part = np.empty(shape, np.float32)
        c.recurd_get_state(self._handle, index, flags, part.ctypes.data, part.size)
        return part

    def set_state(
        self, layer: int, state: Array, *, state_v_first: bool = False, position: int | None = None
    ) -> None:
        """Replaces a layer's state, and its position if one is given."""
        index = self.model._check_layer(layer)
        v_first = c.RECURD_STATE_V_FIRST * _checks.flag("state_v_first", state_v_first)
        at = -1 if position is None else _checks.size("position", position)
        self._set(index, v_first, "state", state, at)

    def _set(self, index: int, flags: int, name: str, part: Any, position: int = -1) -> None:
        view = _layer.stored(name, part)
        self.model.client._abandoned.collect(wait=True)
        c.recurd_set_state(self._handle, index, flags, view.tensor(name), position)

    def get_window(self, layer: int) -> npt.NDArray[np.float32]:
        """The latest inputs of a layer's convolution, oldest first: [conv_width - 1, channels]."""
        index = self.model._check_layer(layer)
        shape = self.model.layers[index]
        keys, values = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        channels = keys + max(shape.num_householder, 1) * (keys + values)
        return self._get(index, c.RECURD_STATE_WINDOW, (max(shape.conv_width - 1, 0), channels))

    def set_window(self, layer: int, window: Array) -> None:
        self._set(self.model._check_layer(layer), c.RECURD_STATE_WINDOW, "window", window)

    def get_spare(self, layer: int) -> bytes:
        """A layer's spare bytes: the `spare` row of the last token that it took."""
        index = self.model._check_layer(layer)
        return self._get(
            index, c.RECURD_STATE_SPARE, (self.model.layers[index].spare_bytes // 4,)
        ).tobytes()

    def set_spare(self, layer: int, spare: Array | bytes | bytearray | memoryview) -> None:
        """Takes bytes, or those of an array of any type."""
        index, data = self.model._check_layer(layer), _cargo.raw_bytes("spare", spare)
        wanted = self.model.layers[index].spare_bytes
        if len(data) != wanted or not data:
            raise InvalidError(f"spare has {len(data)} bytes, but layer {index} has {wanted}")
        self._set(index, c.RECURD_STATE_SPARE, "spare", np.frombuffer(data, np.float32))

    def commit(self, count: int) -> None:
        """Keeps the first `count` tokens of each layer's draft, and drops the rest."""
        self.model.commit([self], [_checks.integer("count", count)])

    def _finish_calls(self) -> int:
        """Waits for abandoned advances. Returns the stream on which a lease's kernels run."""
        self.model.client._abandoned.collect(wait=True)
        return _arrays.current_stream(self._leased_on)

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

    def read_pages(
        self,
        tensors: Tensors,
        at: int | None = None,
        *,
        start: int = 0,
        end: int | None = None,
        blocks: Blocks | None = None,
    ) -> None:
        """Writes what its pages hold for the tokens from `start` to `end` into the tensors."""
        keep: list[object] = []
        selection = _tensors.destination(tensors, 0, blocks, start, keep)
        if end is not None and _checks.size("end", end) == start:
            return
        selection.end = 0 if end is None else _checks.integer("end", end, 1, _checks.INT64_MAX)
        c.recurd_read_pages(self._handle, -1 if at is None else _checks.size("at", at), selection)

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

    def fork(self, id: str, *, at: int | None = None, temporary: bool = False) -> Sequence:
        """Creates a branch from where the sequence is, or from its checkpoint `at` a position.

        `temporary` is as for `Model.open`.
        """
        keep: list[object] = []
        name, handle = _checks.text("id", id), Handle(c.recurd_sequence_release)
        options = c.recurd_fork_options(at=_cargo.position(at, keep), stream=self._finish_calls())
        options.temporary = _checks.flag("temporary", temporary)
        c.recurd_fork(self._handle, name, options, handle.receiver)
        return Sequence(self.model, id, handle)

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

    def pin(self) -> None:
        """Keeps the sequence on the device."""
        c.recurd_pin(self._handle, True)

    def unpin(self) -> None:
        c.recurd_pin(self._handle, False)

    def prefetch(self, *, wait: bool = False) -> None:
        """Starts to bring the sequence to the device, ahead of its next advance."""
        self.model.client.prefetch([self.id], wait=wait)

    def offload(self, tier: Tier = "host") -> None:
        """Moves the sequence down now, rather than when its room is needed."""
        c.recurd_offload(self._handle, _checks.text("tier", tier))

    def delete(self) -> None:
        """Deletes the sequence in the daemon."""
        self.model.client.delete(self.id)
