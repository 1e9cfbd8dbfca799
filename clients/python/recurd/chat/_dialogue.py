"""One named conversation of the chat. Its turns and tokens are attachments, saved with each turn.

Tokens are only ever appended, or taken back from the end. A template may rewrite earlier turns,
which a recurrent state could follow only by reading them again, so each turn adds just the text
that the template puts between a reply and the next one. A turn that fails changes no attachment.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from recurd import FullError, StorageError
from recurd.transformers import Cache, Engine

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
_PLAIN_END = "\n\n"  # of a reply, where there is no template


@dataclass(frozen=True)
class Turn:
    start: int  # the number of tokens before it
    message: str
    reply: str
    system: str | None = None  # the system prompt, in a first turn


@dataclass(frozen=True)
class Speed:
    read: int
    read_s: float
    written: int
    written_s: float


class _Reply:
    """Shows a reply in whole characters as it comes, and is the criterion that ends it early."""

    def __init__(self, tokenizer: Any, show: Callable[[str], bool]) -> None:
        self._tokenizer, self._show = tokenizer, show
        self._tokens: list[int] = []
        self._is_cut = False
        self.prompt: list[int] = []
        self.text = ""
        self.times = [time.perf_counter()]

    def _decode(self, tokens: Any) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text.rstrip("\N{REPLACEMENT CHARACTER}").lstrip()

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self.times.append(time.perf_counter())
        text = self._decode(self._tokens)
        self._is_cut = not self._show(text[len(self.text) :])
        self.text = max(self.text, text, key=len)

    def __call__(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        is_plain = not self._tokenizer.chat_template
        ended = is_plain and _PLAIN_END in self._decode(ids[0, len(self.prompt) :])
        return torch.tensor([ended or self._is_cut], device=ids.device)


class Dialogue:
    """`warn` is told when the daemon cannot save, and the turn is only checkpointed."""

    def __init__(
        self, engine: Engine, tokenizer: Any, id: str, warn: Callable[[str], None]
    ) -> None:
        self._engine, self._tokenizer, self._id, self._warn = engine, tokenizer, id, warn
        self.turns: list[Turn] = []
        self.tokens: list[int] = []
        self._open()

    def _open(self) -> Cache:
        """Catches up with what is stored, which another chat may have added to."""
        cache = self._engine.cache(self._id)
        self.tokens = cache.tokens[0]
        self._load(cache.attachments()[0])
        return cache

    def _load(self, saved: dict[str, Any]) -> None:
        """Where no tokens were attached, they are those that the state has read."""
        record = json.loads(saved.get("turns", "{}"))
        self.turns = [Turn(**each) for each in record.get("turns", [])]
        tokens = saved["tokens"].tolist() if "tokens" in saved else self.tokens
        self.tokens = tokens[: record.get("end", 0)]

    def _attachments(self) -> dict[str, Any]:
        record = {"end": len(self.tokens), "turns": [asdict(turn) for turn in self.turns]}
        tokens = torch.tensor(self.tokens, dtype=torch.int32)
        return {"tokens": tokens, "turns": json.dumps(record).encode()}

    def _settle(self, cache: Cache) -> Cache:
        """Drops from the state whatever is not among the tokens. `seek` leaves one token out."""
        cache.seek([*self.tokens, 0])
        return cache

    def _save(self, cache: Cache) -> None:
        try:
            cache.save(self._attachments())
        except (FullError, StorageError) as error:
            cache.checkpoint(self._attachments())
            self._warn(f"this lasts only as long as the daemon: {error}")

    def save(self) -> None:
        self._save(self._settle(self._open()))

    def fork(self, id: str) -> None:
        self._save(self._settle(self._open()).fork(id))

    def undo(self) -> Turn | None:
        cache = self._open()
        if turn := self._take_back():
            self._save(self._settle(cache))
        return turn

    def _take_back(self) -> Turn | None:
        if not self.turns:
            return None
        del self.tokens[self.turns[-1].start :]
        return self.turns.pop()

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

    def _ends(self) -> set[int]:
        ends = self._engine.hf_model.generation_config.eos_token_id
        listed = ends if isinstance(ends, list) else [ends]
        return {each for each in (*listed, self._tokenizer.eos_token_id) if each is not None}

    def say(
        self,
        message: str,
        show: Callable[[str], bool],
        system: str | None,
        *,
        replace: bool = False,
        **settings: Any,
    ) -> Speed:
        """`show` gets the reply piece by piece, and returns False to cut it short.

        With `replace`, this turn takes the place of the last, once its reply is complete.
        """
        reply, ends, start = _Reply(self._tokenizer, show), self._ends(), 0

        def make_prompt(saved: dict[str, Any]) -> list[int]:
            nonlocal start, system
            self._load(saved)
            if replace and (former := self._take_back()):
                system = former.system or system
            start, reply.prompt = len(self.tokens), self.tokens + self._encode(message, system)
            return reply.prompt

        def make_attachments(tokens: list[int]) -> dict[str, Any]:
            # The next turn's text ends this one in the template's own way.
            self.tokens = reply.prompt + (tokens[:-1] if tokens[-1] in ends else tokens)
            self.turns.append(Turn(start, message, reply.text, None if start else system))
            return self._attachments()

        try:
            self._engine.turn(
                self._id,
                make_prompt,
                on_token=reply.add,
                attachments=make_attachments,
                stopping_criteria=[reply],
                eos_token_id=sorted(ends) or None,
                pad_token_id=min(ends, default=None),
                **settings,
            )
        except (FullError, StorageError):
            if len(self.tokens) <= start or not reply.prompt:  # it was not the save that failed
                raise
            self._save(self._engine.cache(self._id))
        begun, first, last = reply.times[0], reply.times[1], reply.times[-1]
        return Speed(len(reply.prompt) - start, first - begun, len(reply.times) - 2, last - first)

    def last_message(self) -> str | None:
        self._open()
        return self.turns[-1].message if self.turns else None
