"""RWKV-7's key update as a kernel of its own, and as `torch.ops.recurd.update_keys`."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from recurd import _arrays
from recurd._errors import InvalidError
from recurd._library import c
from recurd.ops import _call


def update_keys(k: Tensor, a: Tensor, ka: Tensor) -> Tensor:
    direct = _call.screen(("k", "a", "ka"), (k, a, ka), differentiable=True)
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


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    k, a, ka = ctx.saved_tensors
    d, weight, excess = d_output.float(), ka.float().reshape(k.shape[2:]), a.float() - 1
    d_gain = d * k
    return (
        (d * (1 + excess * weight)).to(k.dtype),
        (d_gain * weight).to(a.dtype),
        (d_gain * excess).sum((0, 1)).reshape(ka.shape).to(ka.dtype),
    )


_NAME = "recurd::update_keys"
torch.library.define(
    _NAME, "(Tensor k, Tensor a, Tensor ka) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
)
torch.library.impl(_NAME, ("cpu", "cuda"), _run)
torch.library.register_fake(_NAME, lambda k, a, ka: k.new_empty(k.shape))
torch.library.register_autograd(_NAME, _backward, setup_context=_save)
