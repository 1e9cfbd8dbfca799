"""Paged attention in plain PyTorch, on a cache of [blocks, KV heads, block size, key + value]."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backends import cpu_attn


class MetadataBuilder(cpu_attn.CPUAttentionMetadataBuilder):
    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Attention(cpu_attn.CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        rows = (slot_mapping >= 0).nonzero()[:, 0]  # the others are padding
        slots, block_size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)[rows]

    def forward(self, layer, query, key, value, kv_cache, batch, output, *scales, **named_scales):
        if batch is None:  # vLLM is measuring its memory
            return output.zero_()
        starts = batch.query_start_loc.tolist()
        for row in range(batch.num_reqs):
            tokens = slice(starts[row], starts[row + 1])
            if tokens.start < tokens.stop:
                blocks, length = batch.block_table_tensor[row], int(batch.seq_lens[row])
                output[tokens] = self._attend(query[tokens], kv_cache, blocks, length)
        return output

    def _attend(self, query, kv_cache, blocks, length):
        """`query` holds the last tokens of a sequence of that length."""
        used = blocks[: -(-length // kv_cache.shape[2])].long()
        history = kv_cache[used].transpose(0, 1).flatten(1, 2)[:, :length]
        keys, values = history.float().chunk(2, -1)
        visible = torch.ones(len(query), length, dtype=torch.bool).tril(length - len(query))
        heads = query.transpose(0, 1).float()
        return scaled_dot_product_attention(
            heads, keys, values, visible, scale=self.scale, enable_gqa=True
        ).transpose(0, 1)


class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return MetadataBuilder
