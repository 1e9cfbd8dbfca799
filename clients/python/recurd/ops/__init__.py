"""recurd's kernels with no daemon, under flash-linear-attention's names and signatures.

`advance` runs them in place on an engine's own pool of states.
All take PyTorch tensors, on a GPU or the CPU, and compute no gradients.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "recurd.ops needs PyTorch: pip install torch", name="torch"
    ) from error

from recurd.ops.gated_delta_product import (
    chunk_gated_delta_product,
    fused_recurrent_gated_delta_product,
)
from recurd.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from recurd.ops.gla import chunk_gla, fused_chunk_gla, fused_recurrent_gla
from recurd.ops.kda import chunk_kda, fused_recurrent_kda
from recurd.ops.mamba2 import chunk_mamba2, fused_recurrent_mamba2, mamba_chunk_scan_combined
from recurd.ops.pool import advance, fold, ring_bytes
from recurd.ops.rwkv6 import chunk_rwkv6, fused_recurrent_rwkv6
from recurd.ops.rwkv7 import (
    chunk_rwkv7,
    fused_k_rwkv7,
    fused_mul_recurrent_rwkv7,
    fused_recurrent_rwkv7,
)
from recurd.ops.simple_gla import (
    chunk_simple_gla,
    fused_chunk_simple_gla,
    fused_recurrent_simple_gla,
    parallel_simple_gla,
)

__all__ = [
    "advance",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_mamba2",
    "chunk_rwkv6",
    "chunk_rwkv7",
    "chunk_simple_gla",
    "fold",
    "fused_chunk_gla",
    "fused_chunk_simple_gla",
    "fused_k_rwkv7",
    "fused_mul_recurrent_rwkv7",
    "fused_recurrent_gated_delta_product",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_mamba2",
    "fused_recurrent_rwkv6",
    "fused_recurrent_rwkv7",
    "fused_recurrent_simple_gla",
    "mamba_chunk_scan_combined",
    "parallel_simple_gla",
    "ring_bytes",
]
