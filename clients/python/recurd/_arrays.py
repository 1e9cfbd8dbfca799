"""NumPy arrays, PyTorch tensors and other DLPack arrays, as librecurd takes them and gives back.

PyTorch is never imported here: whoever passes a tensor has imported it already.
"""

import functools
import math
import re
import sys
from typing import Any, Protocol, TypeVar

import numpy as np

from recurd import _checks, _dlpack
from recurd._errors import InvalidError, UnsupportedError
from recurd._library import c

DTYPES = {"float32": c.RECURD_F32, "float16": c.RECURD_F16, "bfloat16": c.RECURD_BF16}
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "int64": 8}


class Array(Protocol):
    """A NumPy array, a PyTorch tensor, or anything else with DLPack."""

    def __dlpack_device__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)


class View:
    """Where an array's elements are. `owner` keeps them there; strides count elements."""

    __slots__ = (
        "address",
        "device",
        "dtype",
        "owner",
        "read_only",
        "shape",
        "strides",
        "token_stride",
    )

    def __init__(
        self,
        owner: object,
        address: int,
        device: str,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
    ) -> None:
        self.owner = owner
        self.address = address
        self.device = device
        self.dtype = dtype
        self.shape = shape
        self.strides = strides  # None if it is dense
        self.read_only = False
        self.token_stride = 0 if strides is None else token_stride(shape, strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def item_bytes(self) -> int:
        """A DLPack array's owner has no size of its own, but its type's name has the bits."""
        if hasattr(self.owner, "itemsize"):
            return int(self.owner.itemsize)
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) // 8 if bits else 1

    def tensor(self, name: str) -> Any:
        dtype = DTYPES.get(self.dtype)
        if dtype is None:
            raise InvalidError(f"{name} is {self.dtype}, but must be float32, float16 or bfloat16")
        rank = len(self.shape)
        if not 1 <= rank <= c.RECURD_MAX_RANK:
            raise InvalidError(f"{name} has {rank} axes, but a tensor has 1 to {c.RECURD_MAX_RANK}")
        return c.recurd_tensor(
            _name(name), dtype, rank, self.shape, self.address, self.token_stride
        )


@functools.lru_cache(maxsize=256)
def _name(name: str) -> bytes:
    return _checks.text("a tensor's name", name)


@functools.lru_cache(maxsize=256)
def token_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """0 if the array is dense, the first stride if only its rows are, and otherwise None."""
    if not shape or 0 in shape:
        return 0
    row = 1
    for length, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        if length > 1 and stride != row:
            return None
        row *= length
    if shape[0] == 1 or strides[0] == row:
        return 0
    return strides[0] if strides[0] > row and len(shape) > 1 else None


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.cache
def torch_name(dtype_or_device: object) -> str:
    return str(dtype_or_device).removeprefix("torch.")


def type_name(dtype: object) -> str:
    """The name of a NumPy or PyTorch type. A name stays as it is."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _view_torch(name: str, tensor: Any) -> View:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise UnsupportedError(
            f"{name} requires a gradient, but the daemon computes none; use torch.no_grad() or "
            "detach()"
        )
    try:
        address, shape = tensor.data_ptr(), tuple(tensor.shape)
        strides = None if tensor.is_contiguous() else tensor.stride()
    except RuntimeError as error:
        raise InvalidError(f"{name} is not an ordinary strided tensor: {error}") from None
    if not address and 0 not in shape and not tensor.is_meta:
        raise InvalidError(f"{name} is a {type(tensor).__name__} with no memory of its own")
    device, dtype = torch_name(tensor.device), torch_name(tensor.dtype)
    return View(tensor, address, device, dtype, shape, strides)


def _view_numpy(array: np.ndarray[Any, Any]) -> View:
    flags, item = array.flags, array.itemsize or 1
    strides = None if flags.c_contiguous else tuple(stride // item for stride in array.strides)
    view = View(array, array.ctypes.data, "cpu", _numpy_name(array.dtype), array.shape, strides)
    view.read_only = not flags.writeable
    if not flags.aligned:
        view.token_stride = None
    return view


def _view_dlpack(name: str, array: Any) -> View:
    device = _dlpack.device(array)
    stream = current_stream(device) or _dlpack.DEFAULT_STREAM if device.startswith("cuda") else None
    try:
        capsule, tensor, read_only = _dlpack.borrow(array, stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidError(f"{name} cannot be read through DLPack: {error}") from None
    address = (tensor.data or 0) + tensor.byte_offset
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    view = View(capsule, address, device, tensor.dtype(), shape, strides)
    view.read_only = read_only
    return view


def view(name: str, array: Any) -> View:
    """The array where it lies."""
    if is_torch(array):
        return _view_torch(name, array)
    if isinstance(array, np.ndarray):
        return _view_numpy(array)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return _view_dlpack(name, array)
    raise _checks.wrong_type(name, array, "a NumPy array, a PyTorch tensor or a DLPack array")


def native(name: str, array: Any) -> Any:
    """Another library's array as one that can be copied here."""
    if is_torch(array) or isinstance(array, np.ndarray):
        return array
    try:
        return sys.modules.get("torch", np).from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InvalidError(f"{name} needs a copy, which cannot be made: {error}") from None


def dense_copy(name: str, array: Any, *, on_host: bool) -> View:
    array = native(name, array)
    if isinstance(array, np.ndarray):
        return view(name, np.array(array, order="C"))
    return view(name, (array.cpu() if on_host else array).contiguous())


def dense_on_host(name: str, array: Any, given: View) -> View:
    """What a message needs. It is `given` itself where that will do."""
    if given.device != "cpu" and not given.device.startswith("cuda"):
        raise InvalidError(f"{name} is on {given.device}, but must be on the CPU or a CUDA GPU")
    if given.device == "cpu" and given.token_stride == 0:
        return given
    return dense_copy(name, array, on_host=True)


def empty(model: Any, shape: tuple[int, ...], *, on_host: bool) -> Any:
    """A NumPy array or a tensor with the element type of `model`, and else on its device."""
    model = native("the output", model)
    if isinstance(model, np.ndarray):
        return np.empty(shape, model.dtype)
    return model.new_empty(shape, device="cpu") if on_host else model.new_empty(shape)


def like(model: Any, array: Any) -> Any:
    """`array`, a NumPy array or a tensor, as the kind of array that `model` is, on its device."""
    if isinstance(model, np.ndarray):
        return array
    if is_torch(model):
        return sys.modules["torch"].as_tensor(array, device=model.device)
    device = _dlpack.device(model)
    if device != "cpu" and "torch" in sys.modules:
        array = sys.modules["torch"].as_tensor(array, device=device)
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(array)
    return array


def current_stream(device: str) -> int:
    """PyTorch's current stream on a GPU. It is 0, the default, on the CPU or without PyTorch."""
    torch = sys.modules.get("torch")
    if device == "cpu" or torch is None or not torch.cuda.is_initialized():
        return 0
    return int(torch._C._cuda_getCurrentRawStream(int(device.removeprefix("cuda:"))))


def synchronize(device: str) -> None:
    """Waits for all of this process's work on a GPU that PyTorch is using."""
    torch = sys.modules.get("torch")
    if device != "cpu" and torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)
