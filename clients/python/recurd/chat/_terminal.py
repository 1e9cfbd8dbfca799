"""The chat's loop and its commands. A command that fails prints why, and the loop goes on."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import threading
from typing import Any

import recurd
from recurd.chat._dialogue import Dialogue
from recurd.transformers import Engine

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RECALLED_TURNS = 2
_HELP = """\
/open NAME   go to another conversation, or begin one
/fork NAME   go on in a copy of this conversation
/retry       ask for another reply to the last message
/edit TEXT   replace the last message, and its reply
/undo        take back the last message and its reply
/save        store this conversation again; every turn does so too
/list        name the conversations
/delete NAME delete another conversation
/quit        or Ctrl-D. Ctrl-C cuts a reply short. Begin a message with // for a /"""


def _show(text: str, end: str = "\n") -> None:
    """A model's text must not steer the terminal."""
    print(_CONTROLS.sub("", text), end=end, flush=True)


def note(text: str) -> None:
    print(f"[{_CONTROLS.sub('', text)}]", file=sys.stderr, flush=True)


class Terminal:
    def __init__(self, engine: Engine, tokenizer: Any, arguments: argparse.Namespace) -> None:
        self._engine, self._tokenizer, self._arguments = engine, tokenizer, arguments
        self._model_name = engine.model.name.rpartition("@")[0]  # without its revision
        self._open(arguments.name)

    def _stored(self) -> dict[str, recurd.SequenceInfo]:
        """This model's conversations by name, whichever weights saved them.

        An id is chat/MODEL/NAME. Some have @REVISION after the model.
        """
        pattern = re.compile(rf"chat/{re.escape(self._model_name)}(?:@[0-9a-f]+)?/(.*)", re.DOTALL)
        found: dict[str, recurd.SequenceInfo] = {}
        for each in self._engine.model.client.sequences():
            if match := pattern.fullmatch(each.id):
                name = match[1]
                found[each.id if name in found else name] = each
        return found

    def _id(self, name: str) -> str:
        stored = self._stored().get(name)
        return stored.id if stored else f"chat/{self._model_name}/{name}"

    def _open(self, name: str) -> None:
        self._dialogue = Dialogue(self._engine, self._tokenizer, self._id(name), note)
        self._name, turns, tokens = name, self._dialogue.turns, self._dialogue.tokens
        note(f"{name}: {len(turns)} turns, {len(tokens)} tokens" if turns else f"{name}: new")
        for turn in turns[-_RECALLED_TURNS:] if sys.stdin.isatty() else []:
            _show(f"{name}> {turn.message}\n{turn.reply}")

    def run(self) -> None:
        while (line := self._ask()) not in ("/quit", "/exit"):
            try:
                self._obey(line)
            except (recurd.UnavailableError, recurd.OutcomeUnknownError):
                raise
            except recurd.Error as error:
                note(str(error))

    def _ask(self) -> str:
        try:
            return input(f"{self._name}> " if sys.stdin.isatty() else "").strip().lstrip("\ufeff")
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            return "/quit"

    def _obey(self, line: str) -> None:
        if not line.startswith("/") or line.startswith("//"):
            if line:
                self._say(line.removeprefix("/"))
            return
        word, _, rest = line[1:].partition(" ")
        word = word.lower()
        plain = {"retry": self._retry, "undo": self._undo, "save": self._save, "list": self._list}
        named = {"open": self._open, "new": self._open, "fork": self._fork, "delete": self._delete}
        if word in plain:
            plain[word]()
        elif word not in (*named, "edit"):
            print(_HELP, file=sys.stderr)
        elif not rest:
            note("/edit needs the new message" if word == "edit" else f"/{word} needs a name")
        else:
            named.get(word, self._retry)(rest.strip())

    def _say(self, message: str, *, replace: bool = False) -> None:
        arguments, cut = self._arguments, threading.Event()
        settings: dict[str, Any] = {"max_new_tokens": arguments.max_new_tokens}
        if arguments.temperature is not None:
            settings["do_sample"] = arguments.temperature > 0
            settings |= {"temperature": arguments.temperature} if arguments.temperature else {}

        def stream(text: str) -> bool:
            _show(text, end="")
            return not cut.is_set()

        # An interrupt between two layers would cost the whole turn.
        former = signal.signal(signal.SIGINT, lambda *_: cut.set())
        try:
            speed = self._dialogue.say(
                message, stream, arguments.system, replace=replace, **settings
            )
        finally:
            signal.signal(signal.SIGINT, former)
            _show("")
        rate = f" at {speed.written / speed.written_s:.1f} tokens/s" if speed.written else ""
        note(
            f"read {speed.read} tokens at {speed.read / speed.read_s:.0f} tokens/s, "
            f"wrote {speed.written + 1}{rate}"
        )

    def _retry(self, edited: str | None = None) -> None:
        if (message := self._dialogue.last_message()) is None:
            note("there is no message yet")
        else:
            self._say(edited or message, replace=True)

    def _fork(self, name: str) -> None:
        self._dialogue.fork(self._id(name))
        self._open(name)

    def _undo(self) -> None:
        turn = self._dialogue.undo()
        note(f"took back: {turn.message}" if turn else "there is nothing to undo")

    def _save(self) -> None:
        self._dialogue.save()
        note(f"saved {self._name}")

    def _list(self) -> None:
        for name, each in sorted(self._stored().items()):
            _show(f"{name}\t{each.position} tokens")

    def _delete(self, name: str) -> None:
        if name == self._name:
            note("open another conversation first")
            return
        self._engine.model.client.delete(self._id(name))
        note(f"deleted {name}")
