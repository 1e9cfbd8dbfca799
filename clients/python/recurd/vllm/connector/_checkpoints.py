"""Decides which checkpoints a request leaves, and sees to it that vLLM computes their states.

A request's stops are chosen when its look-up has ended. The prefill is cut at each, and a store
follows that step. Another store follows the request's finish. A checkpoint that cannot be stored is
counted as skipped.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

from recurd.vllm.connector import _finish, _hooks
from recurd.vllm.connector._groups import Groups
from recurd.vllm.connector._prompts import Prompt
from recurd.vllm.connector._stops import PromptEnds, SharedBeginnings
from recurd.vllm.connector._stores import Stores

# After an abort, the client has not seen the last tokens, so no prompt will begin with them.
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class Checkpoints:
    def __init__(self, scheduler: Any, groups: Groups, stores: Stores, prompt_margin: int) -> None:
        config = scheduler.vllm_config
        self._stores, self._block_size = stores, groups.state_block_size
        self._prompt_ends = PromptEnds(
            cached_tokenizer_from_config(config.model_config),
            max(prompt_margin, config.num_prefill_lookahead_tokens),
        )
        has_blocks = groups.pages or config.cache_config.enable_prefix_caching
        self._beginnings = SharedBeginnings(config.cache_config.block_size if has_blocks else 1)

        # By request: the stops that are still to be stored, ascending; and how its drafts ended.
        self._stops: dict[str, tuple[Prompt, list[int]]] = {}
        self._sampled_and_kept: dict[str, tuple[int, int]] = {}
        self._steps: deque[Any] = deque(maxlen=config.max_concurrent_batches + 1)

        _hooks.wrap(scheduler, "_clip_prefill_chunk_end", self._clip_at_stop)
        if config.speculative_config is not None:
            _hooks.wrap(scheduler, "_update_request_with_output", self._count_sampled)

    def choose_stops(self, prompt: Prompt, match: int) -> None:
        """The daemon has the first `match` tokens."""
        end = self._prompt_ends.stop(prompt.request.prompt_token_ids)
        # A whole state for a few more tokens is not worth a place in a queue, or the extra step.
        adds_little = match and end - match < self._beginnings.piece_tokens
        stops = [] if adds_little and self._stores.has_queue() else [end]
        shared, key = self._beginnings.observe(prompt)
        if shared - match >= self._beginnings.piece_tokens and self._beginnings.claim(key):
            stops.append(shared)
        if stops := sorted({x for x in map(prompt.outside_media, stops) if x > match}):
            self._stops[prompt.request.request_id] = prompt, stops

    def follow(self, step: Any) -> None:
        """Adds the stores of the states that this step will compute."""
        counts = step.num_scheduled_tokens
        self._steps.appendleft((counts, step.scheduled_spec_decode_tokens))
        for request_id in self._stops.keys() & counts.keys():
            prompt, stops = self._stops[request_id]
            start = prompt.request.num_computed_tokens
            while stops and stops[0] <= start + counts[request_id]:
                stop = stops.pop(0)
                if stop == start + counts[request_id]:
                    self._stores.add(prompt, stop, copy=True)
                elif stop == start and stop % self._block_size == 0:
                    self._stores.add(prompt, stop)  # a hit in vLLM's own cache, which stays put
            if not stops:
                del self._stops[request_id]

    def finish(self, request: Any, prompt: Prompt | None) -> None:
        """`prompt` is None if the request can have no checkpoints."""
        request_id = request.request_id
        self._stops.pop(request_id, None)
        sampled, kept = self._sampled_and_kept.pop(request_id, (1, 1))
        # A request can also finish by the output of a step from before its preemption.
        if prompt is None or request.status not in _COMPLETED or not request.num_computed_tokens:
            return
        step = next(
            _finish.Step(counts[request_id], len(drafts.get(request_id, ())))
            for counts, drafts in self._steps
            if request_id in counts
        )
        finish = _finish.Finish(request.num_tokens, request.num_in_flight_tokens, sampled, kept)
        if state := _finish.final_state(finish, step, self._block_size):
            self._stores.add(prompt, state.position, column=state.column)
        else:
            self._stores.skip()

    def _clip_at_stop(self, clip: Callable[..., int], request: Any, start: int, count: int) -> int:
        _, stops = self._stops.get(request.request_id, (None, ()))
        for stop in stops:
            if start < stop < start + count:
                return clip(request, start, stop - start)
        return clip(request, start, count)

    def _count_sampled(
        self, update: Callable[..., Any], request: Any, tokens: list[int], **keywords: Any
    ) -> Any:
        sampled = len(tokens)  # vLLM cuts the list at the stop
        kept, stopped = update(request, tokens, **keywords)
        if stopped:
            self._sampled_and_kept[request.request_id] = sampled, len(kept)
        return kept, stopped
