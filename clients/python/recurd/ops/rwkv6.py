"""RWKV-6. w is the logarithm of the decay, [B, T, Hv, K]. The bonus u is [Hv, K] or [N, Hv, K].

o = scale (S + diag(u) k v')'r,    then S <- diag(exp(w)) S + k v'

A `scale` of -1, like None, stands for K ** -0.5.
"""

from typing import Any

from torch import Tensor

from recurd.ops._operator import Operator, Results

__all__ = ["chunk_rwkv6", "fused_recurrent_rwkv6"]

_OPERATOR = Operator("rwkv6", ("r", "k", "v", "w", "u"), "scale")


def chunk_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths."""
    inputs, options = (r, k, v, w, u), (None if scale == -1 else scale,)
    return _OPERATOR.chunk(
        inputs, options, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, kwargs
    )


def fused_recurrent_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32."""
    inputs, options = (r, k, v, w, u), (None if scale == -1 else scale,)
    return _OPERATOR.recurrent(
        inputs, options, initial_state, output_final_state, cu_seqlens, kwargs, reverse=reverse
    )
