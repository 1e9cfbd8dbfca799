"""The thread that makes an asyncio client's calls, so that the event loop never waits for one."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from recurd._advance import Call
from recurd._errors import ForkedError
from recurd._submission import pause_s

P = ParamSpec("P")
T = TypeVar("T")

_SHORTEST_PAUSE_S = 0.00002

# What to call, the advance to watch afterwards if any, and where the outcome goes.
_Task = tuple[Callable[[], Any], Call[Any] | None, Future[Any]]
_Tasks = queue.SimpleQueue[_Task | None]  # None ends the thread


class Worker:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._tasks = _Tasks()
        threading.Thread(target=_Loop(self._tasks).run, name="recurd", daemon=True).start()
        weakref.finalize(self, self._tasks.put, None)

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._hand_over(functools.partial(function, *args, **kwargs), None)
        return result

    async def carry(self, call: Call[T]) -> T:
        """Sends the call and awaits its reply. Other tasks go on in the meantime."""
        await self._hand_over(call._send, call)
        return call.result()

    def _hand_over(self, work: Callable[[], Any], call: Call[Any] | None) -> "asyncio.Future[Any]":
        if os.getpid() != self._process:
            raise ForkedError("this client was made before the process was forked")
        future: Future[Any] = Future()
        self._tasks.put((work, call, future))
        return asyncio.wrap_future(future)


class _Loop:
    """The thread's side. Between tasks it holds no reference that would keep the client alive."""

    def __init__(self, tasks: _Tasks) -> None:
        self._tasks = tasks
        self._in_flight: list[tuple[Call[Any], Future[Any]]] = []
        self._latest_send = 0.0

    def run(self) -> None:
        while self._take_tasks():
            self._deliver()

    def _take_tasks(self) -> bool:
        pause = max(pause_s(time.monotonic() - self._latest_send), _SHORTEST_PAUSE_S)
        with contextlib.suppress(queue.Empty):
            task = self._tasks.get(timeout=pause if self._in_flight else None)
            for _ in range(self._tasks.qsize()):
                if task is None:
                    break
                self._start(*task)
                task = self._tasks.get_nowait()
            if task is None:
                return False
            self._start(*task)
        return True

    def _start(self, work: Callable[[], Any], call: Call[Any] | None, future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            result = work()
        except Exception as error:
            future.set_exception(error)
            return
        if call is None:
            future.set_result(result)
        else:
            self._in_flight.append((call, future))
            self._latest_send = time.monotonic()

    def _deliver(self) -> None:
        waiting = []
        for call, future in self._in_flight:
            if call._submission.poll():
                future.set_result(None)
            else:
                waiting.append((call, future))
        self._in_flight = waiting
