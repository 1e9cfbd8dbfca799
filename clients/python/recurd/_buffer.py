"""Memory that the daemon allocates and this process maps, handed out as arrays."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import numpy.typing as npt

from recurd import _arrays, _checks
from recurd._errors import InvalidError
from recurd._handles import ClientHandle
from recurd._library import Handle, c, decode

if TYPE_CHECKING:
    import torch

Memory = Literal["host", "device"]
Shape = int | Iterable[int]

_MEMORIES = {"host": c.RECURD_MEMORY_HOST, "device": c.RECURD_MEMORY_DEVICE}
_ALIGNMENT = 256


def _free(pointer: ctypes.c_void_p) -> None:
    """Kernels that were queued on the buffer's tensors must not find it unmapped."""
    _arrays.synchronize(decode(c.recurd_buffer_device(pointer)))
    c.recurd_buffer_free(pointer)


class _Bytes:
    """A buffer, described for NumPy or PyTorch. Their arrays hold on to this."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        data = (buffer._address, False)
        interface = {"shape": (buffer.nbytes,), "typestr": "|u1", "data": data, "strides": None}
        if buffer.device == "cpu":
            self.__array_interface__ = {**interface, "version": 3}
        else:
            self.__cuda_array_interface__ = {**interface, "version": 2}


@_checks.signatures
class Buffer:
    """From `Client.buffer`. It is freed when neither it nor any of its arrays is left."""

    def __init__(self, client: ClientHandle, nbytes: int, memory: Memory) -> None:
        self.client = client
        self.nbytes = _checks.integer("nbytes", nbytes, 1, _checks.INT64_MAX)
        self._handle = Handle(_free)
        kind = _checks.choice("memory", memory, _MEMORIES)
        receiver = self._handle.receiver
        c.recurd_buffer_create(client._handle, kind, self.nbytes, receiver)
        self.device = decode(c.recurd_buffer_device(self._handle))
        """The CPU, or "cuda:N" as this process numbers its GPUs."""
        self._address: int = c.recurd_buffer_data(self._handle)
        self._taken = 0

    def __repr__(self) -> str:
        return f"<recurd.Buffer of {self.nbytes} bytes on {self.device}>"

    @overload
    def take(
        self, shape: Shape, dtype: torch.dtype, *, offset: int | None = ...
    ) -> torch.Tensor: ...

    @overload
    def take(
        self, shape: Shape, dtype: npt.DTypeLike, *, offset: int | None = ...
    ) -> npt.NDArray[Any]: ...

    def take(self, shape: Shape, dtype: Any, *, offset: int | None = None) -> Any:
        """An array in the buffer: a tensor if `dtype` is PyTorch's, and otherwise NumPy's.

        It starts `offset` bytes in, or else at the next multiple of 256 after those taken so far.
        """
        sides = shape if isinstance(shape, Iterable) else [shape]
        sizes = [_checks.integer("a length in shape", side) for side in sides]
        for_torch = "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype)
        dtype = dtype if for_torch else self._numpy_dtype(dtype)
        nbytes = math.prod(sizes) * dtype.itemsize
        start = self._place(nbytes, dtype.itemsize, offset)
        whole = self._tensor if for_torch else self._array
        return whole()[start : start + nbytes].view(dtype).reshape(sizes)

    def _numpy_dtype(self, dtype: Any) -> np.dtype[Any]:
        if self.device != "cpu":
            raise InvalidError(f"NumPy cannot reach a buffer on {self.device}; give a torch dtype")
        try:
            found: np.dtype[Any] = np.dtype(dtype)
        except TypeError as error:
            raise InvalidError(f"dtype is neither NumPy's nor PyTorch's: {error}") from None
        if found.hasobject or found.itemsize == 0:
            raise InvalidError(f"a buffer cannot hold elements of type {found}")
        return found

    def _place(self, nbytes: int, item_bytes: int, offset: int | None) -> int:
        if offset is None:
            offset = -(-self._taken // _ALIGNMENT) * _ALIGNMENT
        start = _checks.size("offset", offset)
        if start % item_bytes:
            raise InvalidError(f"offset is {start}, but must be a multiple of {item_bytes}")
        if start + nbytes > self.nbytes:
            raise InvalidError(
                f"{nbytes} bytes from offset {start} do not fit a buffer of {self.nbytes}"
            )
        self._taken = max(self._taken, start + nbytes)
        return start

    def _array(self) -> Any:
        return np.asarray(_Bytes(self))

    def _tensor(self) -> Any:
        torch = sys.modules["torch"]
        if self.device == "cpu":
            return torch.from_numpy(self._array())
        tensor = torch.as_tensor(_Bytes(self), device=self.device)
        assert tensor.data_ptr() == self._address, "PyTorch copied the buffer"
        return tensor
