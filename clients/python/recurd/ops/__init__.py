"""recurd's kernels with no daemon, under flash-linear-attention's names and signatures.

They take PyTorch tensors, on a GPU or the CPU, and compute no gradients.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "recurd.ops needs PyTorch: pip install torch", name="torch"
    ) from error

from recurd.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
]
