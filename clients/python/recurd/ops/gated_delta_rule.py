"""The gated delta rule. For each token, with a state S of [K, V] for each value head:

S <- exp(g) S,    S <- S + beta k (v - S'k)',    o = scale S'q
"""

from typing import Any

from torch import Tensor

from recurd._errors import UnsupportedError
from recurd.ops._operator import Operator, Results, check_gate

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
]

_OPERATOR = Operator(
    "gated_delta_rule",
    ("q", "k", "v", "g", "beta", "A_log", "dt_bias"),
    "scale",
    "use_qk_l2norm_in_kernel",
    "use_gate_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths.

    q and k are [B, T, H, K], v is [B, T, Hv, V], and g and beta are [B, T, Hv]. With `cu_seqlens`,
    B is 1 and T holds N packed sequences. States are [N, Hv, K, V], or [N, Hv, V, K] with
    `state_v_first`.

    Returns the output and the final state, which is None unless `output_final_state` is set.
    `output_h` adds a third result: the float32 state before each chunk of 64 tokens, as
    [B, chunks, Hv, K, V]. `auto_cp=False` keeps long sequences from being cut into parallel parts.
    `chunk_indices`, `use_graph` and `max_num_seqs` are not needed: any call can be captured.
    """
    check_gate(use_gate_in_kernel, A_log, dt_bias)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    inputs, options = (q, k, v, g, beta, A_log, dt_bias), (scale, *flags, allow_neg_eigval)
    kwargs.update(state_v_first=state_v_first, cp_context=cp_context)
    kwargs["return_intermediate_states"] = return_intermediate_states
    return _OPERATOR.chunk(
        inputs, options, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, kwargs
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32. Shapes are as in `chunk_gated_delta_rule`.

    q, k and v may differ in type here. The output has that of v.
    """
    check_gate(use_gate_in_kernel, A_log, dt_bias)
    if gk is not None or gv is not None:
        raise UnsupportedError("gk and gv are not supported; is beta in gk's place? Name it: beta=")
    if isinstance(beta, Tensor) and beta.dim() == 4:
        raise UnsupportedError("a beta for each value channel is not supported: give [B, T, Hv]")
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    inputs, options = (q, k, v, g, beta, A_log, dt_bias), (scale, *flags, allow_neg_eigval)
    kwargs["state_v_first"] = state_v_first
    return _OPERATOR.recurrent(
        inputs, options, initial_state, output_final_state, cu_seqlens, kwargs
    )


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
