"""Linear attention with one gate for each head: `g` [B, T, Hv], a constant `g_gamma` [Hv], or none.

S <- exp(g) S + k v',    o = scale S'q
"""

from typing import Any

import torch
from torch import Tensor

from recurd._errors import UnsupportedError
from recurd.ops._operator import Operator, Results

__all__ = [
    "chunk_simple_gla",
    "fused_chunk_simple_gla",
    "fused_recurrent_simple_gla",
    "parallel_simple_gla",
]

_OPERATOR = Operator("simple_gla", ("q", "k", "v", "g", "g_gamma"), "scale")


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths."""
    inputs = (q, k, v, g, g_gamma)
    kwargs["state_v_first"] = state_v_first
    return _OPERATOR.chunk(
        inputs, (scale,), initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, kwargs
    )


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """The same as `chunk_simple_gla`, whose kernels are fused already."""
    inputs = (q, k, v, g, g_gamma)
    return _OPERATOR.chunk(
        inputs, (scale,), initial_state, output_final_state, cu_seqlens, None, kwargs
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32."""
    inputs = (q, k, v, g, g_gamma)
    kwargs["state_v_first"] = state_v_first
    return _OPERATOR.recurrent(
        inputs,
        (scale,),
        initial_state,
        output_final_state,
        cu_seqlens,
        kwargs,
        reverse=reverse,
        out=out,
    )


def parallel_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Returns the output from a zero state, and if asked the attention matrix, [B, Hv, T, T]."""
    if output_attentions and cu_seqlens is not None:
        raise UnsupportedError("output_attentions is not supported with cu_seqlens")
    o = _OPERATOR.chunk(
        (q, k, v, g, None), (scale,), None, False, cu_seqlens, cu_seqlens_cpu, kwargs
    )[0]
    return o, _attentions(q, k, g, scale, v.shape[2]) if output_attentions else None


def _attentions(q: Tensor, k: Tensor, g: Tensor | None, scale: float | None, heads: int) -> Tensor:
    """scale (q_i . k_j) exp(g_(j+1) + ... + g_i) for j <= i. The kernels never form it."""
    scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float())
    scores = scores.repeat_interleave(heads // q.shape[2], dim=1)
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if g is not None:
        # Each interval is summed by itself: a difference of two long sums would lose its digits.
        gates = g.float().mT.unsqueeze(-1).expand_as(scores)
        scores = scores * gates.tril(-1).cumsum(-2).exp()
    return scores.tril().to(q.dtype)
