"""What follows from a call's shapes, strides and options. It is checked once and then remembered,
because a model makes the same call in every layer, for every token."""

import ctypes
import functools
import math
from typing import NamedTuple

import torch

from recurd import _arrays
from recurd._descriptors import OPERANDS, PARAMETERS
from recurd._errors import InvalidError
from recurd._library import c

ALIGNMENT = 16

Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]
"""A tensor's shape, strides, type and device, and its address modulo ALIGNMENT, on which the
choice of a kernel depends."""


class Settings(NamedTuple):
    """All of a call but its tensors."""

    op: str
    names: tuple[str, ...]  # of the inputs, beginning with the query, the key and the value
    options: tuple[tuple[str, float], ...]
    recurrent: bool
    auto_cp: bool
    state_v_first: bool
    output_final_state: bool
    output_h: bool


class Plan:
    """librecurd's arguments for a call, complete but for the addresses."""

    def __init__(
        self,
        settings: Settings,
        layouts: tuple[Layout | None, ...],
        sequences: int | None,
        bounds: tuple[int, int],
    ) -> None:
        given = {name: each for name, each in zip(settings.names, layouts, strict=True) if each}
        self.lead = settings.names[0]
        q, v = given[self.lead], given[settings.names[2]]
        check_ranks(settings, q[0], v[0])
        self.batch, self.length, _, key_dim = q[0]
        self.device = q[3]
        if self.device.type not in ("cpu", "cuda"):
            raise InvalidError(
                f"{self.lead} is on {self.device}, but must be on the CPU or a CUDA GPU"
            )
        if sequences is not None and self.batch != 1:
            raise InvalidError(f"with cu_seqlens the batch size must be 1, but it is {self.batch}")
        self.sequences = self.batch if sequences is None else sequences
        self.output_shape = (self.batch, self.length, *v[0][2:])
        self.state_shape = (self.sequences, self.output_shape[2], key_dim, self.output_shape[3])

        steps = int(dict(settings.options).get("num_householder", 1))
        if steps < 1:
            raise InvalidError(f"num_householder is {steps}, but must be at least 1")
        views = {
            name: self._flatten(name, layout, steps if OPERANDS[settings.op][name].per_step else 1)
            for name, layout in given.items()
        }
        self.needs_copy = {name for name, view in views.items() if view.token_stride is None}
        if not self.needs_copy:
            bounds = (self.length, self.length) if sequences is None else bounds
            self._prepare(settings, views, bounds)

    def _flatten(self, name: str, layout: Layout, rows: int) -> _arrays.View:
        """Folds the batch into the tokens, each of which has so many rows."""
        size, strides, dtype, device, _ = layout
        shape, foldable = tuple(size), True
        if device != self.device:
            raise InvalidError(f"{name} is on {device}, but {self.lead} is on {self.device}")
        if name not in PARAMETERS:
            length = self.length * rows
            if shape[:2] != (self.batch, length):
                raise InvalidError(
                    f"{name} has the shape {list(shape)}, but must begin like {self.lead}, with "
                    f"the batch size {self.batch} and the length {self.length}"
                    + f" times num_householder, {rows}"
                    * (rows > 1)
                )
            foldable = min(shape[:2]) <= 1 or strides[0] == length * strides[1]
            strides = (strides[0 if length == 1 else 1], *strides[2:])
            shape = (self.batch * length, *shape[2:])
        view = _arrays.View(None, 0, str(device), _arrays.torch_name(dtype), shape, strides)
        if not foldable or (view.token_stride and (rows > 1 or name in PARAMETERS)):
            view.token_stride = None
        return view

    def _prepare(
        self, settings: Settings, views: dict[str, _arrays.View], bounds: tuple[int, int]
    ) -> None:
        self.inputs = (c.recurd_tensor * len(views))(
            *(view.tensor(name) for name, view in views.items())
        )
        self._options = (c.recurd_option * len(settings.options))(
            *(c.recurd_option(name.encode(), value) for name, value in settings.options)
        )
        self.args = c.recurd_ops_args(
            op=settings.op.encode(),
            device=str(self.device).encode(),
            inputs=self.inputs,
            input_count=len(self.inputs),
            options=self._options,
            option_count=len(self._options),
            sequence_count=self.sequences,
            shortest=bounds[0],
            longest=bounds[1],
            output_bytes=math.prod(self.output_shape) * _arrays.ITEM_BYTES[views[self.lead].dtype],
            kernel=b"recurrent" if settings.recurrent and self.device.type == "cuda" else None,
            context_parallel=None if settings.auto_cp else b"off",
        )
        self._workspace_bytes: int | None = None

    def workspace_bytes(self, args: ctypes.Structure) -> int:
        """Asks librecurd the first time, which also checks the inputs that `args` points to."""
        if self._workspace_bytes is None:
            size = ctypes.c_size_t()
            c.recurd_ops_workspace_bytes(args, ctypes.byref(size))
            self._workspace_bytes = size.value
        return self._workspace_bytes


def check_ranks(settings: Settings, q: torch.Size, v: torch.Size) -> None:
    for name, shape in ((settings.names[0], q), (settings.names[2], v)):
        if len(shape) != 4:
            raise InvalidError(f"{name} has the shape {list(shape)}, but must be [B, T, H, D]")


find = functools.lru_cache(maxsize=1024)(Plan)
