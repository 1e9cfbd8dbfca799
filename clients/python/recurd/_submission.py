"""A request in flight, and those that nobody waits for, whose failures are reported later."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
import warnings
from collections import deque
from typing import Any

from recurd._errors import Error, OutcomeUnknownError
from recurd._library import c

_SPIN_S = 0.0005
_INTERRUPTED = OutcomeUnknownError("an interrupt came just as the reply was read")


def pause_s(waited_s: float) -> float:
    """How long to leave a call alone: not at all at first, then a small share of its age."""
    return 0 if waited_s < _SPIN_S else min(waited_s / 32, 0.005)


class Submission:
    """A recurd_call, and everything that librecurd may touch until that has been waited for."""

    def __init__(self, advances: list[Any]) -> None:
        self.pointer = ctypes.c_void_p()
        self.advances = advances
        self.error: Error | None = None
        self._lock = threading.Lock()

    def poll(self) -> bool:
        """Ends the call if that takes no waiting, and says whether it has ended."""
        with self._lock:
            if self.pointer and c.recurd_call_done(self.pointer):
                self.error = _INTERRUPTED
                pointer, self.pointer = self.pointer, ctypes.c_void_p()
                try:
                    c.recurd_wait(pointer)
                    self.error = None
                except Error as error:
                    self.error = error.with_traceback(None)  # whose frames would hold `self`
            return not self.pointer

    def wait(self) -> None:
        """Polls, because a wait inside librecurd would hold up Ctrl-C and the client's lock."""
        start = time.monotonic()
        while not self.answered():
            if pause := pause_s(time.monotonic() - start):
                time.sleep(pause)
            else:
                os.sched_yield()
        self.poll()

    def answered(self) -> bool:
        with self._lock:
            return not self.pointer or bool(c.recurd_call_done(self.pointer))

    def __del__(self) -> None:
        pointer, self.pointer = self.pointer, ctypes.c_void_p()
        if pointer and not sys.is_finalizing():
            with contextlib.suppress(Error):
                c.recurd_wait(pointer)


class Abandoned:
    """The calls that nobody will wait for, after an interrupt or for want of a reference."""

    def __init__(self) -> None:
        self._submissions: deque[Submission] = deque()

    def add(self, submission: Submission) -> None:
        self._submissions.append(submission)

    def collect(self, *, wait: bool = False) -> None:
        for _ in range(len(self._submissions)):
            try:
                submission = self._submissions.popleft()
            except IndexError:  # another thread is collecting too
                return
            try:
                if wait:
                    submission.wait()
                submission.poll()
            finally:
                if submission.pointer:
                    self.add(submission)
            if submission.error:
                message = f"an advance that nobody waited for failed: {submission.error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
