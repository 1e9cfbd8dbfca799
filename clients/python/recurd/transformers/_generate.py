"""What stands in for a model's `generate`. Its prompts are whole conversations.

Each row is confirmed with the daemon and moved to its best checkpoint. Rows that are behind then
read alone until all are at one column, and transformers does the rest. It is shown only text, as
`Forward` adds the images and positions to each pass. A prompt that edits its conversation raises
InvalidError before anything changes. After an exception the same call can be made again. A named
conversation ends in a checkpoint with its KV, which the daemon then saves by itself.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from recurd._conversations import seeking, storing
from recurd._errors import InvalidError, UnsupportedError
from recurd.transformers._cache import Cache
from recurd.transformers._forward import (
    CACHE_NAMES,
    Generation,
    can_run,
    columns_of,
    fit_past,
    given_cache,
)
from recurd.transformers._prompt import (
    MEDIA_NAMES,
    Keywords,
    Prompt,
    check_supported,
    is_multimodal,
    lead_of,
    read_prompts,
)
from recurd.transformers._session import Session

_SPECULATION = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


def prepare_cache(own: Callable[..., Any], config: Any, keywords: Keywords, *args: Any) -> None:
    """Keeps an older release from adding a cache of its own beside the one under the alias."""
    if not isinstance(keywords.get("past_key_values"), Cache):
        own(config, keywords, *args)


class _ReportingCriteria(transformers.StoppingCriteriaList):
    """Tells a generation which of its rows have ended, whatever ended them."""

    finished: set[int]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        done = super().__call__(*args, **kwargs)
        self.finished.update(done.nonzero().flatten().tolist())
        return done


def get_stopping_criteria(
    own: Callable[..., Any],
    running: list[Generation],
    generation_config: Any,
    *args: Any,
    **more: Any,
) -> Any:
    """Rows are padded only if there is a token that ends a text, and only outside beam search."""
    criteria = own(generation_config, *args, **more)
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    is_ours = running and not running[-1].begun and len(running[-1].prompts) > 1
    if not (is_ours and pads and (generation_config.num_beams or 1) == 1):
        return criteria
    reporting = _ReportingCriteria(criteria)
    reporting.finished = running[-1].finished
    return reporting


class _Settings:
    """What a call's keywords and generation configs say about how it will read its prompt."""

    def __init__(self, keywords: Keywords, *configs: Any) -> None:
        self._keywords, self._configs = keywords, configs
        self.copies = max(self["num_beams"] or 1, self["num_return_sequences"] or 1)
        self.piece = self["prefill_chunk_size"]
        self.may_skip = not (self["output_hidden_states"] or self["output_attentions"])
        """Whether a part of the prompt may be left out of transformers' own pass."""
        speculates = any(self[name] is not None for name in _SPECULATION)
        self.reads_ahead = self.may_skip and bool(self.copies > 1 or self.piece or speculates)
        """Whether all of the prompt but its last column is read before transformers begins."""

    def __getitem__(self, name: str) -> Any:
        if name in self._keywords:
            return self._keywords[name]
        values = (getattr(each, name, None) for each in self._configs)
        return next((value for value in values if value is not None), None)


class Generate:
    def __init__(self, session: Session, generate: Callable[..., Any]) -> None:
        functools.update_wrapper(self, generate, updated=())
        self._session, self._generate = session, generate

    def __call__(
        self, inputs: Any = None, generation_config: Any = None, *args: Any, **keywords: Any
    ) -> Any:
        if inputs is not None:
            keywords["input_ids"] = inputs
        session = self._session
        settings = _Settings(keywords, generation_config, session.model.generation_config)
        cache, lead = given_cache(session, keywords), lead_of(keywords)
        has_own = settings["cache_implementation"] or settings["is_assistant"]
        wants_none = lead is None or has_own or settings["use_cache"] is False
        if (cache is None and wants_none) or not can_run(session, cache):
            with session.route.lock:
                return self._generate(None, generation_config, *args, **keywords)
        if lead is None:
            raise InvalidError("generate() needs a prompt: the whole conversation, as input_ids")

        ids = [row.id for row in cache._rows] if cache else []
        with session.conversations.turn_on(ids), session.call():
            if cache:
                cache._sync()
            output = (
                self.run(  # no variable holds a temporary cache, so it goes before the call ends
                    cache or Cache._temporary(session, len(lead)),
                    generation_config,
                    args,
                    keywords,
                    may_edit=False,
                )
            )
            for row in cache._rows if cache else []:
                if row.id is not None:
                    storing.hand_back(row)
            return output

    @torch.no_grad()
    def run(
        self, cache: Cache, config: Any, args: tuple[Any, ...], keywords: Keywords, may_edit: bool
    ) -> Any:
        """Generates on rows that have just been confirmed."""
        model, lead = self._session.model, lead_of(keywords)
        settings = _Settings(keywords, config, model.generation_config)
        if settings["token_healing"]:
            raise UnsupportedError("token_healing changes the prompt: do that before generate()")
        cache._check_batch(len(lead))
        if keywords.get("attention_mask") is None:
            keywords["attention_mask"] = _infer_mask(cache, lead, settings)
        check_supported(keywords)
        width = keywords["attention_mask"].shape[1]
        if width > lead.shape[1]:  # only the mask has the earlier tokens
            prompts = self._follow(cache, keywords)
        else:
            prompts = self._seek(cache, keywords, settings, may_edit)
            self._read_to_one_column(cache, prompts, keywords["attention_mask"], settings)

        generation = self._plan(cache, prompts, width, settings.copies)
        hidden = (*CACHE_NAMES, *(MEDIA_NAMES if is_multimodal(model) else ()))
        keywords = {name: each for name, each in keywords.items() if name not in hidden}
        name = "past_key_values" if model.forward.needs_alias else model.forward.cache_name
        keywords |= {name: generation.cache, "use_cache": True}
        if settings.piece and cache._width:  # some releases would cut up the whole prompt again
            keywords["prefill_chunk_size"] = None
        if is_multimodal(model):
            model.base_model.rope_deltas = None  # those of another call may not even fit this batch

        model.forward.running.append(generation)
        try:
            output = self._generate(None, config, *args, **keywords)
        finally:
            model.forward.running.pop()
            generation.cache._speculating = False
            self._session.route.settle()
        for row in cache._rows:
            row.firm = len(row.history)
        return output

    def _follow(self, cache: Cache, keywords: Keywords) -> list[Prompt]:
        for row in cache._rows:
            seeking.prepare_to_append(row, thorough=row.id is not None)
            row.note(asked=0)
        fit_past(cache, keywords)
        return read_prompts(self._session.model, keywords, cache._histories(), whole=False)

    def _seek(
        self, cache: Cache, keywords: Keywords, settings: _Settings, may_edit: bool
    ) -> list[Prompt]:
        prompts = read_prompts(self._session.model, keywords, cache._histories(), whole=True)
        for row, prompt in zip(cache._rows, prompts, strict=True):
            if not prompt.ids:
                raise InvalidError(f'the prompt of "{row.name}" has only padding')
            if not may_edit:
                seeking.check_continues(row, prompt.history)
        for row, prompt in zip(cache._rows, prompts, strict=True):
            seeking.seek(row, prompt.history[:-1], look_up=settings.may_skip)
            row.note(asked=len(prompt.ids))
            if len(row.history) < prompt.borrowed_until:
                raise InvalidError(
                    f'conversation "{row.name}" must be read again from token {len(row.history)}, '
                    "but its images were not given: give them with the whole conversation"
                )
        return prompts

    def _read_to_one_column(
        self, cache: Cache, prompts: list[Prompt], mask: Tensor, settings: _Settings
    ) -> None:
        columns = columns_of(mask)
        reached = [own[at - 1] + 1 for own, at in zip(columns, cache.positions, strict=True) if at]
        width = mask.shape[1] - 1 if settings.reads_ahead else max(reached, default=0)
        columns = [own[: bisect.bisect_left(own, width)] for own in columns]
        for row, prompt, own in zip(cache._rows, prompts, columns, strict=True):
            if len(row.history) < len(own):
                self._session.model.base_model.forward.read_alone(
                    row, prompt, len(own), settings.piece
                )
        cache._lay_out(columns, width)

    def _plan(self, cache: Cache, prompts: list[Prompt], width: int, copies: int) -> Generation:
        """Marks the prompts' end now if the rows are there, and otherwise has the pass do it."""
        route, rows = self._session.route, list(cache._rows)

        def mark() -> None:
            for row, prompt in zip(rows, prompts, strict=True):
                row.mark(prompt.start + len(prompt.ids) - 1)

        generation = Generation(cache, prompts, width)
        if cache._width == width - 1:
            for row in rows:
                route.release(row.sequence.id)  # so that a fork shares the mark's state
            mark()
        elif route.model.deterministic or any(row.id is not None for row in rows):
            generation.on_prompt_end = mark  # a pause moves the last bits, so all make it or none
        if copies > 1:  # the beams are forks, and the named sequences stay at the prompt
            beams = cache._copy([row.branch(None) for row in rows])
            beams.batch_repeat_interleave(copies)
            generation = Generation(beams, [x for x in prompts for _ in range(copies)], width)
        return generation


def _infer_mask(cache: Cache, lead: Tensor, settings: _Settings) -> Tensor:
    """The padding token is padding, unless it also ends a text, or the model has generated it."""
    pad, ends = settings["pad_token_id"], settings["eos_token_id"]
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    if pad is None or lead.dim() != 2 or pad in ends or any(pad in row for row in cache.tokens):
        return torch.ones(lead.shape[:2], dtype=torch.long, device=lead.device)
    mask: Tensor = (lead != pad).long()
    return mask
