"""Puts recurd's kernels into the recurrent layers of a model that vLLM has just built.

A layer that recurd cannot take is left as it is. One log line says what became of each layer.
"""

import collections
import functools
import math
from typing import Any

import torch
from vllm.logger import init_logger

from recurd import ops
from recurd._errors import InvalidError
from recurd._layer import Layer
from recurd.vllm import _pages, _settings
from recurd.vllm._families import FAMILIES, Family

CHECKPOINT_TOKENS = 64
"""A prefill can leave a state for the prefix cache after any multiple of this."""

_LONGEST_DRAFT = 16
_STATE_ALIGNMENT = 16
_STATE_TYPES = (torch.float32, torch.bfloat16, torch.float16)

# vLLM shows only the loggers below its own.
_log = init_logger("vllm.recurd")


class _KeptError(Exception):
    """Says why a layer keeps vLLM's kernels."""


def replace_kernels(config: Any) -> None:
    outcomes: collections.Counter[tuple[str, str]] = collections.Counter()
    for layer in _pages.recurrent_layers(config):
        try:
            outcome = _replace(layer, config)
        except _KeptError as cause:
            outcome = f"keep vLLM's kernels: {cause}"
        outcomes[type(layer).__name__, outcome] += 1
    lines = [f"{count} {name} layers {outcome}" for (name, outcome), count in outcomes.items()]
    _log.info("%s: %s", _settings.KERNELS, "; ".join(lines) or "the model has no recurrent layers")


def _replace(layer: Any, config: Any) -> str:
    family = FAMILIES.get(type(layer).__name__)
    if family is None:
        raise _KeptError("recurd has none for them")
    _check(layer, config)
    description = _describe(layer, family)
    try:
        # This also loads the kernels, which must happen before vLLM measures the free memory.
        ring_bytes = ops.ring_bytes(description, config.device_config.device)
    except InvalidError as error:
        raise _KeptError(error) from None

    setattr(layer, family.method, functools.partial(family.replacement, layer))
    layer.enable_fused_gdn_spec_decode = False  # or Qwen's drafts would go round that method
    layer.get_cache_checkpoint_alignment = lambda: CHECKPOINT_TOKENS
    layer.requires_grid_checkpoint_alignment = False
    if cause := _objection_to_rings(config, ring_bytes):
        return f"run on recurd's {family.op}, without deferred writes: {cause}"
    _pages.add_rings(layer, description, ring_bytes)
    return f"run on recurd's {family.op}, with deferred writes"


def _check(layer: Any, config: Any) -> None:
    """Checks what librecurd cannot tell from the layer's sizes."""
    window_type, state_type, *_ = layer.get_state_dtype()
    window_bytes = math.prod(layer.get_state_shape()[0]) * window_type.itemsize
    if layer.activation not in ("silu", "swish"):
        raise _KeptError(f"their activation is {layer.activation}, not SiLU")
    if state_type not in _STATE_TYPES:
        raise _KeptError(f"their state is {state_type}")
    if config.mamba_config.enable_stochastic_rounding:
        raise _KeptError("recurd does not round stochastically")
    if config.num_speculative_tokens >= _LONGEST_DRAFT:
        raise _KeptError(f"recurd takes at most {_LONGEST_DRAFT - 1} speculative tokens")
    if window_bytes % _STATE_ALIGNMENT:
        raise _KeptError(f"a window of {window_bytes} bytes leaves the state behind it unaligned")


def _describe(layer: Any, family: Family) -> Layer:
    """This rank's share of the layer."""
    value_heads, value_dim, key_dim = layer.get_state_shape()[1]
    channels, _, width = layer.conv1d.weight.shape
    return Layer(
        family.op,
        key_heads=(channels - value_heads * value_dim) // (2 * key_dim),
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_width=width,
        state_type=layer.get_state_dtype()[1],
    )


def _objection_to_rings(config: Any, ring_bytes: int) -> str | None:
    connector = _settings.connector_of(config)
    if not ring_bytes:
        return "such a layer has no ring"
    if config.num_speculative_tokens:
        return "each token of a draft has a block of its own"
    if connector not in (None, _settings.CONNECTOR):
        return f"{connector} expects vLLM's own pages"
    if config.parallel_config.pipeline_parallel_size > 1:
        return "a pipeline stage without recurrent layers would size its pages differently"
    return None
