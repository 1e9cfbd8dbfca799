"""Sorts the keywords of an advance into tensors and options. librecurd knows which are right."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from recurd import _arrays, _checks
from recurd._arrays import View
from recurd._descriptors import LEADS, NULLABLE, PARAMETERS
from recurd._errors import InvalidError
from recurd._layer import Layer
from recurd._library import c

_NUMBERS = (int, float, np.bool_, np.integer, np.floating)

Placement = Callable[[str, Any, View], View]
"""Takes a tensor's name, the array and its view. Gives a view that suits the path, or raises."""


class Operands:
    """The C arrays of an advance's inputs and options, and what they point to."""

    __slots__ = ("dtype", "inputs", "lead", "options", "tokens", "views")

    def __init__(self, keywords: Mapping[str, Any], place: Placement) -> None:
        for lead in LEADS:
            if keywords.get(lead) is not None:
                break
        else:
            raise InvalidError(
                f"an advance needs q (or {', '.join(LEADS[1:])}), but was given {_list(keywords)}"
            )
        self.lead = keywords[lead]
        first = _arrays.view(lead, self.lead)
        self.dtype = first.dtype

        self.views: list[View] = []
        tensors, options = [], []
        for name, value in keywords.items():
            if value is None:
                if name not in NULLABLE:  # librecurd never sees it, so cannot refuse a misspelling
                    raise InvalidError(f"{name} is None, but is not an optional tensor or scale")
            elif not hasattr(value, "__dlpack__"):
                options.append(_option(name, value))
            else:
                given = first if name == lead else _arrays.view(name, value)
                if given.device != first.device and name not in PARAMETERS:
                    raise InvalidError(
                        f"{name} is on {given.device}, but {lead} is on {first.device}"
                    )
                self.views.append(place(name, value, given))
                tensors.append(self.views[-1].tensor(name))
        self.tokens = first.shape[0]
        self.inputs = (c.recurd_tensor * len(tensors))(*tensors)
        self.options = (c.recurd_option * len(options))(*options)

    def fill(self, args: ctypes.Structure) -> None:
        args.inputs, args.input_count = self.inputs, len(self.inputs)
        args.options, args.option_count = self.options, len(self.options)

    def output_shape(self, layer: Layer) -> tuple[int, ...]:
        return self.tokens, layer.value_heads, layer.value_dim

    def view_output(self, out: Any, layer: Layer) -> View:
        """The caller's own array for the output, which must be fit to take it."""
        given, shape = _arrays.view("out", out), self.output_shape(layer)
        if (given.shape, given.dtype) != (shape, self.dtype):
            raise InvalidError(
                f"out is {given.dtype} {list(given.shape)}, but must be {self.dtype} {list(shape)}"
            )
        if given.token_stride != 0:
            raise InvalidError("out must be contiguous")
        if given.read_only:
            raise InvalidError("out is read-only")
        return given


def _list(keywords: Mapping[str, Any]) -> str:
    return ", ".join(name for name, value in keywords.items() if value is not None) or "nothing"


def _option(name: str, value: Any) -> Any:
    if not isinstance(value, _NUMBERS):
        raise _checks.wrong_type(name, value, "an array, a number or a flag")
    try:
        return c.recurd_option(_checks.text("an option's name", name), float(value))
    except OverflowError:
        raise InvalidError(f"{name} is too large for a float") from None


def context_parallel(choice: bool | str | None) -> bytes | None:
    if isinstance(choice, bool):
        return b"on" if choice else b"off"
    return _checks.optional_text("context_parallel", choice)


def host_integers(name: str, values: Any) -> "ctypes.Array[ctypes.c_int32]":
    """A list or an array of integers, wherever it is, as int32 in host memory."""
    if hasattr(values, "__dlpack__") and not hasattr(values, "tolist"):
        values = _arrays.dense_copy(name, values, on_host=True).owner
    if _arrays.is_torch(values) and values.is_meta:
        raise InvalidError(f"{name} is on meta, but must be on the CPU or a CUDA GPU")
    plain = values.tolist() if hasattr(values, "tolist") else values
    plain = _checks.items(name, plain, "a list or an array of integers")
    limit = _checks.INT32_MAX
    return (ctypes.c_int32 * len(plain))(
        *(_checks.integer(f"an entry of {name}", value, -limit, limit) for value in plain)
    )
