"""Gated linear attention, with a gate for each key channel, [B, T, Hv, K]:

S <- diag(exp(g)) S + k v',    o = scale S'q
"""

from typing import Any

from torch import Tensor

from recurd._errors import InvalidError, UnsupportedError
from recurd.ops._operator import Operator, Results

__all__ = ["chunk_gla", "fused_chunk_gla", "fused_recurrent_gla"]

_OPERATOR = Operator("gla", ("q", "k", "v", "g"), "scale")


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths."""
    kwargs["state_v_first"] = state_v_first
    kwargs["return_intermediate_states"] = return_intermediate_states
    return _OPERATOR.chunk(
        (q, k, v, g),
        (scale,),
        initial_state,
        output_final_state,
        cu_seqlens,
        cu_seqlens_cpu,
        kwargs,
    )


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32. The gate is called `gk` here."""
    if gv is not None:
        raise UnsupportedError("gv is not supported: gates are on the key channels")
    if kwargs.pop("g", None) is not None:
        raise InvalidError("the gate is called gk here; flash-linear-attention would ignore g")
    kwargs["state_v_first"] = state_v_first
    return _OPERATOR.recurrent(
        (q, k, v, gk),
        (scale,),
        initial_state,
        output_final_state,
        cu_seqlens,
        kwargs,
        reverse=reverse,
        out=out,
    )


fused_chunk_gla = chunk_gla
