"""What stands in for a model's `forward`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recurd._errors import InvalidError
from recurd.transformers._cache import Cache
from recurd.transformers._conversation import UNKNOWN, Conversation
from recurd.transformers._step import Mask

if TYPE_CHECKING:
    from recurd.transformers._engine import Engine

Keywords = dict[str, Any]

# Which of these a model takes depends on its family, and on the release of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_NOT_TEXT = ("inputs_embeds", "pixel_values", "pixel_values_videos", "mm_encoder_outputs")
_BY_COLUMN = ("input_ids", "position_ids", "token_type_ids", "mm_token_type_ids")


@dataclass
class Generation:
    """A call of `generate` that is running."""

    cache: Cache
    prompt_width: int
    ends: set[int]
    """The tokens that finish a row. It is then fed padding, which its state must not take in."""
    finished: set[int] = field(default_factory=set)
    begun: bool = False


def given_cache(engine: Engine, keywords: Keywords) -> Any:
    cache = next((keywords[name] for name in CACHE_NAMES if keywords.get(name) is not None), None)
    if isinstance(cache, Cache) and cache._engine is not engine:
        raise InvalidError("the cache is of another engine: make one with this model's")
    return cache


def is_text(keywords: Keywords) -> bool:
    return all(keywords.get(name) is None for name in _NOT_TEXT)


def lead_of(keywords: Keywords) -> Any:
    """The tensor that gives the batch's rows and columns."""
    embeddings = keywords.get("inputs_embeds")
    return keywords.get("input_ids") if embeddings is None else embeddings


def columns_of(mask: Tensor) -> list[list[int]]:
    return [row.nonzero().flatten().tolist() for row in mask.cpu()]


def lend_offsets(engine: Engine, rows: list[Conversation] | None) -> None:
    """A multimodal model keeps the last prompt's rotary offsets, which are a conversation's own."""
    if hasattr(backbone := engine.hf_model.base_model, "rope_deltas"):
        offsets = rows and torch.tensor([[row.offset] for row in rows], device=engine._route.device)
        backbone.rope_deltas = offsets


def _take_offsets(engine: Engine, rows: list[Conversation]) -> None:
    if (offsets := getattr(engine.hf_model.base_model, "rope_deltas", None)) is not None:
        for place, row in enumerate(rows):
            row.offset = int(offsets[place * len(offsets) // len(rows)])


class Forward:
    """With another kind of cache, or with none while gradients are on, the model runs as before."""

    def __init__(self, engine: Engine, forward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._engine, self._forward = engine, forward
        signature = inspect.signature(forward)
        self.parameters = list(signature.parameters)
        self.cache_name = next(name for name in CACHE_NAMES if name in self.parameters)
        # Older releases' generate() can continue a cache only under a name that Mamba lacks.
        self.needs_alias = self.cache_name == "cache_params"
        if self.needs_alias:
            *named, rest = signature.parameters.values()
            alias = inspect.Parameter(
                "past_key_values", inspect.Parameter.KEYWORD_ONLY, default=None
            )
            self.__signature__ = signature.replace(parameters=[*named, alias, rest])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._engine._route.hold():
            return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        engine, keywords = self._engine, dict(zip(self.parameters, args, strict=False)) | kwargs
        cache, lead = given_cache(engine, keywords), lead_of(keywords)
        if engine._step is None and lead is not None and lead.dim() > 1:
            if isinstance(cache, Cache):
                return self._run(cache, keywords, shown=True)
            if cache is None and not torch.is_grad_enabled():
                shown = keywords.get("use_cache") is not False
                return self._run(engine._temporary_cache(len(lead)), keywords, shown=shown)
        return self._forward(*args, **kwargs)

    def _run(self, cache: Cache, keywords: Keywords, *, shown: bool) -> Any:
        """Unless the cache is `shown`, the model neither fills it nor returns it."""
        engine = self._engine
        keywords = {name: each for name, each in keywords.items() if name not in CACHE_NAMES}
        cache._check_batch(len(lead_of(keywords)))
        engine._route.settle()
        for row in cache._rows:
            row.check_ready()
        generation = engine._generation
        if generation and generation.cache is cache:
            ids, mask = _read_generated(generation, keywords)
        else:
            self.fit_past(cache, keywords)
            self._give_positions(cache, keywords)
            lend_offsets(engine, None)
            ids, mask = _read(keywords)
        kept_logits = keywords.get("logits_to_keep")
        candidates = kept_logits - 1 if isinstance(kept_logits, int) else 0
        with cache._pass(ids, mask, candidates) as engine._step, torch.no_grad():
            try:
                output = self._forward(**keywords, **{self.cache_name: cache if shown else None})
            finally:
                engine._step = None
        if not is_text(keywords):
            _take_offsets(engine, cache._rows)
        if shown and self.needs_alias and not isinstance(output, tuple):
            output.past_key_values = cache
        return output

    def fit_past(self, cache: Cache, keywords: Keywords) -> None:
        """Lays the cache out as the mask has it, or else gives the model the cache's own mask."""
        lead, mask = lead_of(keywords), keywords.get("attention_mask")
        length = lead.shape[1]
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            cache._lay_out()
        elif mask is not None and mask.shape[1] > length:
            past = mask[:, :-length]
            if (counts := past.bool().sum(1).tolist()) != cache.positions:
                raise InvalidError(
                    f"attention_mask has {counts} earlier tokens, but the cache {cache.positions}"
                )
            is_dense = cache._is_laid_out() and {*counts, cache._width} == {past.shape[1]}
            cache._lay_out(None if is_dense else columns_of(past), past.shape[1])
        else:
            cache._lay_out()
            if cache._width and (mask is not None or min(cache.positions) < cache._width):
                whole = torch.zeros(len(lead), cache._width + length, dtype=torch.long)
                for place, row in enumerate(cache._rows):
                    whole[place, row.columns] = 1
                whole[:, cache._width :] = 1 if mask is None else mask.cpu()
                keywords["attention_mask"] = whole.to(lead.device)

    def _give_positions(self, cache: Cache, keywords: Keywords) -> None:
        """The model would count on from the cache's width, which is not every row's position."""
        starts = [[len(row.tokens) + row.offset] for row in cache._rows]
        if (
            "position_ids" in self.parameters
            and keywords.get("position_ids") is None
            and any(start != cache._width for (start,) in starts)
        ):
            taken = torch.tensor(_read(keywords)[1]).cumsum(1) - 1
            positions = (torch.tensor(starts) + taken).clamp(min=0)
            keywords["position_ids"] = positions.to(lead_of(keywords).device)


def _read(keywords: Keywords) -> tuple[list[list[int]], Mask]:
    """The ids of a pass, and which of them are not padding."""
    lead, mask = lead_of(keywords), keywords.get("attention_mask")
    rows, length = lead.shape[:2]
    if length == 0:
        raise InvalidError("there is no token to read")
    ids = lead.tolist() if is_text(keywords) else [[UNKNOWN] * length] * rows
    mask = mask.get("linear_attention") if isinstance(mask, dict) else mask
    if mask is None or mask.dim() != 2:
        return ids, [[True] * length for _ in range(rows)]
    return ids, mask[:, -length:].bool().tolist()


def _read_generated(generation: Generation, keywords: Keywords) -> tuple[list[list[int]], Mask]:
    past = generation.cache._width
    if not generation.begun and lead_of(keywords).shape[1] >= generation.prompt_width:
        # Assisted generation begins with the whole prompt, whatever the cache has read of it.
        for name in _BY_COLUMN:
            if keywords.get(name) is not None:
                keywords[name] = keywords[name][..., past:]
    generation.begun = True
    ids, mask = _read(keywords)
    if past >= generation.prompt_width:
        generation.finished.update(i for i, row in enumerate(ids) if row[0] in generation.ends)
        for i in generation.finished:
            mask[i] = [False] * len(mask[i])
    return ids, mask
