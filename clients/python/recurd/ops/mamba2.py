"""Mamba2. x is [B, T, H, V], dt is [B, T, H], and B and C are [B, T, groups, K].

d = clamp(softplus(dt + dt_bias)),    S <- exp(d A) S + d B x',    y = (S'C + D x) silu(z)

The softplus is taken only with `dt_softplus`, and `dt_limit` gives the clamp's bounds.
"""

# ruff: noqa: N803 - the tensors have Mamba's names

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from recurd._errors import InvalidError
from recurd.ops import _call
from recurd.ops._operator import Operator, Results
from recurd.ops.simple_gla import chunk_simple_gla

__all__ = ["chunk_mamba2", "fused_recurrent_mamba2", "mamba_chunk_scan_combined"]

_OPERATOR = Operator(
    "mamba2", ("C", "B", "x", "z", "dt", "A", "D", "dt_bias"), "dt_softplus", "dt_min", "dt_max"
)
_NO_LIMIT = (0.0, math.inf)
_RESET_GATE = -128.0  # its exponential is 0 in float32


def _options(dt_softplus: bool, dt_limit: tuple[float, float]) -> tuple[object, ...]:
    if not isinstance(dt_limit, (tuple, list)) or len(dt_limit) != 2:
        raise InvalidError(f"dt_limit is {dt_limit!r}, but must be a least and a greatest value")
    return dt_softplus, dt_limit[0], None if dt_limit[1] == math.inf else dt_limit[1]


def chunk_mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths. States are [N, H, K, V]."""
    inputs, options = (C, B, x, z, dt, A, D, dt_bias), _options(dt_softplus, dt_limit)
    return _OPERATOR.chunk(
        inputs, options, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, kwargs
    )


def fused_recurrent_mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32."""
    inputs, options = (C, B, x, z, dt, A, D, dt_bias), _options(dt_softplus, dt_limit)
    return _OPERATOR.recurrent(
        inputs, options, initial_state, output_final_state, cu_seqlens, kwargs
    )


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """`chunk_mamba2` under mamba_ssm's signature, in which states are [batch, H, V, K].

    As there, only `seq_idx` resets the state, wherever it changes; `cu_seqlens` only tells
    `return_varlen_states` where the sequences lie. Returns y, followed by the state after the last
    token and by each packed sequence's, if asked for.
    """
    if return_varlen_states and cu_seqlens is None:
        raise InvalidError("return_varlen_states needs cu_seqlens")
    inputs = (x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit)
    states: dict[str, Any] = {
        "initial_state": initial_states,
        "output_final_state": return_final_states,
        "state_v_first": True,
    }
    if seq_idx is None:
        y, final = chunk_mamba2(*inputs, **states)
    else:
        y, final = _scan_with_resets(seq_idx, states, *inputs)
    results = [y, final] if return_final_states else [y]
    if return_varlen_states:
        assert cu_seqlens is not None
        if initial_states is not None:  # it belongs to the first sequence
            initial_states = functional.pad(
                initial_states, (0, 0) * 3 + (0, cu_seqlens.shape[0] - 2)
            )
        results.append(
            chunk_mamba2(*inputs, initial_states, True, cu_seqlens, state_v_first=True)[1]
        )
    return y if len(results) == 1 else tuple(results)


def _scan_with_resets(seq_idx: Tensor, states: dict[str, Any], *inputs: Any) -> Results:
    """Runs as simple_gla, whose gate can be steep enough to reset. Cutting the tokens into
    sequences instead would need their count, which only the GPU has."""
    x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit = inputs  # noqa: N806
    names = ("seq_idx", "x", "dt", "A", "B", "C", "D", "z", "dt_bias")
    _call.screen(names, (seq_idx, *inputs[:8]), differentiable=True)
    _options(dt_softplus, dt_limit)
    if x.dim() != 4 or seq_idx.shape != x.shape[:2] or dt.shape != x.shape[:3]:
        raise InvalidError(
            f"seq_idx, dt and x are {list(seq_idx.shape)}, {list(dt.shape)} and {list(x.shape)}, "
            "but must be [B, T], [B, T, H] and [B, T, H, V]"
        )
    step = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
    step = (functional.softplus(step) if dt_softplus else step).clamp(*dt_limit)
    begins = seq_idx != functional.pad(seq_idx, (1, 0))[:, :-1]
    gate = (step * A.float()).masked_fill(begins.unsqueeze(-1), _RESET_GATE)
    y, final = chunk_simple_gla(
        C, B, (x * step.unsqueeze(-1)).to(x.dtype), gate, scale=1.0, **states
    )
    if D is not None:
        y = y + x * D.float().reshape(x.shape[2], -1)
    if z is not None:
        y = y * functional.silu(z.float())
    return y.to(x.dtype), final
