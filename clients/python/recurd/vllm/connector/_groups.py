"""Sorts vLLM's cache groups into those of recurrent states and those of attention KV.

A group is a set of layers that share a block table. A request has one table for each group, and all
the tables take their blocks from one pool. A kind of layer that the connector could not restore is
refused here.
"""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import KVQuantMode

from recurd.vllm.connector._options import unsupported

OPERATORS = {"GDN_ATTN": "gated_delta_rule", "MAMBA2": "mamba2"}
"""By vLLM's kind of layer. A KDA layer is of the first kind, and its state has the same form."""


class Groups:
    """`states` and `pages` map the indices of groups to the groups."""

    def __init__(self, cache_config: Any) -> None:
        self.states: dict[int, Any] = {}
        self.pages: dict[int, Any] = {}
        self.block_count: int = cache_config.num_blocks
        for index, group in enumerate(cache_config.kv_cache_groups):
            is_recurrent = group.manager_cls is MambaManager
            (self.states if is_recurrent else self.pages)[index] = group
            for name, spec in group.kv_cache_specs.items():
                if is_recurrent:
                    _check_recurrent(name, spec)
                else:
                    _check_attention(name, spec, group.manager_cls)
        if not self.states:
            raise unsupported("this model", "it has no recurrent layers")
        self.state_block_size: int = next(iter(self.states.values())).block_size


def _check_recurrent(name: str, spec: Any) -> None:
    if spec.mamba_type.name not in OPERATORS:
        raise unsupported(f"layer {name}", f"recurd has no operator for {spec.mamba_type.name}")
    if len(spec.dtypes) != 2 or spec.dtypes[1].itemsize == 1:
        raise unsupported("this --mamba-ssm-cache-dtype", "recurd stores no quantized states")


def _check_attention(name: str, spec: Any, manager: type) -> None:
    if manager is not FullAttentionManager or spec.tokens_per_state != 1:
        raise unsupported(f"layer {name}", f"it is not full attention ({manager.__name__})")
    if spec.kv_quant_mode not in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR):
        raise unsupported(
            f"--kv-cache-dtype {spec.kv_quant_mode.name.lower()}",
            "it packs a block's tokens together; use auto or fp8",
        )
