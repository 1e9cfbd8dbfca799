"""A recurrent layer in a pass that keeps no state, as in training: on recurd.ops, with gradients.

The daemon has no part in it, and the weights are read as they are at each call. A pass that fills
one of transformers' own caches, or that packs several sequences into a row, is left to the module.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor
from torch.nn import functional

from recurd import ops
from recurd.transformers._mixers import Family, Recurrence

_PACKING = ("seq_idx", "cu_seq_lens_q", "cu_seqlens")


def forward(mixer: Any, family: Family, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(inspect.signature(own).parameters, args, strict=False)) | kwargs
    has_cache = any(isinstance(each, transformers.Cache) for each in given.values())
    if has_cache or any(given.get(name) is not None for name in _PACKING):
        return own(*args, **kwargs)
    hidden, mask = given["hidden_states"], given.get("attention_mask")
    advance = functools.partial(_advance, mixer.conv1d, family.describe(mixer), mask)
    return family.forward(mixer, _masked(hidden, mask), advance)


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[:, :, None].to(x.dtype)


def _advance(
    convolve: Callable[[Tensor], Tensor], recurrence: Recurrence, mask: Tensor | None, **inputs: Any
) -> Any:
    """Padding gets zero keys and values, so that it writes nothing."""
    op, (key_heads, value_heads, key_dim, value_dim), parameters = recurrence
    packed = inputs.pop("xBC" if op == "mamba2" else "mixed_qkv")
    convolved = functional.silu(convolve(packed.mT)[..., : packed.shape[1]]).mT
    keys, values = (key_heads, key_dim), (value_heads, value_dim)
    shapes = {"q": keys, "k": keys, "v": values}
    if op == "mamba2":
        shapes = {"x": values, "B": keys, "C": keys}
        inputs["dt_limit"] = (inputs.pop("dt_min"), inputs.pop("dt_max"))
    widths = [heads * size for heads, size in shapes.values()]
    parts = _masked(convolved, mask).contiguous().split(widths, -1)  # type: ignore[no-untyped-call]
    for (name, shape), part in zip(shapes.items(), parts, strict=True):
        inputs[name] = part.unflatten(-1, shape)
    return getattr(ops, f"chunk_{op}")(**inputs, **parameters)[0]
