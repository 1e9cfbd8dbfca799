"""One call of <recurd/ops.h> on PyTorch's current stream and memory.

A model makes the same call in every layer, for every token. So all that follows from the tensors'
layouts is checked once and kept as a `Template`, and a call only fills in the addresses.
"""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from recurd import _arrays
from recurd._errors import InvalidError, UnsupportedError
from recurd._library import c

ALIGNMENT = 16
WORKSPACE_ALIGNMENT = 256  # more than PyTorch gives on the CPU
_PLAIN = (Tensor, torch.nn.Parameter)

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]
"""A tensor's shape, strides, type and device, and its address modulo ALIGNMENT, on which the
choice of a kernel depends."""


def screen(
    names: Sequence[str], tensors: Sequence[object], *, differentiable: bool = False
) -> bool:
    """Refuses what is not a tensor, or needs a gradient that the call does not have.

    Says whether to skip the dispatcher, which costs more than a decode step's kernel but is how
    autograd, tracers and tensor subclasses see a call.
    """
    direct, gradients = True, torch.is_grad_enabled()
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise InvalidError(f"{name} is of type {type(tensor).__name__}, but must be a tensor")
        needs_gradient = gradients and tensor.requires_grad
        if needs_gradient and not differentiable:
            raise UnsupportedError(
                f"{name} requires a gradient, but a call on a pool computes none; use "
                "torch.no_grad() or detach()"
            )
        if needs_gradient or type(tensor) not in _PLAIN or tensor.is_meta:
            direct = False
    return direct and not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def layouts_of(inputs: Sequence[Tensor | None]) -> tuple[Layout | None, ...]:
    try:
        layouts = [
            None
            if t is None
            else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT)
            for t in inputs
        ]
    except RuntimeError as error:
        raise InvalidError(f"a tensor is not an ordinary strided tensor: {error}") from None
    return tuple(layouts)


def check_device(name: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise InvalidError(f"{name} is on {device}, but must be on the CPU or a CUDA GPU")


def current_stream(device: torch.device) -> int:
    return 0 if device.type == "cpu" else int(torch._C._cuda_getCurrentRawStream(device.index))


class Template:
    """librecurd's arguments for a call, complete but for the addresses."""

    def __init__(
        self, views: Mapping[str, _arrays.View], options: Iterable[tuple[str, float]], **fields: Any
    ) -> None:
        tensors = [view.tensor(name) for name, view in views.items()]
        listed = [c.recurd_option(name.encode(), value) for name, value in options]
        self._inputs = (c.recurd_tensor * len(tensors))(*tensors)
        self._args = c.recurd_ops_args(
            input_count=len(tensors),
            options=(c.recurd_option * len(listed))(*listed),
            option_count=len(listed),
            **fields,
        )
        self._workspace_bytes: int | None = None

    def fill(self, inputs: Iterable[Tensor], stream: int) -> Any:
        """A copy of the arguments that points to these inputs, which are in the views' order."""
        args = c.recurd_ops_args.from_buffer_copy(self._args)
        tensors = type(self._inputs).from_buffer_copy(self._inputs)
        for i, each in enumerate(inputs):
            tensors[i].data = each.data_ptr()
        args.inputs, args.stream = tensors, stream
        return args

    def advance(self, args: Any, like: Tensor) -> None:
        """Queues the kernels, with a workspace on the device of `like` if they need one."""
        if self._workspace_bytes is None:
            size = ctypes.c_size_t()
            c.recurd_ops_workspace_bytes(args, ctypes.byref(size))
            self._workspace_bytes = size.value
        if self._workspace_bytes:
            workspace = like.new_empty(self._workspace_bytes, dtype=torch.uint8)
            args.workspace, args.workspace_bytes = workspace.data_ptr(), self._workspace_bytes
        c.recurd_ops_advance(args)

    def backward(self, args: Any, gradients: Sequence[Tensor], **fields: int | None) -> None:
        """Queues the backward pass of `args`. `gradients` receive those of its inputs."""
        addresses = (ctypes.c_void_p * len(gradients))(*(each.data_ptr() for each in gradients))
        call = c.recurd_backward_args(
            forward=ctypes.pointer(args), input_gradients=ctypes.addressof(addresses), **fields
        )
        size = ctypes.c_size_t()
        c.recurd_ops_backward_workspace_bytes(call, ctypes.byref(size))
        workspace = gradients[0].new_empty(size.value + WORKSPACE_ALIGNMENT, dtype=torch.uint8)
        args.workspace = workspace.data_ptr() + -workspace.data_ptr() % WORKSPACE_ALIGNMENT
        args.workspace_bytes = size.value
        c.recurd_ops_backward(call)
