"""Checks the layouts of a call on an engine's pool, and turns them into librecurd's arguments.

A call's tensors come as one list: those of POOL, the output, and then the operator's inputs.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from recurd import _arrays, _checks
from recurd._descriptors import LEADS, OPERANDS, PARAMETERS
from recurd._errors import InvalidError
from recurd._library import c
from recurd.ops._call import Layout, Template, check_device, layouts_of

POOL = (
    "states",
    "conv_states",
    "rings",
    "indices",
    "num_accepted_tokens",
    "cu_seqlens",
    "has_initial_state",
    "checkpoint_tokens",
    "checkpoint_indices",
)
SIZES = ("key_heads", "value_heads", "key_dim", "value_dim", "num_householder", "conv_width")

# The fields of recurd_ops_args that take a tensor's address, where they do not have its name.
_FIELDS = {
    "states": ("initial_states", "final_states"),
    "indices": ("state_indices",),
    "out": ("output",),
}
_INTEGERS = (torch.int32, torch.int64)


class Settings(NamedTuple):
    """All of a call but its tensors."""

    op: str
    names: tuple[str, ...]  # of the inputs
    options: tuple[tuple[str, float], ...]
    state_v_first: bool
    null_index: int
    draft: bool = False
    shortest: int = 0
    longest: int = 0
    deterministic: bool = False
    always_defer: bool = False
    kernel: str | None = None
    context_parallel: str | None = None
    sizes: tuple[int, ...] = ()  # a fold's SIZES, which has no inputs to show them


def lead_of(names: tuple[str, ...]) -> str:
    for name in LEADS:
        if name in names:
            return name
    raise InvalidError(
        f"an advance needs q (or {', '.join(LEADS[1:])}), but was given {list(names)}"
    )


def check_rank(states: torch.Size) -> None:
    if len(states) != 4:
        raise InvalidError(f"states has the shape {list(states)}, but must be [slots, Hv, K, V]")


def dtype_code(name: str, dtype: object) -> int:
    code: int = _checks.choice(f"the type of {name}", _arrays.torch_name(dtype), _arrays.DTYPES)
    return code


def size_fields(sizes: Sequence[int]) -> dict[str, int]:
    return {name: _checks.integer(name, size) for name, size in zip(SIZES, sizes, strict=True)}


class Plan:
    """It has a `template` unless some tensors must first be replaced by dense `copies`."""

    def __init__(self, settings: Settings, layouts: tuple[Layout | None, ...]) -> None:
        names = (*POOL, "out", *settings.names)
        self._settings = settings
        self._given = {name: each for name, each in zip(names, layouts, strict=True) if each}
        self._positions = {name: position for position, name in enumerate(names)}
        self.copies: dict[int, torch.dtype] = {}
        """The type of each copy, by the tensor's position."""
        self.addresses = [
            (field, position)
            for position, name in enumerate((*POOL, "out"))
            if name in self._given
            for field in _FIELDS.get(name, (name,))
        ]

        self.device = self._given["states"][3]
        check_device("states", self.device)
        for name, (*_, device, _) in self._given.items():
            if device != self.device:
                raise InvalidError(f"{name} is on {device}, but states is on {self.device}")
        fields = self._states()
        fields |= self._rows() | self._rings()
        views = {name: self._input(name) for name in settings.names}
        fields |= self._fold(fields) if settings.sizes else self._tokens(fields, views)
        if not self.copies:
            self.template = Template(views, settings.options, **fields)

    def _refuse(self, name: str, wanted: str) -> InvalidError:
        shape, strides, dtype, *_ = self._given[name]
        form = f"{_arrays.torch_name(dtype)} {list(shape)}"
        return InvalidError(
            f"{name} is {form} with the strides {list(strides)}, but must be {wanted}"
        )

    def _states(self) -> dict[str, Any]:
        settings, (shape, strides, dtype, *_) = self._settings, self._given["states"]
        check_rank(shape)
        stride = _arrays.token_stride(tuple(shape), strides)
        if stride is None or 0 in shape:
            raise self._refuse("states", "slots that are each dense; is state_v_first meant?")
        v_first = _checks.flag("state_v_first", settings.state_v_first)
        null_index = _checks.integer("null_index", settings.null_index, -_checks.INT32_MAX - 1)
        return {
            "op": _checks.text("op", settings.op),
            "device": str(self.device).encode(),
            "state_type": dtype_code("states", dtype),
            "state_count": shape[0],
            "state_stride_bytes": stride * dtype.itemsize,
            "state_v_first": v_first,
            "value_heads": shape[1],
            "key_dim": shape[3 if v_first else 2],
            "value_dim": shape[2 if v_first else 3],
            "has_null_index": True,
            "null_index": null_index,
        }

    def _rows(self) -> dict[str, Any]:
        """The arrays that have an entry for each row. A column of a table needs no copy."""
        shape, strides, dtype, *_ = self._given["indices"]
        if dtype not in _INTEGERS or len(shape) not in (1, 2) or 0 in shape[1:]:
            raise self._refuse("indices", "int32 or int64, of [rows] or [rows, tokens]")
        rows, columns = shape[0], math.prod(shape[1:])
        stride = strides[0] if rows > 1 else columns
        if dtype != torch.int32 or stride < columns or (columns > 1 and strides[1] != 1):
            self.copies[self._positions["indices"]] = torch.int32
        for name in POOL[POOL.index("indices") + 1 :]:
            if name in self._given:
                self._check_vector(name, rows + (name == "cu_seqlens"))
        return {
            "sequence_count": rows,
            "index_stride": _checks.integer("the stride of indices", stride),
        }

    def _check_vector(self, name: str, length: int) -> None:
        shape, strides, dtype, *_ = self._given[name]
        is_flag = name == "has_initial_state"
        usable = (torch.bool, torch.uint8) if is_flag else (torch.int32,)
        if shape != (length,) or dtype not in (*usable, *_INTEGERS):
            raise self._refuse(name, f"{'bool' if is_flag else 'int32 or int64'} [{length}]")
        if dtype not in usable or (length > 1 and strides != (1,)):
            self.copies[self._positions[name]] = usable[0]

    def _rings(self) -> dict[str, Any]:
        if "rings" not in self._given:
            return {}
        (shape, strides, dtype, *_), slots = self._given["rings"], self._given["states"][0][0]
        if (
            dtype != torch.uint8
            or len(shape) != 2
            or shape[0] < slots
            or (shape[1] > 1 and strides[1] != 1)
        ):
            raise self._refuse("rings", f"uint8 [{slots}, bytes], with each slot's bytes together")
        stride = strides[0] if shape[0] > 1 else -(-shape[1] // 16) * 16
        if stride < shape[1]:
            raise self._refuse("rings", "slots that do not overlap")
        return {"ring_bytes": shape[1], "ring_stride_bytes": stride}

    def _windows(self, channels: int) -> dict[str, Any]:
        (shape, strides, dtype, *_), slots = self._given["conv_states"], self._given["states"][0][0]
        if len(shape) != 3 or shape[0] < slots or shape[2] != channels:
            raise self._refuse(
                "conv_states", f"[{slots}, rows, {channels}]; a transposed view will do"
            )
        return {
            "conv_type": dtype_code("conv_states", dtype),
            "conv_rows": shape[1],
            "conv_strides": tuple(
                stride if length > 1 else 1 for length, stride in zip(shape, strides, strict=True)
            ),
        }

    def _input(self, name: str) -> _arrays.View:
        shape, strides, dtype, *_ = self._given[name]
        view = _arrays.View(
            None, 0, str(self.device), _arrays.torch_name(dtype), tuple(shape), strides
        )
        operand = OPERANDS.get(self._settings.op, {}).get(name)
        must_be_dense = name in PARAMETERS or (operand and operand.per_step)
        if view.token_stride is None or (view.token_stride and must_be_dense):
            self.copies[self._positions[name]] = dtype
        return view

    def _tokens(self, pool: dict[str, Any], views: dict[str, _arrays.View]) -> dict[str, Any]:
        """The fields that only an advance has."""
        settings, given = self._settings, self._given
        name = lead_of(settings.names)
        lead = views[name]
        if len(lead.shape) not in (2, 3):
            raise InvalidError(
                f"{name} has the shape {list(lead.shape)}, but must be [T, ...], with no batch axis"
            )
        tokens, rows = lead.shape[0], pool["sequence_count"]
        shape = (tokens, pool["value_heads"], pool["value_dim"])
        out_shape, out_strides, out_type, *_ = given["out"]
        if (out_shape, out_type) != (shape, given[name][2]) or _arrays.token_stride(
            shape, out_strides
        ) != 0:
            raise self._refuse("out", f"contiguous {lead.dtype} {list(shape)}")
        if "cu_seqlens" not in given and tokens != rows:
            raise InvalidError(
                f"without cu_seqlens each of the {rows} rows has one token, but {name} has {tokens}"
            )
        if "spare" in given:
            raise InvalidError(
                "spare has no place in a pool of states; keep it in a tensor of its own"
            )
        fields = {
            "output_bytes": math.prod(shape) * out_type.itemsize,
            "kernel": _checks.optional_text("kernel", settings.kernel),
            "context_parallel": _checks.optional_text(
                "context_parallel", settings.context_parallel
            ),
            "deterministic": _checks.flag("deterministic", settings.deterministic),
            "always_defer": _checks.flag("always_defer", settings.always_defer),
        }
        if ("conv_weight" in given) != ("conv_states" in given):
            raise InvalidError("conv_weight and conv_states go together")
        if "conv_weight" in given:
            # librecurd checks the weights against the inputs, so the windows need only match them.
            fields |= self._windows(math.prod(given["conv_weight"][0][:-1]))
        return fields | self._lengths(rows)

    def _lengths(self, rows: int) -> dict[str, Any]:
        settings, shape = self._settings, self._given["indices"][0]
        shortest = _checks.integer("shortest", settings.shortest)
        longest = _checks.integer("longest", settings.longest)
        if "cu_seqlens" not in self._given:
            shortest = longest = min(rows, 1)
        draft = c.RECURD_DRAFT_NONE
        if len(shape) == 2:
            if longest > shape[1]:
                raise InvalidError(f"longest is {longest}, but indices has {shape[1]} slots a row")
            draft, longest = c.RECURD_DRAFT_SLOT_PER_TOKEN, longest or shape[1]
        elif _checks.flag("draft", settings.draft):
            if "rings" in self._given and "num_accepted_tokens" not in self._given:
                raise InvalidError("a draft in rings needs num_accepted_tokens, 1 where none waits")
            draft = c.RECURD_DRAFT_IN_RINGS
        return {"shortest": shortest, "longest": longest, "draft": draft}

    def _fold(self, pool: dict[str, Any]) -> dict[str, Any]:
        sizes = size_fields(self._settings.sizes)
        if any(pool[name] != sizes[name] for name in ("value_heads", "key_dim", "value_dim")):
            raise self._refuse("states", "of the layer's sizes")
        if len(self._given["indices"][0]) != 1:
            raise self._refuse("indices", "one slot for each row")
        if "conv_states" not in self._given:
            if sizes["conv_width"] and "num_accepted_tokens" in self._given:
                raise InvalidError(
                    "the layer has a convolution, so a draft's fold needs conv_states"
                )
            return sizes | {"conv_width": 0}
        if not sizes["conv_width"]:
            raise InvalidError("conv_states is given, but the layer's conv_width is 0")
        keys, values = (
            sizes["key_heads"] * sizes["key_dim"],
            sizes["value_heads"] * sizes["value_dim"],
        )
        return sizes | self._windows(keys + max(sizes["num_householder"], 1) * (keys + values))


_cached = functools.lru_cache(maxsize=1024)(Plan)


def find(settings: Settings, tensors: Sequence[torch.Tensor | None]) -> Plan:
    layouts = layouts_of(tensors)
    try:
        return _cached(settings, layouts)
    except InvalidError:
        raise
    except TypeError:  # an argument cannot be hashed, which the checks then name
        return Plan(settings, layouts)
