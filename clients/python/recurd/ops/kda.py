"""Kimi delta attention: the gated delta rule with a gate for each key channel, [B, T, Hv, K].

With `use_gate_in_kernel`, g becomes -exp(A_log) softplus(g + dt_bias), or with a `lower_bound`,
lower_bound sigmoid(exp(A_log) (g + dt_bias)). `A_log` and `dt_bias` are zero unless given.
"""

from typing import Any

import torch
from torch import Tensor

from recurd._errors import InvalidError
from recurd.ops._operator import Operator, Results, check_gate

__all__ = ["chunk_kda", "fused_recurrent_kda"]

_OPERATOR = Operator(
    "kda",
    ("q", "k", "v", "g", "beta", "A_log", "dt_bias"),
    "scale",
    "use_qk_l2norm_in_kernel",
    "use_gate_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
    "lower_bound",
)


def _or_zeros(A_log: Tensor | None, g: Tensor | None) -> Tensor | None:
    """A malformed g is left for the operator to refuse."""
    if A_log is not None or not isinstance(g, Tensor):
        return A_log
    return g.new_zeros(g.shape[2:3], dtype=torch.float32)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths. Any gate is safe.

    `return_intermediate_states` is `output_h`, with the states in the type of k.
    """
    if kwargs.get("chunk_size", 64) not in (32, 64):
        raise InvalidError(f"`chunk_size` must be either 32 or 64, not {kwargs['chunk_size']!r}")
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise InvalidError("safe_gate with use_gate_in_kernel needs a lower_bound")
    check_gate(use_gate_in_kernel, A_log, dt_bias)
    A_log = _or_zeros(A_log, g) if use_gate_in_kernel else None
    bound = lower_bound if use_gate_in_kernel else None  # of a finished gate it is only a hint
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    inputs, options = (q, k, v, g, beta, A_log, dt_bias), (scale, *flags, allow_neg_eigval, bound)
    kwargs.update(state_v_first=state_v_first, cp_context=cp_context)
    kwargs["return_intermediate_states"] = return_intermediate_states
    return _OPERATOR.chunk(
        inputs, options, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, kwargs
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32."""
    check_gate(use_gate_in_kernel, A_log, dt_bias)
    A_log = _or_zeros(A_log, g) if use_gate_in_kernel else None
    bound = lower_bound if use_gate_in_kernel else None  # of a finished gate it is only a hint
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    inputs, options = (q, k, v, g, beta, A_log, dt_bias), (scale, *flags, allow_neg_eigval, bound)
    kwargs["state_v_first"] = state_v_first
    return _OPERATOR.recurrent(
        inputs, options, initial_state, output_final_state, cu_seqlens, kwargs
    )
