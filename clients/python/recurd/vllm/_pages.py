"""A recurrent layer's page in vLLM's cache: a window, a state and, for deferred writes, a ring.

vLLM is told that the state and the ring behind it are one flat part. So whenever it copies or
shares a state, the ring goes along. Only code that takes a state out of the cache, or puts one in,
must know of rings: it uses `parts`, `fold` and `empty_rings`, which work on any recurrent layer.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models import ModelRegistry
from vllm.v1.kv_cache_interface import MambaSpec

from recurd import ops
from recurd._layer import Layer

NULL_BLOCK = 0

# A layer with rings has two more views in its `kv_cache`, past those of the page's two parts.
_WINDOWS, _STATES, _RINGS = 0, 2, 3


def recurrent_layers(config: Any) -> list[Any]:
    return list(get_layers_from_vllm_config(config, MambaBase).values())


def add_rings(layer: Any, description: Layer, ring_bytes: int) -> None:
    """Makes the layer ask vLLM for pages with a ring of that size."""
    window_shape, state_shape = layer.get_state_shape()
    state_size = math.prod(state_shape)
    flat_shape = (state_size + ring_bytes // layer.get_state_dtype()[1].itemsize,)
    bind_parts = layer.bind_kv_cache

    def bind(pages: Tensor) -> None:
        bind_parts(pages)
        states, rings = layer.kv_cache[1].tensor_split([state_size], dim=1)
        layer.kv_cache += (states.unflatten(1, state_shape), rings.view(torch.uint8))

    layer.recurd_ring_owner = dataclasses.replace(description, conv_width=0)
    layer.bind_kv_cache = bind
    layer.get_state_shape = lambda: (window_shape, flat_shape)
    # The layer's own method would also tell other connectors how to cut a state by its heads.
    layer.get_kv_cache_spec = functools.partial(MambaBase.get_kv_cache_spec, layer)


@contextlib.contextmanager
def counting_rings(config: Any) -> Iterator[None]:
    """vLLM asks the model's class for the size of a page. Meanwhile, the layers answer instead."""
    layers = recurrent_layers(config)
    if not any(map(_has_rings, layers)):
        yield
        return
    specs = [
        MambaSpec(block_size=-1, shapes=each.get_state_shape(), dtypes=each.get_state_dtype())
        for each in layers
    ]
    model = config.model_config
    model_class, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
    with mock.patch.object(
        model_class, "get_mamba_specs_from_config", lambda _: specs, create=True
    ):
        yield


def _has_rings(layer: Any) -> bool:
    return hasattr(layer, "recurd_ring_owner")


def parts(layer: Any) -> tuple[Tensor, ...]:
    """The views that the layer's `kv_cache` has without recurd: windows and states, by block."""
    views = layer.kv_cache
    return (views[_WINDOWS], views[_STATES]) if _has_rings(layer) else tuple(views)


def rings(layer: Any) -> Tensor | None:
    return layer.kv_cache[_RINGS] if _has_rings(layer) else None


def fold(layer: Any, blocks: Tensor) -> None:
    """Makes these blocks' states whole without their rings. Call it on the model's stream."""
    if _has_rings(layer):
        views = layer.kv_cache
        ops.fold(
            layer.recurd_ring_owner,
            views[_STATES],
            blocks,
            views[_RINGS],
            state_v_first=True,
            null_index=NULL_BLOCK,
        )


def empty_rings(layer: Any, blocks: Tensor) -> None:
    """Must come between a write of these blocks' states and the next forward pass on them."""
    if _has_rings(layer):
        layer.kv_cache[_RINGS].index_fill_(0, blocks.long(), 0)
