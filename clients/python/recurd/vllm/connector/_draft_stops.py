"""Rejects the drafts that follow a stop token or the token limit, on the GPU.

vLLM accepts such drafts, and its scheduler cuts them from the reply. Under async scheduling the
next step has by then overwritten the state at the stop, and continued from a token that the reply
does not have. With those drafts rejected, that step leaves the state that `_finish` looks for. No
reply changes, since only tokens past its end are touched.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d

from recurd.vllm.connector import _hooks

_STOP_TOKENS = 7  # a request that ends at a further one only goes without its last checkpoint
_NO_TOKEN = -2


class DraftStops:
    def __init__(self, runner: Any) -> None:
        self._requests = runner.req_states
        self._longest = runner.max_model_len
        # For each of the runner's requests: the greatest length, and then the stop tokens.
        self._limits = torch.zeros(
            (runner.max_num_reqs, 1 + _STOP_TOKENS), dtype=torch.int32, device=runner.device
        )
        _hooks.wrap(runner, "add_requests", self._add_requests)
        _hooks.wrap(runner, "sample", self._sample)

    def _add_requests(self, add: Callable[[Any], None], step: Any) -> None:
        add(step)
        for new in step.scheduled_new_reqs:
            sampling = new.sampling_params
            stops = [sampling.eos_token_id, *sorted(sampling.stop_token_ids_set)]
            stops = [each for each in stops if each is not None] + [_NO_TOKEN] * _STOP_TOKENS
            longest = min(new.prompt_len + sampling.max_tokens, self._longest)
            row = self._limits[self._requests.req_id_to_index[new.req_id]]
            async_tensor_h2d([longest, *stops[:_STOP_TOKENS]], out=row)

    def _sample(self, sample: Callable[..., Any], hidden: Any, batch: Any, grammar: Any) -> Any:
        output, sampled, rejected = sample(hidden, batch, grammar)
        if batch.num_draft_tokens:
            limits = self._limits[batch.idx_mapping]
            goes_on = (output.sampled_token_ids[:, :, None] != limits[:, None, 1:]).all(2)
            room = limits[:, 0] - self._requests.total_len.gpu[batch.idx_mapping]
            allowed = torch.minimum(goes_on.cumprod(1).sum(1) + 1, room.clamp(min=1))
            excess = (sampled - allowed).clamp(min=0)
            sampled -= excess
            rejected += excess
        return output, sampled, rejected
