"""What stands in for a model's `generate`."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recurd._errors import InvalidError
from recurd.transformers._cache import Cache
from recurd.transformers._conversation import Conversation
from recurd.transformers._forward import (
    CACHE_NAMES,
    Generation,
    Keywords,
    columns_of,
    given_cache,
    is_text,
    lead_of,
    lend_offsets,
)

if TYPE_CHECKING:
    from recurd.transformers._engine import Engine


def _as_set(ids: Any) -> set[int]:
    return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())


def prepare_cache(own: Callable[..., Any], config: Any, keywords: Keywords, *args: Any) -> None:
    """Keeps such a release from adding a cache of its own beside the one under the alias."""
    if not isinstance(keywords.get("past_key_values"), Cache):
        own(config, keywords, *args)


class Generate:
    """Its prompts are whole conversations, of which it reads only what the cache has not."""

    def __init__(self, engine: Engine, generate: Callable[..., Any]) -> None:
        functools.update_wrapper(self, generate, updated=())
        self._engine, self._generate = engine, generate

    def __call__(
        self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if inputs is not None:
            kwargs["input_ids"] = inputs
        with self._engine._route.hold(), torch.no_grad():
            return self._call(generation_config, args, kwargs)

    def _call(self, config: Any, args: tuple[Any, ...], keywords: Keywords) -> Any:
        engine, model = self._engine, self._engine.hf_model

        def setting(name: str) -> Any:
            if name in keywords:
                return keywords[name]
            values = (getattr(each, name, None) for each in (config, model.generation_config))
            return next((value for value in values if value is not None), None)

        cache, lead = given_cache(engine, keywords), lead_of(keywords)
        has_own = setting("cache_implementation") or setting("is_assistant")
        if cache is None and lead is not None and setting("use_cache") is not False and not has_own:
            cache = engine._temporary_cache(len(lead))
        if not isinstance(cache, Cache):
            return self._generate(None, config, *args, **keywords)
        if lead is None:
            raise InvalidError("generate() needs a prompt: the whole conversation, as input_ids")

        copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        wants_all = setting("output_hidden_states") or setting("output_attentions")
        piece = setting("prefill_chunk_size")
        width = self._meet_prompts(
            cache, keywords, skip=not wants_all, early=copies > 1 or bool(piece), piece=piece
        )
        if piece and cache._width:  # some releases would cut up the whole prompt again
            keywords["prefill_chunk_size"] = None
        lend_offsets(engine, cache._rows if cache._width else None)
        working = cache
        if copies > 1:  # the beams are forks, and the named sequences stay at the prompt
            working = cache.fork()
            working.batch_repeat_interleave(copies)
        ends = _as_set(setting("eos_token_id") if (setting("num_beams") or 1) == 1 else None)
        keywords = {name: each for name, each in keywords.items() if name not in CACHE_NAMES}
        name = "past_key_values" if model.forward.needs_alias else model.forward.cache_name
        keywords |= {name: working, "use_cache": True}

        outer, engine._generation = engine._generation, Generation(working, width, ends)
        try:
            return self._generate(None, config, *args, **keywords)
        finally:
            engine._generation, working._speculating = outer, False
            engine._route.settle()

    def _meet_prompts(
        self, cache: Cache, keywords: Keywords, *, skip: bool, early: bool, piece: int | None
    ) -> int:
        """Brings all rows to one column of their prompts: the last but one if `early`.

        `skip` allows a prompt to be left out of `generate`'s own pass. What is read here goes in
        passes of at most `piece` tokens. Returns the prompts' width.
        """
        lead, mask = lead_of(keywords), keywords.get("attention_mask")
        cache._check_batch(len(lead))
        self._engine._route.settle()
        if mask is None:
            keywords["attention_mask"] = mask = self._infer_mask(cache, keywords)
        if mask.shape[1] > lead.shape[1] or not is_text(keywords):
            if mask.shape[1] == lead.shape[1]:
                cache.rewind()
                cache._lay_out()
            else:
                self._engine.hf_model.forward.fit_past(cache, keywords)
            return int(mask.shape[1])

        prompts, columns = cache._prompts(lead, mask), columns_of(mask)
        for row, prompt in zip(cache._rows, prompts, strict=True):
            if (agreed := row.agrees_until(prompt[:-1])) < len(row.tokens):
                raise InvalidError(
                    f'sequence "{row.sequence.id}" has read {len(row.tokens)} tokens, but the '
                    f"prompt goes on from only {agreed} of them. Give generate() the whole "
                    "conversation; or call the cache's seek() with an edited one; or use a new id"
                )
        for row, prompt in zip(cache._rows, prompts, strict=True):
            if skip:
                row.look_up(prompt[:-1])
            row.rewind(len(row.tokens))
        reached = [
            own[count - 1] + 1 for own, count in zip(columns, cache.positions, strict=True) if count
        ]
        width = lead.shape[1] - 1 if early and skip else max(reached, default=0)
        columns = [own[: bisect.bisect_left(own, width)] for own in columns]
        for row, prompt, own in zip(cache._rows, prompts, columns, strict=True):
            if unread := prompt[len(row.tokens) : len(own)]:
                self._read_alone(row, unread, piece or len(unread))
        cache._lay_out(columns, width)
        return int(lead.shape[1])

    def _infer_mask(self, cache: Cache, keywords: Keywords) -> Tensor:
        """The padding token is padding, unless it also ends a text, or the model has said it."""
        lead, config = lead_of(keywords), self._engine.hf_model.generation_config
        pad = keywords.get("pad_token_id", config.pad_token_id)
        ends = _as_set(keywords.get("eos_token_id", config.eos_token_id))
        if pad is None or lead.dim() != 2 or pad in ends or any(pad in row for row in cache.tokens):
            return torch.ones(lead.shape[:2], dtype=torch.long, device=lead.device)
        mask: Tensor = (lead != pad).long()
        return mask

    def _read_alone(self, row: Conversation, tokens: list[int], piece: int) -> None:
        cache = Cache(self._engine, [row])
        for ids in torch.split(torch.tensor([tokens], device=self._engine._route.device), piece, 1):
            self._engine.hf_model.base_model(ids, cache=cache)
