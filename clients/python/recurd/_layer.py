"""What a model is made of."""

import ctypes
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from recurd import _arrays, _checks, _structs
from recurd._library import decode

_SIZES = ("key_heads", "value_heads", "key_dim", "value_dim")


@_checks.signatures
@dataclass(frozen=True)
class Layer:
    """One recurrent layer. Its state is [value_heads, key_dim, value_dim].

    `parameters` holds learned tensors, such as `A_log` and `dt_bias`, for the advances that do not
    bring their own.
    """

    op: str
    _: KW_ONLY
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    parameters: Mapping[str, _arrays.Array] = field(default_factory=dict, compare=False, repr=False)


def to_struct(layer: Layer, keep: list[object]) -> _structs.Layer:
    """Adds to `keep` what the struct points to."""
    if not isinstance(layer, Layer):
        raise _checks.wrong_type("a layer", layer, "a recurd.Layer")
    if not isinstance(layer.parameters, Mapping):
        raise _checks.wrong_type("parameters", layer.parameters, "a dict of arrays")
    views = {name: stored(name, array) for name, array in layer.parameters.items()}
    tensors = (_structs.Tensor * len(views))(*(view.tensor(name) for name, view in views.items()))
    keep += [views, tensors]
    return _structs.sized(
        _structs.Layer,
        op=_checks.text("op", layer.op),
        parameters=ctypes.addressof(tensors),
        parameter_count=len(tensors),
        **{name: _checks.integer(name, getattr(layer, name), least=1) for name in _SIZES},
    )


def from_struct(struct: _structs.Layer) -> Layer:
    return Layer(decode(struct.op), **{name: getattr(struct, name) for name in _SIZES})


def stored(name: str, array: Any) -> _arrays.View:
    """A tensor whose values the daemon is to keep. It may well be a torch.nn.Parameter."""
    array = array.detach() if _arrays.is_torch(array) else array
    return _arrays.dense_on_host(name, array, _arrays.view(name, array))
