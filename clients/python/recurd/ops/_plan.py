"""What follows from the shapes, strides and options of a call with a batch axis."""

import functools
import math
from typing import NamedTuple

import torch

from recurd import _arrays
from recurd._descriptors import OPERANDS, PARAMETERS
from recurd._errors import InvalidError
from recurd.ops._call import Layout, Template, check_device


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
    """It has a `template` unless some input `needs_copy`."""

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
        check_device(self.lead, self.device)
        if sequences is not None and self.batch != 1:
            raise InvalidError(f"with cu_seqlens the batch size must be 1, but it is {self.batch}")
        self.sequences = self.batch if sequences is None else sequences
        self.output_shape = (self.batch, self.length, *v[0][2:])
        heads, value_dim = v[0][2:]
        sides = (value_dim, key_dim) if settings.state_v_first else (key_dim, value_dim)
        self.state_shape = (self.sequences, heads, *sides)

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
        self.template = Template(
            views,
            settings.options,
            op=settings.op.encode(),
            device=str(self.device).encode(),
            state_v_first=settings.state_v_first,
            sequence_count=self.sequences,
            shortest=bounds[0],
            longest=bounds[1],
            output_bytes=math.prod(self.output_shape) * _arrays.ITEM_BYTES[views[self.lead].dtype],
            kernel=b"recurrent" if settings.recurrent and self.device.type == "cuda" else None,
            context_parallel=None if settings.auto_cp else b"off",
        )


def check_ranks(settings: Settings, q: torch.Size, v: torch.Size) -> None:
    for name, shape in ((settings.names[0], q), (settings.names[2], v)):
        if len(shape) != 4:
            raise InvalidError(f"{name} has the shape {list(shape)}, but must be [B, T, H, D]")


find = functools.lru_cache(maxsize=1024)(Plan)
