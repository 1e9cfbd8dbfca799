"""What a model is made of."""

import ctypes
import dataclasses
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from recurd import _arrays, _checks
from recurd._library import c, decode

Source = str | os.PathLike[str] | Mapping[str, Any]
"""A known model's name, the path of a config.json or of its folder, or that file's contents."""

_SIZES = ("key_heads", "value_heads", "key_dim", "value_dim")
_EXTRAS = ("num_householder", "conv_width", "spare_bytes")
_STATE_TYPES = {name: _arrays.DTYPES[name] for name in ("float32", "bfloat16")}
_SHORT_NAMES = {"fp32": "float32", "f32": "float32", "bf16": "bfloat16"}


@_checks.signatures
@dataclass(frozen=True)
class Layer:
    """One recurrent layer. Its state is [value_heads, key_dim, value_dim].

    `parameters` holds learned tensors, such as `A_log` and `conv_weight`, for the advances that do
    not bring their own. A `conv_width` from 2 to 4 puts a causal convolution with SiLU before the
    recurrence. `spare_bytes` are kept for the caller, as for RWKV's token shift. `state_type` is
    "float32" or "bfloat16", by name or as a dtype. `num_householder` 0 leaves it to each advance.
    """

    op: str
    _: KW_ONLY
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    num_householder: int = 0
    conv_width: int = 0
    spare_bytes: int = 0
    state_type: Any = "float32"
    parameters: Mapping[str, _arrays.Array] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        name = _arrays.type_name(self.state_type)
        object.__setattr__(self, "state_type", _SHORT_NAMES.get(name, name))


@_checks.signature
def preset(source: Source, *, bare: bool = False, state_type: Any = "float32") -> list[Layer]:
    """The recurrent layers of a known model, or of a Hugging Face config, without parameters.

    `source` may also be a transformers config. `bare` leaves out the convolution and spare bytes.
    """
    if hasattr(source, "to_dict"):
        source = source.to_dict()
    if isinstance(source, Mapping):
        source = json.dumps(dict(source), default=str, skipkeys=True)
    text = _checks.path("source", source, "a name, a path or a config")
    struct, count = c.recurd_layer(), ctypes.c_size_t()
    flags = c.RECURD_PRESET_BARE * _checks.flag("bare", bare)
    c.recurd_preset(text, flags, struct, ctypes.byref(count))
    return [dataclasses.replace(from_struct(struct), state_type=state_type)] * count.value


def presets() -> list[str]:
    """The names of the known models."""
    names = map(c.recurd_preset_name, itertools.count())
    return [decode(name) for name in itertools.takewhile(bool, names)]


def listed(layers: Any) -> list[Layer]:
    """What `Client.define` takes: layers, or a source of them."""
    if isinstance(layers, str | os.PathLike | Mapping) or hasattr(layers, "to_dict"):
        return preset(layers)
    return _checks.items("layers", layers, "a list of recurd.Layer, or a model's name or config")


def to_struct(layer: Layer, keep: list[object]) -> Any:
    """Adds to `keep` what the struct points to."""
    if not isinstance(layer, Layer):
        raise _checks.wrong_type("a layer", layer, "a recurd.Layer")
    if not isinstance(layer.parameters, Mapping):
        raise _checks.wrong_type("parameters", layer.parameters, "a dict of arrays")
    views = {name: stored(name, array) for name, array in layer.parameters.items()}
    tensors = (c.recurd_tensor * len(views))(*(view.tensor(name) for name, view in views.items()))
    keep.append(views)
    return c.recurd_layer(
        op=_checks.text("op", layer.op),
        parameters=tensors,
        parameter_count=len(tensors),
        **{name: _checks.integer(name, getattr(layer, name), least=1) for name in _SIZES},
        **{name: _checks.integer(name, getattr(layer, name)) for name in _EXTRAS},
        state_type=_checks.choice("state_type", layer.state_type, _STATE_TYPES),
    )


def from_struct(struct: ctypes.Structure) -> Layer:
    state_type = next(name for name, code in _STATE_TYPES.items() if code == struct.state_type)
    sizes = {name: getattr(struct, name) for name in (*_SIZES, *_EXTRAS)}
    return Layer(decode(struct.op), state_type=state_type, **sizes)


def stored(name: str, array: Any) -> _arrays.View:
    """A tensor whose values the daemon is to keep. It may well be a torch.nn.Parameter."""
    array = array.detach() if _arrays.is_torch(array) else array
    return _arrays.dense_on_host(name, array, _arrays.view(name, array))
