"""An engine's memory, as the tests of pages and whole checkpoints need it."""

import dataclasses
import functools
from typing import Any

import torch
from support import LAYER

import recurd

CONVOLVED = dataclasses.replace(LAYER, conv_width=4, spare_bytes=24)
CHANNELS = 2 * 2 * 32 + 4 * 48
SLOTS, BLOCKS, BLOCK_TOKENS = 4, 12, 6


def bits(tensor: Any) -> Any:
    return tensor.cpu().contiguous().view(torch.uint8)


class Pools:
    """Two CONVOLVED layers with padded [V, K] states, and KV whose heads lie before its tokens."""

    def __init__(
        self,
        model: recurd.Model,
        device: str = "cpu",
        seed: int = 0,
        state_type: Any = torch.float32,
        head_size: int = 8,
        page_tokens: int | None = None,
    ) -> None:
        generator = torch.Generator().manual_seed(seed)

        def random(dtype: Any, *shape: int) -> Any:
            return torch.randn(shape, generator=generator).to(dtype).to(device)

        self.states = [random(state_type, SLOTS, 5, 48, 32)[:, :4] for _ in range(2)]
        self.windows = [random(torch.bfloat16, SLOTS, CHANNELS, 5).mT[:, :3] for _ in range(2)]
        self.spares = [random(torch.float16, SLOTS, 12) for _ in range(2)]
        kv = random(torch.bfloat16, 2, BLOCKS, 3, BLOCK_TOKENS, head_size)
        scales = random(torch.float8_e4m3fn, BLOCKS, BLOCK_TOKENS, 6)
        self.pages = [kv.permute(1, 3, 0, 2, 4), scales]
        self.only_pages = model.tensors(pages=self.pages, page_tokens=page_tokens)
        self._model, self._page_tokens = model, page_tokens

    @functools.cached_property
    def tensors(self) -> recurd.Tensors:
        return self._model.tensors(
            states=self.states,
            state_v_first=True,
            windows=self.windows,
            spares=self.spares,
            pages=self.pages,
            page_tokens=self._page_tokens,
        )

    def state_bits(self, slots: list[int]) -> list[Any]:
        pools = self.states, self.windows, self.spares
        return [bits(each[layer][slot]) for each in pools for layer, slot in enumerate(slots)]

    def row_bits(self, start: int, end: int, blocks: Any = range(BLOCKS)) -> list[Any]:
        """What each page tensor holds for these tokens."""
        return [bits(each)[list(blocks)].flatten(0, 1)[start:end] for each in self.pages]


def assert_equal(got: list[Any], want: list[Any]) -> None:
    assert [torch.equal(a, b) for a, b in zip(got, want, strict=True)] == [True] * len(want)
