"""RWKV-7. w is the logarithm of the decay. Both terms take the old S:

S <- diag(exp(w)) S + b (a'S) + k v',    o = scale S'r

As in flash-linear-attention, the functions' default scales differ. None stands for K ** -0.5.
"""

from typing import Any

from torch import Tensor

from recurd.ops._key_update import update_keys
from recurd.ops._operator import Operator, Results

__all__ = ["chunk_rwkv7", "fused_k_rwkv7", "fused_mul_recurrent_rwkv7", "fused_recurrent_rwkv7"]

_OPERATOR = Operator("rwkv7", ("r", "k", "v", "a", "b", "kk", "w", "ka"), "scale")


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor | None,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: None = None,
    lower_bound: float | None = None,
    *,
    kk: Tensor | None = None,
    ka: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths. Any gate is safe.

    With `kk` in place of `b`, the arguments are those of `fused_mul_recurrent_rwkv7`.
    """
    inputs = (r, k, v, a, b, kk, w, ka)
    kwargs.update(chunk_size=chunk_size, cp_context=cp_context)
    return _OPERATOR.chunk(
        inputs, (scale,), initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, kwargs
    )


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32."""
    inputs = (r, k, v, a, b, None, w, None)
    return _OPERATOR.recurrent(
        inputs, (scale,), initial_state, output_final_state, cu_seqlens, kwargs
    )


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    ka: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Takes the unit key `kk` and the in-context rate `a`: the recurrence has -kk and kk a.

    Given `ka`, the kernel also does what `fused_k_rwkv7` does.
    """
    inputs = (r, k, v, a, None, kk, w, ka)
    return _OPERATOR.recurrent(
        inputs, (scale,), initial_state, output_final_state, cu_seqlens, kwargs, reverse=reverse
    )


def fused_k_rwkv7(
    k: Tensor,
    a: Tensor,
    ka: Tensor,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Tensor:
    """k (1 + (a - 1) ka), computed in float32. k and a are [B, T, H * K] or [B, T, H, K].

    Each token stands alone, so packed sequences need no lengths.
    """
    return update_keys(k, a, ka)
