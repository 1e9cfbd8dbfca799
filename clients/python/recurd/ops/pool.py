"""The kernels in place on an engine's own pool of states, windows and rings.

A call on plain tensors goes straight to librecurd. Under a tracer it goes through
`torch.ops.recurd.advance` or `fold`, which declare what they change. A refused call queues nothing.
"""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurd import _checks
from recurd._descriptors import NULLABLE
from recurd._errors import InvalidError
from recurd._layer import Layer
from recurd._library import c
from recurd.ops import _call, _pool_plan
from recurd.ops._pool_plan import POOL, Settings

__all__ = ["advance", "fold", "ring_bytes"]

_NUMBERS = (int, float, np.bool_, np.integer, np.floating)


def advance(
    op: str,
    states: Tensor,
    indices: Tensor,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_index: int = -1,
    conv_states: Tensor | None = None,
    rings: Tensor | None = None,
    out: Tensor | None = None,
    *,
    draft: bool = False,
    num_accepted_tokens: Tensor | None = None,
    checkpoint_tokens: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    shortest: int = 0,
    longest: int = 0,
    kernel: str | None = None,
    context_parallel: bool | str | None = None,
    deterministic: bool = False,
    always_defer: bool = False,
    **inputs: Tensor | float | None,
) -> Tensor:
    """Advances the slots `indices` of `states` by packed tokens. Returns the output, [T, Hv, V].

    `states` is [slots, Hv, K, V], or [slots, Hv, V, K] with `state_v_first`, with any slot stride.
    Each row takes one token unless there is `cu_seqlens`. A row whose index is `null_index`, or no
    slot at all, is padding. `conv_states` is [slots, width - 1 or more, channels], with any
    strides. `rings` is uint8 [slots, `ring_bytes` or more], at first zero; with it a state is whole
    only after `fold`. `inputs` are the operator's tensors and options, with no batch axis.

    `indices` of [rows, tokens] make a draft that leaves the state after each token in its column,
    and `draft=True` with one index a row makes one that waits in the rings. `num_accepted_tokens`
    says how much of each row's last draft to keep. `checkpoint_tokens` and `checkpoint_indices` ask
    for a row's state and window after a multiple of 64 tokens, in another slot.
    """
    tensors, options = _sort(inputs)
    pool = (
        states,
        conv_states,
        rings,
        indices,
        num_accepted_tokens,
        cu_seqlens,
        has_initial_state,
        checkpoint_tokens,
        checkpoint_indices,
    )
    direct = _call.screen((*POOL, "out", *tensors), (*pool, out, *tensors.values()))
    if states is None or indices is None:
        raise InvalidError("states and indices must be tensors, but one is None")
    output = _new_output(states, state_v_first, tensors) if out is None else out
    choices = (
        state_v_first,
        null_index,
        draft,
        shortest,
        longest,
        deterministic,
        always_defer,
        kernel,
        _split(context_parallel),
    )
    if direct:
        settings = Settings(op, tuple(tensors), tuple(options.items()), *choices)
        _advance(settings, pool, output, list(tensors.values()))
    else:
        torch.ops.recurd.advance.default(
            *pool,
            output,
            list(tensors.values()),
            op,
            ",".join(tensors),
            ",".join(options),
            list(options.values()),
            *choices,
        )
    return output


def fold(
    layer: Layer,
    states: Tensor,
    indices: Tensor,
    rings: Tensor,
    *,
    state_v_first: bool = False,
    null_index: int = -1,
    conv_states: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
) -> None:
    """Folds the rings of the slots `indices` into their states, which can then be read or copied.

    With `num_accepted_tokens` it takes in that much of each slot's draft, and moves `conv_states`
    to match. Without, it drops a draft. The other arguments are as in `advance`.
    """
    pool = (states, conv_states, rings, indices, num_accepted_tokens)
    direct = _call.screen(POOL[: len(pool)], pool)
    if states is None or indices is None or rings is None:
        raise InvalidError("states, indices and rings must be tensors, but one is None")
    run = _fold if direct else torch.ops.recurd.fold.default
    run(*pool, *_describe(layer), state_v_first, null_index)


def ring_bytes(layer: Layer, device: torch.device | str) -> int:
    """The size of one slot's ring, or 0 if the writes of such a layer are never deferred."""
    op, sizes = _describe(layer)
    args = c.recurd_ops_args(
        op=_checks.text("op", op),
        device=str(torch.empty(0, device=device).device).encode(),
        state_type=_pool_plan.dtype_code("state_type", layer.state_type),
        **_pool_plan.size_fields(sizes),
    )
    size = ctypes.c_size_t()
    c.recurd_ops_ring_bytes(args, ctypes.byref(size))
    return size.value


def _describe(layer: Layer) -> tuple[str, list[int]]:
    if not isinstance(layer, Layer):
        raise _checks.wrong_type("layer", layer, "a recurd.Layer")
    return layer.op, [getattr(layer, name) for name in _pool_plan.SIZES]


def _sort(keywords: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, float]]:
    tensors, options = {}, {}
    for name, value in keywords.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, _NUMBERS):
            options[name] = float(value)
        elif value is not None:
            raise _checks.wrong_type(name, value, "a tensor, a number or a flag")
        elif name not in NULLABLE:
            raise InvalidError(f"{name} is None, but is not an optional tensor or scale")
    return tensors, options


def _split(choice: bool | str | None) -> str | None:
    return ("on" if choice else "off") if isinstance(choice, bool) else choice


def _new_output(states: Tensor, v_first: bool, tensors: dict[str, Tensor]) -> Tensor:
    lead = tensors[_pool_plan.lead_of(tuple(tensors))]
    _pool_plan.check_rank(states.shape)
    return lead.new_empty((*lead.shape[:1], states.shape[1], states.shape[2 if v_first else 3]))


def _prepare(
    settings: Settings, tensors: list[Tensor | None]
) -> tuple[_pool_plan.Plan, Any, list[Tensor | None]]:
    """Takes the pool, the output and the inputs. The result keeps alive any copies that it made."""
    plan = _pool_plan.find(settings, tensors)
    if plan.copies:
        for position, dtype in plan.copies.items():
            tensor = tensors[position]
            assert tensor is not None
            tensors[position] = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
        plan = _pool_plan.find(settings, tensors)
    given: Any = tensors
    args = plan.template.fill(given[len(POOL) + 1 :], _call.current_stream(plan.device))
    for field, position in plan.addresses:
        setattr(args, field, given[position].data_ptr())
    return plan, args, tensors


def _advance(
    settings: Settings, pool: tuple[Tensor | None, ...], out: Tensor, inputs: list[Tensor]
) -> None:
    plan, args, _alive = _prepare(settings, [*pool, out, *inputs])
    plan.template.advance(args, out)


def _advance_traced(*arguments: Any) -> None:
    pool, rest = arguments[: len(POOL)], arguments[len(POOL) :]
    out, inputs, op, names, option_names, values, *choices = rest
    options = tuple(zip(option_names.split(","), values, strict=False))
    _advance(Settings(op, tuple(names.split(",")), options, *choices), pool, out, inputs)


def _fold(*arguments: Any) -> None:
    *pool, op, sizes, v_first, null_index = arguments
    absent = [None] * (len(POOL) + 1 - len(pool))
    settings = Settings(op, (), (), v_first, null_index, sizes=tuple(sizes))
    _, args, _alive = _prepare(settings, [*pool, *absent])
    c.recurd_ops_fold(args)


def _check_devices(states: Tensor, *arguments: Any) -> None:
    """Stands in for the kernels under a tracer, and wherever one tensor is on the meta device."""
    for argument in arguments:
        for each in argument if isinstance(argument, list) else [argument]:
            if isinstance(each, Tensor) and each.device != states.device:
                raise InvalidError(
                    f"a tensor is on {each.device}, but states is on {states.device}"
                )


def _register(name: str, function: Any, parameters: str) -> None:
    pool = "Tensor(a!) states, Tensor(b!)? conv_states, Tensor(c!)? rings, Tensor indices"
    schema = f"({pool}, Tensor? num_accepted_tokens, {parameters}) -> ()"
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, ("cpu", "cuda"), function)
    torch.library.register_fake(name, _check_devices)


_register(
    "recurd::advance",
    _advance_traced,
    "Tensor? cu_seqlens, Tensor? has_initial_state, Tensor? checkpoint_tokens, "
    "Tensor? checkpoint_indices, Tensor(d!) out, Tensor[] inputs, str op, str names, "
    "str option_names, float[] option_values, bool state_v_first, int null_index, bool draft, "
    "SymInt shortest, SymInt longest, bool deterministic, bool always_defer, str? kernel, "
    "str? context_parallel",
)
_register("recurd::fold", _fold, "str op, int[] sizes, bool state_v_first, int null_index")
