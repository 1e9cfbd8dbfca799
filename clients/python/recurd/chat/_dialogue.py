"""One named conversation: its turns, and the cache that has read them.

Tokens are only ever appended. A template may rewrite earlier turns, which a recurrent state could
follow only by reading them again, so each turn adds just the text that the template puts between a
reply and the next one.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from recurd.transformers import Cache, Engine

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
_PLAIN_END = "\n\n"  # of a reply, where there is no template


@dataclass(frozen=True)
class Turn:
    start: int  # the number of tokens before it
    message: str
    reply: str


@dataclass(frozen=True)
class Speed:
    read: int
    read_s: float
    written: int
    written_s: float


class _Watcher:
    """A stopping criterion, since those see every token. It streams whole characters."""

    def __init__(self, tokenizer: Any, start: int, show: Callable[[str], bool]) -> None:
        self._tokenizer, self._start, self._show = tokenizer, start, show
        self.text = ""
        self.times = [time.perf_counter()]

    def __call__(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        text = self._tokenizer.decode(ids[0, self._start :], skip_special_tokens=True)
        text = text.rstrip("\N{REPLACEMENT CHARACTER}").lstrip()
        self.times.append(time.perf_counter())
        ended = not self._tokenizer.chat_template and _PLAIN_END in text
        go_on = self._show(text[len(self.text) :])
        self.text = max(self.text, text, key=len)
        return torch.tensor([ended or not go_on], device=ids.device)


class Dialogue:
    def __init__(self, engine: Engine, tokenizer: Any, cache: Cache) -> None:
        self._engine, self._tokenizer, self.cache = engine, tokenizer, cache
        self.recover()

    def recover(self) -> None:
        """Goes back to the end of the last turn that the daemon has a record of."""
        notes = self.cache.attachments()[0].get("turns")
        record = {} if notes is None else json.loads(notes.numpy().tobytes())
        self.turns = [Turn(**each) for each in record.get("turns", [])]
        self.cache.rewind(record.get("end", 0))

    def _notes(self) -> dict[str, bytes]:
        record = {"end": self.cache.positions[0], "turns": [asdict(turn) for turn in self.turns]}
        return {"turns": json.dumps(record).encode()}

    def save(self) -> None:
        self.cache.save(self._notes())

    def _encode(self, message: str, system: str | None) -> list[int]:
        """What follows the last reply, up to where the next begins."""
        tokenizer, first = self._tokenizer, not self.turns
        if not tokenizer.chat_template:
            before = (f"{system}\n\n" if system else "") if first else "\n\n"
            before = "" if not first and self.turns[-1].reply.endswith(_PLAIN_END) else before
            return list(
                tokenizer.encode(f"{before}User: {message}\n\nAssistant:", add_special_tokens=first)
            )
        earlier = (
            [("system", system)] * bool(system) if first else [("user", "."), ("assistant", _MARK)]
        )
        messages = [{"role": role, "content": text} for role, text in (*earlier, ("user", message))]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return list(
            tokenizer.encode(text if first else text.partition(_MARK)[2], add_special_tokens=False)
        )

    def _read(self, tokens: list[int]) -> None:
        if tokens:
            model = self._engine.hf_model
            model.base_model(torch.tensor([tokens], device=model.device), cache=self.cache)

    def say(
        self, message: str, show: Callable[[str], bool], system: str | None, **settings: Any
    ) -> Speed:
        """`show` gets the reply piece by piece, and returns False to cut it short."""
        model, start = self._engine.hf_model, self.cache.positions[0]
        prompt = torch.tensor(
            [self.cache.tokens[0] + self._encode(message, system)], device=model.device
        )
        ends = model.generation_config.eos_token_id
        ends = {*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id} - {
            None
        }
        watcher = _Watcher(self._tokenizer, prompt.shape[1], show)
        whole = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            past_key_values=self.cache,
            stopping_criteria=[watcher],
            eos_token_id=sorted(ends) or None,
            pad_token_id=min(ends, default=None),
            **settings,
        )[0].tolist()
        # The next turn's text ends this one in the template's own way.
        self._read([] if whole[-1] in ends else whole[-1:])
        self.turns.append(Turn(start, message, watcher.text))
        self.cache.checkpoint(self._notes())
        begun, first, last = watcher.times[0], watcher.times[1], watcher.times[-1]
        return Speed(prompt.shape[1] - start, first - begun, len(watcher.times) - 2, last - first)

    def undo(self) -> Turn:
        turn, tokens = self.turns.pop(), self.cache.tokens[0]
        reached = self.cache.rewind(turn.start)[0]
        self._read(tokens[reached : turn.start])  # if that turn's checkpoint has been evicted
        if self.turns:
            self.cache.checkpoint(self._notes())
        return turn
