"""What stands in for a model's `forward`: it runs one pass, and adds it to the rows' histories.

A pass that the caller makes has only new tokens, and is checked and read here. One that `generate`
makes belongs to a `Generation`, which has done both for the whole prompt already.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from recurd._conversations import seeking
from recurd._conversations.conversation import Conversation
from recurd._conversations.history import History
from recurd._errors import InvalidError, UnsupportedError
from recurd.transformers._cache import Cache
from recurd.transformers._identity import unsupported_adapters
from recurd.transformers._prompt import (
    Keywords,
    Prompt,
    check_supported,
    is_multimodal,
    lead_of,
    read_prompts,
    real_of,
)
from recurd.transformers._session import Session
from recurd.transformers._step import Mask

# Which of these a model takes depends on its family, and on the release of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_BY_COLUMN = ("input_ids", "position_ids", "token_type_ids")


@dataclass
class Generation:
    """A call of `generate` that is running."""

    cache: Cache
    prompts: list[Prompt]
    """One for each row of the cache."""
    prompt_width: int
    on_prompt_end: Callable[[], None] | None = None
    """To be called with the states before the prompts' last column."""
    finished: set[int] = field(default_factory=set)
    """The rows that have ended. They are fed padding, which their states must not take in."""
    begun: bool = False


def given_cache(session: Session, keywords: Keywords) -> Any:
    cache = next((keywords[name] for name in CACHE_NAMES if keywords.get(name) is not None), None)
    if isinstance(cache, Cache) and cache._session is not session:
        raise InvalidError("the cache is of another engine: make one with this model's")
    return cache


def can_run(session: Session, cache: Any) -> bool:
    """Whether recurd can take a call with this cache, or with None. If not, the own layers run."""
    if cache is not None and not isinstance(cache, Cache):
        return False
    cause = unsupported_adapters(session.model)
    if cause and cache is not None:
        raise UnsupportedError(f"{cause} cannot be used with this cache: give generate() no cache")
    return not cause


def columns_of(mask: Tensor) -> list[list[int]]:
    return [row.nonzero()[0].tolist() for row in mask.bool().cpu().numpy()]


def fit_past(cache: Cache, keywords: Keywords) -> None:
    """Lays the cache out as the mask has it, or else gives the model the cache's own mask."""
    lead, mask = lead_of(keywords), keywords.get("attention_mask")
    length = lead.shape[1]
    if mask is not None and mask.shape[1] > length:
        past = mask[:, :-length]
        if (counts := past.bool().sum(1).tolist()) != cache.positions:
            raise InvalidError(
                f"attention_mask has {counts} earlier tokens, but the cache {cache.positions}"
            )
        is_dense = cache._is_laid_out() and {*counts, cache._width} == {past.shape[1]}
        cache._lay_out(None if is_dense else columns_of(past), past.shape[1])
        return
    cache._lay_out()
    if cache._width and (mask is not None or min(cache.positions) < cache._width):
        whole = torch.zeros(len(lead), cache._width + length, dtype=torch.long)
        for place, row in enumerate(cache._rows):
            whole[place, row.kv.columns] = 1
        whole[:, cache._width :] = 1 if mask is None else mask.cpu()
        keywords["attention_mask"] = whole.to(lead.device)


class Forward:
    """With another kind of cache, or with none while gradients are on, the daemon has no part.

    `running` is the stack of generations, which the model's and its base model's `Forward` share.
    """

    def __init__(
        self, session: Session, forward: Callable[..., Any], running: list[Generation]
    ) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._session, self._forward, self.running = session, forward, running
        signature = inspect.signature(forward)
        self._parameters = list(signature.parameters)
        self.cache_name = next(name for name in CACHE_NAMES if name in self._parameters)
        # Older releases' generate() can continue a cache only under a name that Mamba lacks.
        self.needs_alias = self.cache_name == "cache_params"
        if self.needs_alias:
            *named, rest = signature.parameters.values()
            alias = inspect.Parameter(
                "past_key_values", inspect.Parameter.KEYWORD_ONLY, default=None
            )
            self.__signature__ = signature.replace(parameters=[*named, alias, rest])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        session, keywords = self._session, dict(zip(self._parameters, args, strict=False)) | kwargs
        with session.route.lock:  # even the own layers must not run during another thread's pass
            cache, lead = given_cache(session, keywords), lead_of(keywords)
            keywords = {name: each for name, each in keywords.items() if name not in CACHE_NAMES}
            if session.step or lead is None or lead.dim() < 2:
                return self._forward(*args, **kwargs)
            if self.running and self.running[-1].cache is cache:
                return self._run_generated(self.running[-1], keywords)
            if cache is None and torch.is_grad_enabled():
                if session.model.training and keywords.get("use_cache") is None:
                    keywords["use_cache"] = (
                        False  # or the model's own layers would have to fill one
                    )
                return self._forward(**keywords)
            if not can_run(session, cache):
                return self._forward(*args, **kwargs)
            with session.call(), torch.no_grad():
                check_supported(keywords)
                if cache is None and keywords.get("use_cache") is False:
                    return self._run_once(keywords)
                return self._run_given(cache or Cache._temporary(session, len(lead)), keywords)

    def _run_once(self, keywords: Keywords) -> Any:
        """The model neither fills a cache nor returns one, so no history is needed."""
        self._session.identify(thorough=False)
        mask = real_of(keywords).tolist()
        cache = Cache._temporary(self._session, len(mask))
        with cache._pass([History() for _ in mask], mask, 0, None):
            return self._forward(**keywords)

    def _run_given(self, cache: Cache, keywords: Keywords) -> Any:
        rows, length = lead_of(keywords).shape[:2]
        cache._check_batch(rows)
        for row in cache._rows:
            seeking.prepare_to_append(row, thorough=length > 1 and row.id is not None)
        prompts = read_prompts(self._session.model, keywords, cache._histories(), whole=False)
        mask = real_of(keywords).tolist()
        fit_past(cache, keywords)
        if keywords.get("position_ids") is None:
            self._give_positions(cache, prompts, mask, keywords)
        output = self._run(cache, [each.history for each in prompts], mask, keywords)
        for row in cache._rows:
            row.firm = len(row.history)
            row.note(asked=0)
        return output

    def _run_generated(self, generation: Generation, keywords: Keywords) -> Any:
        cache, prompts, past = generation.cache, generation.prompts, generation.cache._width
        if not generation.begun and lead_of(keywords).shape[1] >= generation.prompt_width:
            # Assisted generation begins with the whole prompt, whatever the cache has read of it.
            for name in _BY_COLUMN:
                if keywords.get(name) is not None:
                    keywords[name] = keywords[name][..., past:]
        generation.begun = True

        mask = real_of(keywords).tolist()
        length = len(mask[0])
        for place in generation.finished:
            mask[place] = [False] * length
        given = keywords.get("input_ids")
        ids = [[0] * length] * len(mask) if given is None else given.tolist()
        pieces = [
            prompt.piece(len(row.history), list(itertools.compress(own, real)))
            for row, prompt, own, real in zip(cache._rows, prompts, ids, mask, strict=True)
        ]
        is_counted = keywords.get("position_ids") is not None
        is_special = is_multimodal(self._session.model) or any(x.has_own_positions for x in prompts)
        if is_special or not is_counted:
            self._give_positions(cache, prompts, mask, keywords)
        if given is not None and past < generation.prompt_width:
            self._give_vectors(cache, prompts, mask, keywords)
        ends_prompt = past + length == generation.prompt_width and not cache._speculating
        pause = generation.on_prompt_end if ends_prompt else None
        return self._run(cache, pieces, mask, keywords, pause)

    def read_alone(self, row: Conversation, prompt: Prompt, end: int, piece: int | None) -> None:
        """Reads one row's prompt up to the index `end`, in passes of at most `piece` tokens."""
        cache = Cache(self._session, [row])
        cache._lay_out()
        generation = Generation(cache, [prompt], end, begun=True)
        while (at := len(row.history)) < end:
            ids = prompt.ids[at - prompt.start : min(end, at + (piece or end)) - prompt.start]
            given = torch.tensor([ids], device=self._session.model.device)
            with torch.no_grad():
                self._run_generated(generation, {"input_ids": given, "use_cache": True})

    def _run(
        self,
        cache: Cache,
        pieces: list[History],
        mask: Mask,
        keywords: Keywords,
        pause: Callable[[], None] | None = None,
    ) -> Any:
        kept_logits = keywords.get("logits_to_keep")
        candidates = kept_logits - 1 if isinstance(kept_logits, int) else 0
        with cache._pass(pieces, mask, candidates, pause):
            output = self._forward(**keywords, **{self.cache_name: cache})
        if self.needs_alias and not isinstance(output, tuple):
            output.past_key_values = cache
        return output

    def _give_positions(
        self, cache: Cache, prompts: list[Prompt], mask: Mask, keywords: Keywords
    ) -> None:
        """A model's own count would include padding, and Bamba's would begin again at 0.

        A multimodal model takes each token's index, and then its position on three axes.
        """
        if "position_ids" not in self._parameters:
            return
        real = torch.tensor(mask)
        positions = torch.zeros(4, *real.shape, dtype=torch.long)
        for place, (at, prompt) in enumerate(zip(cache.positions, prompts, strict=True)):
            count = sum(mask[place])
            positions[0, place, real[place]] = torch.arange(at, at + count)
            positions[1:, place, real[place]] = prompt.positions(at, count)
        has_axes = is_multimodal(self._session.model) or not (positions[1] == positions[1:]).all()
        given = positions if has_axes else positions[1]
        keywords["position_ids"] = given.to(lead_of(keywords).device)

    def _give_vectors(
        self, cache: Cache, prompts: list[Prompt], mask: Mask, keywords: Keywords
    ) -> None:
        """Replaces the ids with embeddings, if some of the pass's tokens are not text."""
        embeddings = None
        for place, (at, prompt) in enumerate(zip(cache.positions, prompts, strict=True)):
            for places, vectors in prompt.vectors(at, sum(mask[place])):
                if embeddings is None:
                    embed = self._session.model.get_input_embeddings()
                    embeddings = keywords["inputs_embeds"] = embed(keywords.pop("input_ids"))
                columns = list(itertools.compress(itertools.count(), mask[place]))
                embeddings[place, [columns[i] for i in places]] = vectors.to(embeddings)
