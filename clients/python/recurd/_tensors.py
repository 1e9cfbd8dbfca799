"""A caller's own pools of states and KV, described to librecurd once for many transfers."""

import itertools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from recurd import _arrays, _checks
from recurd._errors import InvalidError
from recurd._library import Handle, c

Pools = Iterable[_arrays.Array | None]
Slots = int | Iterable[int] | _arrays.Array
Blocks = Iterable[int] | Iterable[Iterable[int]] | _arrays.Array


def _numbers(name: str, given: Any, most_axes: int) -> npt.NDArray[np.int32]:
    try:
        found = np.asarray(given.cpu() if _arrays.is_torch(given) else given)
    except ValueError:
        raise InvalidError(f"{name} must be integers, in lists of one length") from None
    if found.ndim > most_axes or (found.size and found.dtype.kind not in "iu"):
        raise InvalidError(f"{name} is {found.dtype} {list(found.shape)}, but must list integers")
    narrow = np.ascontiguousarray(found, np.int32)
    if not (narrow == found).all():
        raise InvalidError(f"a number in {name} does not fit 32 bits")
    return narrow


def _layout(views: list[_arrays.View]) -> bytes:
    """The types and shapes of a token's rows, such as "16 x bfloat16 [4, 256]"."""
    runs = itertools.groupby(f"{view.dtype} {list(view.shape[2:])}" for view in views)
    return "; ".join(f"{len(list(run))} x {kind}" for kind, run in runs).encode()


@_checks.signatures
class Tensors:
    """From `Model.tensors`. It keeps the arrays alive."""

    def __init__(
        self,
        model: Handle,
        layers: int,
        pools: dict[str, Pools | None],
        state_v_first: bool,
        page_tokens: int | None,
    ) -> None:
        self._model = model
        self._views: list[_arrays.View] = []
        args = c.recurd_tensor_set_args(
            state_v_first=_checks.flag("state_v_first", state_v_first),
            page_tokens=0
            if page_tokens is None
            else _checks.integer("page_tokens", page_tokens, 1),
        )
        for name, given in pools.items():
            arrays = [] if given is None else _checks.items(name, given, "a list of arrays")
            first = len(self._views)
            if name != "pages" and arrays and len(arrays) != layers:
                raise InvalidError(f"{name} has {len(arrays)} entries, but the model has {layers}")
            if arrays:
                structs = [self._describe(name, index, each) for index, each in enumerate(arrays)]
                setattr(args, name, (c.recurd_view * len(structs))(*structs))
            if name == "pages":
                args.page_count, args.layout = len(arrays), _layout(self._views[first:])

        devices = sorted({view.device for view in self._views}) or ["cpu"]
        if len(devices) > 1:
            raise InvalidError(f"the tensors lie on {' and '.join(devices)}, but must share one")
        self.device = devices[0]
        """The CPU, or "cuda:N"."""
        args.device = self.device.encode()
        self._read_only = any(view.read_only for view in self._views)
        self._handle = Handle(c.recurd_tensor_set_release)
        c.recurd_tensor_set_create(model, args, self._handle.receiver)

    def _describe(self, kind: str, index: int, array: Any) -> Any:
        name = f"{kind}[{index}]"
        if array is None and kind != "pages":
            return c.recurd_view()
        view = _arrays.view(name, array.detach() if _arrays.is_torch(array) else array)
        if kind in ("states", "windows") and view.dtype not in _arrays.DTYPES:
            raise InvalidError(f"{name} is {view.dtype}, but must be float32, float16 or bfloat16")
        if len(view.shape) > c.RECURD_VIEW_MAX_RANK:
            raise InvalidError(
                f"{name} has {len(view.shape)} axes, but can have {c.RECURD_VIEW_MAX_RANK}"
            )
        if isinstance(array, np.ndarray) and (array.dtype.hasobject or not array.flags.aligned):
            raise InvalidError(f"{name} holds objects, or is not aligned to its elements")
        self._views.append(view)
        return c.recurd_view(
            data=view.address,
            dtype=_arrays.DTYPES.get(view.dtype, 0),
            element_bytes=view.item_bytes,
            rank=len(view.shape),
            shape=view.shape,
            strides=view.strides or _arrays.dense_strides(view.shape),
        )

    def __repr__(self) -> str:
        return f"<recurd.Tensors of {len(self._views)} arrays on {self.device}>"

    def prepare(self) -> None:
        """Makes now the connections and buffers that the first put and the first fetch would."""
        c.recurd_prepare_transfers(self._model, self._handle)

    def _snapshot_room(self) -> tuple[Any, int]:
        """PyTorch's allocator gives a GPU's memory without waiting for the device."""
        nbytes = c.recurd_snapshot_bytes(self._handle)
        if self.device == "cpu":
            room = np.empty(nbytes, np.uint8)
            return room, room.ctypes.data
        if (torch := sys.modules.get("torch")) is None:
            raise InvalidError("a snapshot on a GPU takes its memory from PyTorch; import it first")
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return tensor, tensor.data_ptr()


def check(name: str, tensors: object) -> Tensors:
    if not isinstance(tensors, Tensors):
        raise _checks.wrong_type(name, tensors, "what Model.tensors() returns")
    return tensors


def source(tensors: Tensors, slots: Slots, blocks: Blocks | None, keep: list[object]) -> Any:
    """A selection to read from. Adds to `keep` what the struct points to."""
    selection = c.recurd_selection(
        tensors=check("tensors", tensors)._handle.pointer,
        stream=_arrays.current_stream(tensors.device),
    )
    numbers = _numbers("slots", slots, 1)
    if not numbers.size:
        raise InvalidError("slots is empty, but must have one slot, or one for each layer")
    selection.slots, selection.slot_count = numbers.ctypes.data, numbers.size
    keep += [tensors, numbers]
    if blocks is not None:
        table = np.atleast_2d(_numbers("blocks", blocks, 2))
        selection.blocks = table.ctypes.data
        selection.block_lists, selection.block_count = table.shape
        keep.append(table)
    return selection


def destination(
    tensors: Tensors, slots: Slots, blocks: Blocks | None, start: int, keep: list[object]
) -> Any:
    """Likewise one to write to, from the token `start` on."""
    selection = source(tensors, slots, blocks, keep)
    if tensors._read_only:
        raise InvalidError("one of the tensors is read-only")
    selection.start = _checks.size("start", start)
    return selection
