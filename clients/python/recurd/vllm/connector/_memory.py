"""A worker's cache, as recurd sees it: states, windows and KV as strided views, by block.

The methods that change the cache queue their work on the model's stream, and do not wait for it.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.utils import copy_kv_cache_blocks_inplace

import recurd
from recurd.vllm import _pages
from recurd.vllm.connector._groups import OPERATORS, Groups
from recurd.vllm.connector._messages import Load, Place, Store

PAGE_TOKENS = 512
"""It is not vLLM's block size, so checkpoints still serve an engine whose blocks have changed."""


class _Recurrent:
    def __init__(self, layer: Any, group: int, draft_count: int) -> None:
        self.layer, self.group = layer, group
        windows, self.states = _pages.parts(layer)
        # [blocks, tokens, channels]: the window, and then one more token for each draft.
        self.inputs = windows.transpose(1, 2) if is_conv_state_dim_first() else windows
        self.window_tokens = self.inputs.shape[1] - draft_count

    def windows(self, offset: int = 0) -> torch.Tensor:
        return self.inputs[:, offset : offset + self.window_tokens]

    def describe(self) -> recurd.Layer:
        _, value_heads, value_dim, key_dim = self.states.shape
        return recurd.Layer(
            OPERATORS[self.layer.mamba_type.name],
            key_heads=(self.inputs.shape[2] - value_heads * value_dim) // (2 * key_dim),
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            conv_width=self.window_tokens + 1,
            state_type="bfloat16" if self.states.dtype == torch.bfloat16 else "float32",
        )


class _Attention:
    def __init__(self, cache: torch.Tensor, group: int, block_size: int) -> None:
        self.group = group
        self.kv = cache.transpose(1, 2)  # [kernel blocks, tokens, heads, key and value]
        self.split = block_size // self.kv.shape[1]  # a kernel may need smaller blocks


def _kernel_blocks(blocks: list[int], split: int) -> NDArray[np.int64]:
    return np.add.outer(np.multiply(blocks, split), np.arange(split)).astype(np.int64).ravel()


class Memory:
    def __init__(self, config: Any, groups: Groups, caches: dict[str, torch.Tensor]) -> None:
        layers = config.compilation_config.static_forward_context
        draft_count = config.num_spec_tokens_for_verification
        # The order is that of the names, since the groups differ with the settings.
        self._recurrent = [
            _Recurrent(layers[name], group, draft_count) for name, group in _by_name(groups.states)
        ]
        self._attention = [
            _Attention(caches[name], group, groups.pages[group].block_size)
            for name, group in _by_name(groups.pages)
        ]
        self._state_pages = [caches[name] for name, _ in _by_name(groups.states)]
        self._groups = groups

    def layers(self) -> list[recurd.Layer]:
        return [each.describe() for each in self._recurrent]

    def tensors(self, model: recurd.Model) -> recurd.Tensors:
        return model.tensors(
            states=[each.states for each in self._recurrent],
            state_v_first=True,
            windows=[each.windows() for each in self._recurrent],
            pages=[each.kv for each in self._attention],
            page_tokens=PAGE_TOKENS,
        )

    def address(self, place: Place) -> dict[str, Any]:
        """The place as `put` and `fetch` take it."""
        slots = [place.states[each.group] for each in self._recurrent]
        kinds = [(each.group, each.split) for each in self._attention]
        lists = {kind: _kernel_blocks(place.pages[kind[0]], kind[1]) for kind in set(kinds)}
        if len(lists) < 2:
            return {"slots": slots, "blocks": next(iter(lists.values()), None)}
        # A draft model's layers may have smaller blocks, and so a longer list.
        longest = max(map(len, lists.values()))
        return {"slots": slots, "blocks": [np.resize(lists[kind], longest) for kind in kinds]}

    def assemble(self, stores: list[Store]) -> None:
        """Makes each store's state blocks hold a whole state, with its window."""
        copies = [
            (source, store.place.states[group])
            for store in stores
            for group, source in (store.copy_from or {}).items()
        ]
        copy_kv_cache_blocks_inplace(self._state_pages, self._groups.block_count, copies)
        for store in stores:
            if (sources := store.window_from) is not None:
                torch._foreach_copy_(
                    [x.windows()[store.place.states[x.group]] for x in self._recurrent],
                    [x.windows(store.window_offset)[sources[x.group]] for x in self._recurrent],
                )
        self._on_rings(_pages.fold, [store.place for store in stores])

    def clear(self, loads: list[Load]) -> None:
        """Attention reads a last block past its tokens, where old bytes could be NaN."""
        for load in loads:
            for each in self._attention:
                first = load.place.pages[each.group][-1] * each.split
                each.kv[first : first + each.split].zero_()
        self._on_rings(_pages.empty_rings, [load.place for load in loads])

    def _on_rings(self, action: Any, places: list[Place]) -> None:
        blocks: dict[int, torch.Tensor] = {}
        for each in self._recurrent:
            if _pages.rings(each.layer) is None:
                continue
            if each.group not in blocks:
                numbers = list({place.states[each.group] for place in places})
                blocks[each.group] = async_tensor_h2d(numbers, each.states.device, torch.int32)
            action(each.layer, blocks[each.group])


def _by_name(groups: dict[int, Any]) -> list[tuple[str, int]]:
    return sorted((name, index) for index, group in groups.items() for name in group.layer_names)
