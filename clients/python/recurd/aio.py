"""The client for asyncio: the same calls, awaited.

    async with await recurd.aio.connect() as client:
        sequence = await (await client.model("qwen")).open("chat-17")
        o = await sequence.advance(0, q=q, k=k, v=v, g=g, beta=beta)

Calls are sent in the order in which they start, and the advances of many tasks are in flight at
once. Cancelling a task does not take back an advance that has been sent. Each object's `sync` is
its blocking counterpart.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import numpy as np
import numpy.typing as npt

import recurd
from recurd import _advance, _arrays, _checks, _files
from recurd._arrays import ArrayT
from recurd._cargo import Tokens
from recurd._worker import Worker

__all__ = ["Client", "Model", "Sequence", "connect", "serve"]

P = ParamSpec("P")
T = TypeVar("T")
Awaited = Coroutine[Any, Any, T]


def _for_worker(value: Any) -> Any:
    """An argument as the blocking client takes it. The worker's thread does not share the calling
    thread's stream, so a GPU's tensor is copied to the host here, and its pools are waited for."""
    if isinstance(value, Mapping):
        return {name: _for_worker(each) for name, each in value.items()}
    if isinstance(value, Model | Sequence):
        return value.sync
    if isinstance(value, recurd.Tensors):
        _arrays.synchronize(value.device)
    return value.cpu() if _arrays.is_torch(value) and value.is_cuda else value


def _awaited(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Awaited[T]]:
    """A method of the blocking client, as a coroutine that runs it on the worker's thread."""
    return _wrapped(method, lambda _, result: result)


def _wrapped(
    method: Callable[Concatenate[Any, P], Any], wrap: Callable[[Any, Any], T]
) -> Callable[Concatenate[Any, P], Awaited[T]]:
    """The same for a method that returns a handle, which `wrap(self, handle)` makes awaitable."""

    @functools.wraps(method)
    async def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound = functools.partial(method, self.sync, *map(_for_worker, args), **_for_worker(kwargs))
        return wrap(self, await self._worker.run(bound))

    return run


def _blocking(sequences: Iterable[Sequence | None]) -> list[recurd.Sequence | None]:
    return [
        _for_worker(each) for each in _checks.items("sequences", sequences, "a list of sequences")
    ]


def _connector(function: Callable[P, recurd.Client]) -> Callable[P, Awaited[Client]]:
    @functools.wraps(function)
    async def run(*args: P.args, **kwargs: P.kwargs) -> Client:
        return Client(await asyncio.to_thread(function, *args, **kwargs))

    return run


connect = _connector(recurd.connect)
serve = _connector(recurd.serve)


@_checks.signatures
class Client:
    """See `recurd.Client`."""

    def __init__(self, sync: recurd.Client) -> None:
        self.sync = sync
        self.url = sync.url
        self._worker = Worker()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    close = _awaited(recurd.Client.close)
    ping = _awaited(recurd.Client.ping)
    info = _awaited(recurd.Client.info)
    undefine = _awaited(recurd.Client.undefine)
    delete = _awaited(recurd.Client.delete)
    models = _awaited(recurd.Client.models)
    backup = _awaited(recurd.Client.backup)
    stats = _awaited(recurd.Client.stats)
    metrics = _awaited(recurd.Client.metrics)
    prefetch = _awaited(recurd.Client.prefetch)
    buffer = _awaited(recurd.Client.buffer)
    define = _wrapped(recurd.Client.define, lambda self, model: Model(self, model))
    model = _wrapped(recurd.Client.model, lambda self, model: Model(self, model))

    async def sequences(
        self, model: str | Model | None = None, **conditions: str | None
    ) -> list[recurd.SequenceInfo]:
        return await self._worker.run(lambda: self.sync.sequences(_for_worker(model), **conditions))

    async def prefixes(
        self, model: str | Model | None = None, *, salt: str | None = None
    ) -> list[recurd.PrefixInfo]:
        return await self._worker.run(lambda: self.sync.prefixes(_for_worker(model), salt=salt))

    async def erase(
        self, model: str | Model | None = None, **conditions: str | None
    ) -> recurd.Erased:
        return await self._worker.run(lambda: self.sync.erase(_for_worker(model), **conditions))

    async def advance_many(self, advances: Iterable[recurd.Advance]) -> list[Any]:
        return await self._worker.carry(_advance.many(self.sync, advances))


@_checks.signatures
class Model:
    """See `recurd.Model`."""

    def __init__(self, client: Client, sync: recurd.Model) -> None:
        self.client = client
        self.sync = sync
        self.name = sync.name
        self.revision = sync.revision
        self.deterministic = sync.deterministic
        self.layers = sync.layers
        self._worker = client._worker

    open = _wrapped(recurd.Model.open, lambda self, sequence: Sequence(self, sequence))
    lookup = _wrapped(recurd.Model.lookup, lambda self, sequence: Sequence(self, sequence))
    import_state = _wrapped(recurd.Model.import_state, lambda self, made: Sequence(self, made))
    match = _awaited(recurd.Model.match)
    missing_pages = _awaited(recurd.Model.missing_pages)

    async def commit(self, sequences: Iterable[Sequence | None], counts: Tokens) -> None:
        await self._worker.run(self.sync.commit, _blocking(sequences), _for_worker(counts))

    async def advance(
        self, layer: int, sequences: Iterable[Sequence | None], **keywords: Any
    ) -> Any:
        advance = recurd.Advance(self.sync, layer, _blocking(sequences), **keywords)
        call = _advance.one(advance)
        return await self._worker.carry(call)


@_checks.signatures
class Sequence:
    """See `recurd.Sequence`."""

    def __init__(self, model: Model, sync: recurd.Sequence) -> None:
        self.model = model
        self.sync = sync
        self.id = sync.id
        self._worker = model.client._worker

    @property
    def positions(self) -> tuple[int, ...]:
        return self.sync.positions

    @property
    def position(self) -> int:
        return self.sync.position

    @property
    def drafted(self) -> int:
        return self.sync.drafted

    @property
    def found_in(self) -> str | None:
        return self.sync.found_in

    refresh = _awaited(recurd.Sequence.refresh)
    set_state = _awaited(recurd.Sequence.set_state)
    get_window = _awaited(recurd.Sequence.get_window)
    set_window = _awaited(recurd.Sequence.set_window)
    get_spare = _awaited(recurd.Sequence.get_spare)
    set_spare = _awaited(recurd.Sequence.set_spare)
    commit = _awaited(recurd.Sequence.commit)
    checkpoint = _awaited(recurd.Sequence.checkpoint)
    save = _awaited(recurd.Sequence.save)
    checkpoints = _awaited(recurd.Sequence.checkpoints)
    tokens = _awaited(recurd.Sequence.tokens)
    context = _awaited(recurd.Sequence.context)
    read_pages = _awaited(recurd.Sequence.read_pages)
    attachments = _awaited(recurd.Sequence.attachments)
    attachments_into = _awaited(recurd.Sequence.attachments_into)
    rewind = _awaited(recurd.Sequence.rewind)
    pin = _awaited(recurd.Sequence.pin)
    unpin = _awaited(recurd.Sequence.unpin)
    prefetch = _awaited(recurd.Sequence.prefetch)
    offload = _awaited(recurd.Sequence.offload)
    delete = _awaited(recurd.Sequence.delete)
    fork = _wrapped(recurd.Sequence.fork, lambda self, branch: Sequence(self.model, branch))

    async def advance(self, layer: int, **keywords: Any) -> Any:
        return await self.model.advance(layer, [self], **keywords)

    @overload
    async def get_state(
        self, layer: int, *, state_v_first: bool = ...
    ) -> npt.NDArray[np.float32]: ...

    @overload
    async def get_state(self, layer: int, *, state_v_first: bool = ..., like: ArrayT) -> ArrayT: ...

    async def get_state(self, layer: int, *, state_v_first: bool = False, like: Any = None) -> Any:
        if like is not None and not hasattr(like, "__dlpack__"):
            raise _checks.wrong_type("like", like, "an array")
        state = await self._worker.run(
            lambda: self.sync.get_state(layer, state_v_first=state_v_first)
        )
        return state if like is None else _arrays.like(like, state)

    async def export(
        self,
        path: _files.Place | None = None,
        *,
        at: int | None = None,
        state_v_first: bool = False,
        dtype: Any = None,
    ) -> bytes | None:
        return await self._worker.run(
            lambda: self.sync.export(path, at=at, state_v_first=state_v_first, dtype=dtype)
        )
