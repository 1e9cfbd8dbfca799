"""What stands in for a model's `forward` and `generate`."""

from __future__ import annotations

import bisect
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
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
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


def _given_cache(engine: Engine, keywords: Keywords) -> Any:
    cache = next((keywords[name] for name in _CACHE_NAMES if keywords.get(name) is not None), None)
    if isinstance(cache, Cache) and cache._engine is not engine:
        raise InvalidError("the cache is of another engine: make one with this model's")
    return cache


def _is_text(keywords: Keywords) -> bool:
    return all(keywords.get(name) is None for name in _NOT_TEXT)


def _lead(keywords: Keywords) -> Any:
    """The tensor that gives the batch's rows and columns."""
    embeddings = keywords.get("inputs_embeds")
    return keywords.get("input_ids") if embeddings is None else embeddings


def _as_set(ids: Any) -> set[int]:
    return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())


def _columns(mask: Tensor) -> list[list[int]]:
    return [row.nonzero().flatten().tolist() for row in mask.cpu()]


def _lend_offsets(engine: Engine, rows: list[Conversation] | None) -> None:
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
        self.cache_name = next(name for name in _CACHE_NAMES if name in self.parameters)
        # Older releases look for Mamba's cache under both names, and refuse one that is not here.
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
        cache, lead = _given_cache(engine, keywords), _lead(keywords)
        if engine._step is None and lead is not None and lead.dim() > 1:
            if cache is None and not torch.is_grad_enabled():
                cache = engine._temporary_cache(len(lead))
            if isinstance(cache, Cache):
                return self._run(cache, keywords)
        return self._forward(*args, **kwargs)

    def _run(self, cache: Cache, keywords: Keywords) -> Any:
        engine = self._engine
        keywords = {name: each for name, each in keywords.items() if name not in _CACHE_NAMES}
        cache._check_batch(len(_lead(keywords)))
        engine._route.settle()
        for row in cache._rows:
            row.check_ready()
        generation = engine._generation
        if generation and generation.cache is cache:
            ids, mask = _read_generated(generation, keywords)
        else:
            self._fit_past(cache, keywords)
            self._give_positions(cache, keywords)
            _lend_offsets(engine, None)
            ids, mask = _read(keywords)
        kept_logits = keywords.get("logits_to_keep")
        candidates = kept_logits - 1 if isinstance(kept_logits, int) else 0
        with cache._pass(ids, mask, candidates) as engine._step, torch.no_grad():
            try:
                output = self._forward(**keywords, **{self.cache_name: cache})
            finally:
                engine._step = None
        if not _is_text(keywords):
            _take_offsets(engine, cache._rows)
        if self.needs_alias and not isinstance(output, tuple):
            output.past_key_values = cache
        return output

    def _fit_past(self, cache: Cache, keywords: Keywords) -> None:
        """Lays the cache out as the mask has it, or else gives the model the cache's own mask."""
        lead, mask = _lead(keywords), keywords.get("attention_mask")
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
            cache._lay_out(None if is_dense else _columns(past), past.shape[1])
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
            keywords["position_ids"] = positions.to(_lead(keywords).device)


def _read(keywords: Keywords) -> tuple[list[list[int]], Mask]:
    """The ids of a pass, and which of them are not padding."""
    lead, mask = _lead(keywords), keywords.get("attention_mask")
    rows, length = lead.shape[:2]
    if length == 0:
        raise InvalidError("there is no token to read")
    ids = lead.tolist() if _is_text(keywords) else [[UNKNOWN] * length] * rows
    mask = mask.get("linear_attention") if isinstance(mask, dict) else mask
    if mask is None or mask.dim() != 2:
        return ids, [[True] * length for _ in range(rows)]
    return ids, mask[:, -length:].bool().tolist()


def _read_generated(generation: Generation, keywords: Keywords) -> tuple[list[list[int]], Mask]:
    past = generation.cache._width
    if not generation.begun and _lead(keywords).shape[1] >= generation.prompt_width:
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

        cache, lead = _given_cache(engine, keywords), _lead(keywords)
        has_own = setting("cache_implementation") or setting("is_assistant")
        if cache is None and lead is not None and setting("use_cache") is not False and not has_own:
            cache = engine._temporary_cache(len(lead))
        if not isinstance(cache, Cache):
            return self._generate(None, config, *args, **keywords)
        if lead is None:
            raise InvalidError("generate() needs a prompt: the whole conversation, as input_ids")

        copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        wants_all = setting("output_hidden_states") or setting("output_attentions")
        width = self._meet_prompts(cache, keywords, skip=not wants_all, early=copies > 1)
        _lend_offsets(engine, cache._rows if cache._width else None)
        working = cache
        if copies > 1:  # the beams are forks, and the named sequences stay at the prompt
            working = cache.fork()
            working.batch_repeat_interleave(copies)
        ends = _as_set(setting("eos_token_id") if (setting("num_beams") or 1) == 1 else None)
        keywords = {name: each for name, each in keywords.items() if name not in _CACHE_NAMES}
        names = [model.forward.cache_name, *["past_key_values"] * model.forward.needs_alias]
        keywords |= dict.fromkeys(names, working) | {"use_cache": True}

        outer, engine._generation = engine._generation, Generation(working, width, ends)
        try:
            return self._generate(None, config, *args, **keywords)
        finally:
            engine._generation, working._speculating = outer, False
            engine._route.settle()

    def _meet_prompts(self, cache: Cache, keywords: Keywords, *, skip: bool, early: bool) -> int:
        """Brings all rows to one column of their prompts: the last but one if `early`.

        `skip` allows a prompt to be left out of `generate`'s own pass. Returns the prompts' width.
        """
        lead, mask = _lead(keywords), keywords.get("attention_mask")
        cache._check_batch(len(lead))
        self._engine._route.settle()
        if mask is None:
            keywords["attention_mask"] = mask = self._infer_mask(cache, keywords)
        if mask.shape[1] > lead.shape[1] or not _is_text(keywords):
            if mask.shape[1] == lead.shape[1]:
                cache.rewind()
                cache._lay_out()
            else:
                self._engine.hf_model.forward._fit_past(cache, keywords)
            return int(mask.shape[1])

        prompts, columns = cache._prompts(lead, mask), _columns(mask)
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
                self._read_alone(row, unread)
        cache._lay_out(columns, width)
        return int(lead.shape[1])

    def _infer_mask(self, cache: Cache, keywords: Keywords) -> Tensor:
        """The padding token is padding, unless it also ends a text, or the model has said it."""
        lead, config = _lead(keywords), self._engine.hf_model.generation_config
        pad = keywords.get("pad_token_id", config.pad_token_id)
        ends = _as_set(keywords.get("eos_token_id", config.eos_token_id))
        if pad is None or lead.dim() != 2 or pad in ends or any(pad in row for row in cache.tokens):
            return torch.ones(lead.shape[:2], dtype=torch.long, device=lead.device)
        mask: Tensor = (lead != pad).long()
        return mask

    def _read_alone(self, row: Conversation, tokens: list[int]) -> None:
        ids = torch.tensor([tokens], device=self._engine._route.device)
        self._engine.hf_model.base_model(ids, cache=Cache(self._engine, [row]))
