"""Handles to a model and to its sequences. Dropping one never deletes anything in the daemon."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import numpy.typing as npt

from recurd import _advance, _arrays, _checks, _layer, _structs
from recurd._advance import Advance, Call
from recurd._arrays import Array, ArrayT
from recurd._attachment import Attachment
from recurd._errors import InvalidError
from recurd._layer import Layer
from recurd._library import Handle, check, decode, librecurd

if TYPE_CHECKING:
    from recurd._client import Client

OpenMode = Literal["any", "existing", "new"]

_OPEN_FLAGS = {"any": 0, "existing": 1, "new": 2}


@_checks.signatures
class Model:
    """From `Client.define` or `Client.model`."""

    def __init__(self, client: Client, handle: Handle) -> None:
        self.client = client
        self._handle = handle
        self.name = decode(librecurd.recurd_model_name(handle))
        self.revision = decode(librecurd.recurd_model_revision(handle))
        self.deterministic = bool(librecurd.recurd_model_deterministic(handle))
        self.layers = tuple(map(self._describe, range(librecurd.recurd_model_layer_count(handle))))

    def _describe(self, index: int) -> Layer:
        struct = _structs.sized(_structs.Layer)
        check(librecurd.recurd_model_layer(self._handle, index, ctypes.byref(struct)))
        return _layer.from_struct(struct)

    def __repr__(self) -> str:
        return f"<recurd.Model {self.name!r} of {len(self.layers)} layers>"

    def open(self, id: str, *, mode: OpenMode = "any") -> Sequence:
        """Creates the sequence with a zero state, or resumes it. `mode` can rule out either."""
        handle = Handle(librecurd.recurd_sequence_release)
        flags = _checks.choice("mode", mode, _OPEN_FLAGS)
        check(librecurd.recurd_open(self._handle, _checks.text("id", id), flags, handle.receiver))
        return Sequence(self, id, handle)

    def advance(
        self,
        layer: int,
        sequences: Iterable[Sequence | None],
        **keywords: Any,
    ) -> Any:
        """Advances one layer of the sequences by their packed tokens, and returns the output.

        The operator's tensors and options are keywords. So are `cu_seqlens`, `path`, `out`,
        `kernel` and `context_parallel`. None among the sequences is padding.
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

        The workspace serves context parallelism. By default there is enough for any advance.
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


@_checks.signatures
class Sequence:
    """From `Model.open`."""

    def __init__(self, model: Model, id: str, handle: Handle) -> None:
        self.model = model
        self.id = id
        self._handle = handle

    def __repr__(self) -> str:
        return f"<recurd.Sequence {self.id!r} of model {self.model.name!r}>"

    @property
    def positions(self) -> tuple[int, ...]:
        """The tokens that each layer had taken in when this handle last heard from the daemon."""
        self.model.client._abandoned.collect()
        layers = range(len(self.model.layers))
        positions = tuple(librecurd.recurd_position(self._handle, layer) for layer in layers)
        if positions[0] < 0:
            self.refresh()  # which raises the cause
        return positions

    @property
    def position(self) -> int:
        """The position of the layer that is furthest behind."""
        return min(self.positions)

    def refresh(self) -> None:
        """Learns where the sequence is, once the requests that the daemon has accepted are done."""
        self.model.client._abandoned.collect(wait=True)
        check(librecurd.recurd_refresh(self._handle))

    def advance(self, layer: int, **keywords: Any) -> Any:
        """Advances one layer by tensors of [T, H, D], and returns the output.

        The keywords are those of `Model.advance`.
        """
        call = _advance.one(self._prepare(layer, keywords))
        return call._run()

    def submit(self, layer: int, **keywords: Any) -> Call[Any]:
        """Like `advance`, but returns once the request has been sent."""
        return _advance.one(self._prepare(layer, keywords))._send()

    def _prepare(self, layer: int, keywords: dict[str, Any]) -> Advance:
        return Advance(self.model, layer, [self], **keywords)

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
        index, v_first = (
            self.model._check_layer(layer),
            _checks.flag("state_v_first", state_v_first),
        )
        shape = self.model.layers[index]
        sides = (shape.value_dim, shape.key_dim) if v_first else (shape.key_dim, shape.value_dim)
        state = np.empty((shape.value_heads, *sides), np.float32)
        check(
            librecurd.recurd_get_state(self._handle, index, v_first, state.ctypes.data, state.size)
        )
        return state if like is None else _arrays.like(like, state)

    def set_state(
        self, layer: int, state: Array, *, state_v_first: bool = False, position: int | None = None
    ) -> None:
        """Replaces a layer's state, and its position if one is given."""
        index, v_first = (
            self.model._check_layer(layer),
            _checks.flag("state_v_first", state_v_first),
        )
        at = -1 if position is None else _checks.integer("position", position, 0, _checks.INT64_MAX)
        view = _layer.stored("state", state)
        tensor = view.tensor("state")
        self.model.client._abandoned.collect(wait=True)
        check(librecurd.recurd_set_state(self._handle, index, v_first, ctypes.byref(tensor), at))

    def delete(self) -> None:
        """Deletes the sequence in the daemon."""
        self.model.client.delete(self.id)
