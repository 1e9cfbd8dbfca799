"""The chat's loop and its commands."""

from __future__ import annotations

import argparse
import contextlib
import re
import signal
import sys
import threading
from typing import Any

import recurd
from recurd.chat._dialogue import Dialogue
from recurd.transformers import Cache, Engine

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RECALLED_TURNS = 2
_HELP = """\
/open NAME   go to another conversation, or begin one
/fork NAME   go on in a copy of this conversation
/undo        take back the last message and its reply
/save        store this conversation now; leaving it does so too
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
        self._prefix = f"chat/{engine.model.name}/"
        self._enter(arguments.name, engine.cache(self._prefix + arguments.name))

    def _enter(self, name: str, cache: Cache) -> None:
        self._dialogue = Dialogue(self._engine, self._tokenizer, cache)
        self._name, self._changed = name, False
        turns = self._dialogue.turns
        note(
            f"{name}: {len(turns)} turns, {cache.positions[0]} tokens" if turns else f"{name}: new"
        )
        for turn in turns[-_RECALLED_TURNS:] if sys.stdin.isatty() else []:
            _show(f"{name}> {turn.message}\n{turn.reply}")

    def _leave(self) -> None:
        if self._changed:
            try:
                self._save("")
            except recurd.StorageError as error:
                note(f"{self._name} lasts only as long as the daemon: {error}")

    def run(self) -> None:
        try:
            while (line := self._ask()) not in ("/quit", "/exit"):
                try:
                    self._obey(line)
                except (recurd.UnavailableError, recurd.OutcomeUnknownError):
                    raise
                except recurd.Error as error:
                    note(str(error))
        finally:
            self._leave()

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
        word, _, name = line[1:].partition(" ")
        plain = {"undo": self._undo, "save": self._save, "list": self._list}
        named = {"open": self._open, "new": self._open, "fork": self._fork, "delete": self._delete}
        if word.lower() in named and not name:
            note(f"/{word} needs a name")
        elif command := (plain | named).get(word.lower()):
            command(name.strip())
        else:
            print(_HELP, file=sys.stderr)

    def _say(self, message: str) -> None:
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
            speed = self._dialogue.say(message, stream, arguments.system, **settings)
        except BaseException:
            with contextlib.suppress(recurd.Error):
                self._dialogue.recover()
            raise
        finally:
            signal.signal(signal.SIGINT, former)
            _show("")
        self._changed = True
        rate = f" at {speed.written / speed.written_s:.1f} tokens/s" if speed.written else ""
        note(
            f"read {speed.read} tokens at {speed.read / speed.read_s:.0f} tokens/s, "
            f"wrote {speed.written + 1}{rate}"
        )

    def _open(self, name: str) -> None:
        self._leave()
        self._enter(name, self._engine.cache(self._prefix + name))

    def _fork(self, name: str) -> None:
        self._leave()
        branch = self._dialogue.cache.fork(self._prefix + name)
        branch.checkpoint(self._dialogue.cache.attachments()[0])
        self._enter(name, branch)
        self._changed = True

    def _undo(self, _: str) -> None:
        if not self._dialogue.turns:
            note("there is nothing to undo")
            return
        note(f"took back: {self._dialogue.undo().message}")
        self._changed = True

    def _save(self, _: str) -> None:
        self._dialogue.save()
        self._changed = False
        note(f"saved {self._name}")

    def _list(self, _: str) -> None:
        for each in self._engine.model.client.sequences(self._engine.model):
            if each.id.startswith(self._prefix):
                _show(f"{each.id.removeprefix(self._prefix)}\t{each.position} tokens")

    def _delete(self, name: str) -> None:
        if name == self._name:
            note("open another conversation first")
            return
        self._engine.model.client.delete(self._prefix + name)
        note(f"deleted {name}")
