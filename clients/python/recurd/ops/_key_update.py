"""RWKV-7's key update as a kernel of its own, and as `torch.ops.recurd.update_keys`."""

import ctypes

import torch
from torch import Tensor

from recurd import _arrays
from recurd._errors import InvalidError
from recurd._library import c
from recurd.ops import _call


def update_keys(k: Tensor, a: Tensor, ka: Tensor) -> Tensor:
    direct = _call.screen(("k", "a", "ka"), (k, a, ka))
    if k is None or a is None or ka is None:
        raise InvalidError("k, a and ka must be tensors, but one is None")
    if k.dim() < 3 or a.shape != k.shape or ka.numel() != k.shape[2:].numel():
        raise InvalidError(
            f"k, a and ka are {list(k.shape)}, {list(a.shape)} and {list(ka.shape)}, but k and a "
            "must be alike, with one element of ka for each channel of a token"
        )
    if not k.device == a.device == ka.device:
        raise InvalidError(f"k, a and ka are on {k.device}, {a.device} and {ka.device}")
    updated: Tensor = (_run if direct else torch.ops.recurd.update_keys.default)(k, a, ka)
    return updated


def _run(k: Tensor, a: Tensor, ka: Tensor) -> Tensor:
    rows = {"k": k.flatten(2).flatten(0, 1), "a": a.flatten(2).flatten(0, 1), "ka": ka.flatten()}
    views = {name: _arrays.view(name, each) for name, each in rows.items()}
    for name, view in views.items():
        if view.token_stride is None:
            views[name] = _arrays.dense_copy(name, rows[name], on_host=False)
    tensors = {name: view.tensor(name) for name, view in views.items()}
    output, device = k.new_empty(k.shape), views["k"].device
    args = c.recurd_key_update_args(
        device=device.encode(),
        stream=_arrays.current_stream(device),
        output=output.data_ptr(),
        output_bytes=output.nbytes,
        **{name: ctypes.pointer(tensor) for name, tensor in tensors.items()},
    )
    c.recurd_ops_update_keys(args)
    return output


_NAME = "recurd::update_keys"
torch.library.define(
    _NAME, "(Tensor k, Tensor a, Tensor ka) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
torch.library.impl(_NAME, ("cpu", "cuda"), _run)
torch.library.register_fake(_NAME, lambda k, a, ka: k.new_empty(k.shape))
