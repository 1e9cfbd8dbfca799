"""Mamba2. x is [B, T, H, V], dt is [B, T, H], and B and C are [B, T, groups, K].

d = clamp(softplus(dt + dt_bias)),    S <- exp(d A) S + d B x',    y = (S'C + D x) silu(z)

The softplus is taken only with `dt_softplus`, and `dt_limit` gives the clamp's bounds.
"""

# ruff: noqa: N803 - the tensors have Mamba's names

import math
from typing import Any

from torch import Tensor

from recurd._errors import InvalidError, UnsupportedError
from recurd.ops._operator import Operator, Results

__all__ = ["chunk_mamba2", "fused_recurrent_mamba2", "mamba_chunk_scan_combined"]

_OPERATOR = Operator(
    "mamba2", ("C", "B", "x", "z", "dt", "A", "D", "dt_bias"), "dt_softplus", "dt_min", "dt_max"
)
_NO_LIMIT = (0.0, math.inf)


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
    """`chunk_mamba2` under mamba_ssm's signature, in which states are [N, H, V, K].

    Returns y, followed by the last sequence's state and by each packed sequence's, if asked for.
    """
    if cu_seqlens is None and (seq_idx is not None or return_varlen_states):
        raise UnsupportedError("packed sequences need cu_seqlens; seq_idx alone is not supported")
    y, states = chunk_mamba2(
        *(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit),
        initial_state=initial_states,
        output_final_state=return_final_states or return_varlen_states,
        cu_seqlens=cu_seqlens,
        state_v_first=True,
    )
    results = [y]
    if return_final_states:
        results.append(states if cu_seqlens is None else states[-1:])
    if return_varlen_states:
        results.append(states)
    return y if len(results) == 1 else tuple(results)
