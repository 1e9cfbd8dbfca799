"""Reading and writing one layer of a sequence: its state, its window and its spare bytes."""

from __future__ import annotations

from typing import Any, overload

import numpy as np
import numpy.typing as npt

from recurd import _arrays, _cargo, _checks, _layer
from recurd._arrays import Array, ArrayT
from recurd._errors import InvalidError
from recurd._handles import SequenceHandle
from recurd._library import c


@_checks.signatures
class StateCalls(SequenceHandle):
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
