"""The gated delta product: for each token one decay, `num_householder` delta steps, and one read.

k, v and beta have that many rows for each token, so k is [B, T * num_householder, H, K].
`cu_seqlens` counts tokens.
"""

from typing import Any

from torch import Tensor

from recurd.ops._operator import Operator, Results

__all__ = ["chunk_gated_delta_product", "fused_recurrent_gated_delta_product"]

_OPERATOR = Operator(
    "gated_delta_product",
    ("q", "k", "v", "g", "beta"),
    "scale",
    "num_householder",
    "use_qk_l2norm_in_kernel",
)


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    **kwargs: Any,
) -> Any:
    """Advances sequences with whichever kernel suits their lengths."""
    inputs, options = (q, k, v, g, beta), (scale, num_householder, use_qk_l2norm_in_kernel)
    kwargs["cp_context"] = cp_context
    return _OPERATOR.chunk(
        inputs, options, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, kwargs
    )


def fused_recurrent_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Advances sequences token by token in float32."""
    inputs, options = (q, k, v, g, beta), (scale, num_householder, use_qk_l2norm_in_kernel)
    return _OPERATOR.recurrent(
        inputs, options, initial_state, output_final_state, cu_seqlens, kwargs
    )
