"""Chooses the positions in a prompt at which the prefill stops for a checkpoint.

A recurrent state cannot be cut back, so a checkpoint serves only prompts that begin with all of its
tokens and have at least one more. The two classes here find the positions that later prompts are
likely to begin with.
"""

import itertools
import time
from collections import OrderedDict
from typing import Any

from vllm.logger import init_logger

from recurd.vllm.connector._prompts import Prompt

logger = init_logger("vllm.recurd")

_LONGEST_ENDING = 16
_SHORTEST_BEGINNING = 256
_REMEMBERED_PIECES = 1 << 17
_CLAIM_SECONDS = 10


class PromptEnds:
    """The stop near a prompt's end.

    It is at least one token short of the end, so that it also serves the same prompt again. Many
    chat templates end a prompt with tokens, such as `<think>`, that the next turn's prompt leaves
    out. The stop comes before those.
    """

    def __init__(self, tokenizer: Any, least_margin: int) -> None:
        self._least_margin = least_margin
        self._endings = [] if tokenizer is None else _dropped_endings(tokenizer)

    def stop(self, prompt_tokens: Any) -> int:
        margins = [len(each) for each in self._endings if prompt_tokens[-len(each) :] == each]
        return len(prompt_tokens) - max([self._least_margin, *margins])


def _dropped_endings(tokenizer: Any) -> list[list[int]]:
    """Renders two turns of a chat, and sees what the first prompt has that the second has not."""
    chat = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    endings = []
    for switches in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        try:
            first, second = (
                tokenizer.apply_chat_template(
                    turns, add_generation_prompt=True, tokenize=True, return_dict=False, **switches
                )
                for turns in (chat[:1], chat)
            )
        except Exception as error:  # a template is a program, and a model need not have one
            logger.debug("recurd: the chat template was not tried: %s", error)
            continue
        pairs = itertools.dropwhile(lambda x: x[0] == x[1], zip(first, second, strict=False))
        if 0 < len(ending := [token for token, _ in pairs]) <= _LONGEST_ENDING:
            endings.append(ending)
    return endings


class SharedBeginnings:
    """Notices that a prompt begins as a recent one did, such as with the same system prompt.

    It remembers a hash for each piece of recent prompts. A piece is a whole number of vLLM's
    blocks, because vLLM's own cache keeps states there. A collision costs only a needless
    checkpoint.
    """

    def __init__(self, block_size: int) -> None:
        self.piece_tokens = -(-_SHORTEST_BEGINNING // block_size) * block_size
        self._claimed_until: OrderedDict[int, float] = OrderedDict()

    def observe(self, prompt: Prompt) -> tuple[int, int]:
        """Returns the length of the longest beginning that was seen before, and its hash."""
        request, size = prompt.request, self.piece_tokens
        tokens = prompt.tokens(request.num_prompt_tokens - 1)
        adapter = request.lora_request and request.lora_request.lora_int_id
        key, longest = hash((request.cache_salt, adapter)), (0, 0)
        for end in range(size, len(tokens) + 1, size):
            media = [x.identifier for x in request.mm_features if x.mm_position.offset < end]
            key = hash((key, tokens[end - size : end].tobytes(), *media))
            if key in self._claimed_until:
                self._claimed_until.move_to_end(key)
                longest = end, key
            else:
                self._claimed_until[key] = 0
        while len(self._claimed_until) > _REMEMBERED_PIECES:
            self._claimed_until.popitem(last=False)
        return longest

    def claim(self, key: int) -> bool:
        """Of the prompts that arrive together with one beginning, only the first stores it."""
        now = time.monotonic()
        if self._claimed_until.get(key, 0) > now:
            return False
        self._claimed_until[key] = now + _CLAIM_SECONDS
        return True
