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
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
import numpy.typing as npt

import recurd
from recurd import _advance, _arrays, _checks, _files
from recurd._arrays import Array, ArrayT
from recurd._buffer import Buffer, Memory
from recurd._cargo import Attachments, Framework, Tokens
from recurd._client import Url
from recurd._layer import Source
from recurd._model import OpenMode
from recurd._sequence import Durability, Tier
from recurd._worker import Worker

__all__ = ["Client", "Model", "Sequence", "connect", "serve"]


def _on_host(value: Any) -> Any:
    """A GPU's tensor is copied here, behind this thread's stream, and not on the worker's."""
    if isinstance(value, Mapping):
        return {name: _on_host(each) for name, each in value.items()}
    return value.cpu() if _arrays.is_torch(value) and value.is_cuda else value


def _blocking(sequences: Iterable[Sequence | None]) -> list[recurd.Sequence | None]:
    listed = _checks.items("sequences", sequences, "a list of sequences")
    return [each.sync if isinstance(each, Sequence) else each for each in listed]


@_checks.signature
async def connect(
    url: Url | None = None,
    *,
    timeout: float | None = 30,
    deadline: float | None = None,
    token: str | None = None,
    token_file: Url | None = None,
    tls_ca: Url | None = None,
) -> Client:
    """See `recurd.connect`."""
    return Client(
        await asyncio.to_thread(
            recurd.connect,
            url,
            timeout=timeout,
            deadline=deadline,
            token=token,
            token_file=token_file,
            tls_ca=tls_ca,
        )
    )


@_checks.signature
async def serve(*, timeout: float | None = 30, **options: Url | float | None) -> Client:
    """See `recurd.serve`."""
    return Client(await asyncio.to_thread(recurd.serve, timeout=timeout, **options))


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

    async def close(self) -> None:
        await self._worker.run(self.sync.close)

    async def ping(self) -> None:
        await self._worker.run(self.sync.ping)

    async def info(self) -> recurd.DaemonInfo:
        return await self._worker.run(self.sync.info)

    async def define(
        self,
        name: str,
        layers: Iterable[recurd.Layer] | Source,
        *,
        revision: str = "",
        deterministic: bool = False,
    ) -> Model:
        model = await self._worker.run(
            self.sync.define, name, layers, revision=revision, deterministic=deterministic
        )
        return Model(self, model)

    async def model(self, name: str) -> Model:
        return Model(self, await self._worker.run(self.sync.model, name))

    async def undefine(self, name: str) -> None:
        await self._worker.run(self.sync.undefine, name)

    async def sequences(self, model: str | Model | None = None) -> list[recurd.SequenceInfo]:
        name = model.name if isinstance(model, Model) else model
        return await self._worker.run(self.sync.sequences, name)

    async def delete(self, id: str) -> None:
        await self._worker.run(self.sync.delete, id)

    async def stats(self) -> dict[str, int]:
        return await self._worker.run(self.sync.stats)

    async def metrics(self) -> dict[str, float]:
        return await self._worker.run(self.sync.metrics)

    async def prefetch(self, ids: Iterable[str], *, wait: bool = False) -> None:
        await self._worker.run(self.sync.prefetch, ids, wait=wait)

    async def buffer(self, nbytes: int, *, memory: Memory = "host") -> recurd.Buffer:
        return await self._worker.run(self.sync.buffer, nbytes, memory=memory)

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

    async def open(self, id: str, *, mode: OpenMode = "any") -> Sequence:
        return Sequence(self, await self.client._worker.run(self.sync.open, id, mode=mode))

    async def lookup(
        self, id: str, tokens: Tokens, *, salt: str | None = None, replace: bool = False
    ) -> Sequence:
        run = self.client._worker.run
        return Sequence(
            self, await run(self.sync.lookup, id, _on_host(tokens), salt=salt, replace=replace)
        )

    async def match(self, tokens: Tokens, *, salt: str | None = None) -> int:
        return await self.client._worker.run(self.sync.match, _on_host(tokens), salt=salt)

    async def import_state(
        self,
        id: str,
        source: _files.Place | bytes | bytearray | memoryview,
        *,
        replace: bool = False,
    ) -> Sequence:
        run = self.client._worker.run
        return Sequence(self, await run(self.sync.import_state, id, source, replace=replace))

    async def commit(self, sequences: Iterable[Sequence | None], counts: Tokens) -> None:
        await self.client._worker.run(self.sync.commit, _blocking(sequences), _on_host(counts))

    async def advance(
        self, layer: int, sequences: Iterable[Sequence | None], **keywords: Any
    ) -> Any:
        advance = recurd.Advance(self.sync, layer, _blocking(sequences), **keywords)
        call = _advance.one(advance)
        return await self.client._worker.carry(call)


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

    async def refresh(self) -> None:
        await self._worker.run(self.sync.refresh)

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

    async def set_state(
        self, layer: int, state: Array, *, state_v_first: bool = False, position: int | None = None
    ) -> None:
        await self._worker.run(
            self.sync.set_state,
            layer,
            _on_host(state),
            state_v_first=state_v_first,
            position=position,
        )

    async def get_window(self, layer: int) -> npt.NDArray[np.float32]:
        return await self._worker.run(self.sync.get_window, layer)

    async def set_window(self, layer: int, window: Array) -> None:
        await self._worker.run(self.sync.set_window, layer, _on_host(window))

    async def get_spare(self, layer: int) -> bytes:
        return await self._worker.run(self.sync.get_spare, layer)

    async def set_spare(self, layer: int, spare: Array | bytes | bytearray | memoryview) -> None:
        await self._worker.run(self.sync.set_spare, layer, _on_host(spare))

    async def commit(self, count: int) -> None:
        await self._worker.run(self.sync.commit, count)

    async def checkpoint(
        self,
        at: int | None = None,
        *,
        tokens: Tokens | None = None,
        salt: str | None = None,
        attachments: Attachments | None = None,
    ) -> int:
        cargo = _on_host({"tokens": tokens, "salt": salt, "attachments": attachments})
        return await self._worker.run(self.sync.checkpoint, at, **cargo)

    async def save(
        self,
        at: int | None = None,
        *,
        tokens: Tokens | None = None,
        salt: str | None = None,
        attachments: Attachments | None = None,
        durability: Durability = "disk",
        publish: bool = False,
    ) -> int:
        cargo = _on_host({"tokens": tokens, "salt": salt, "attachments": attachments})
        return await self._worker.run(
            self.sync.save, at, durability=durability, publish=publish, **cargo
        )

    async def checkpoints(self) -> list[recurd.CheckpointInfo]:
        return await self._worker.run(self.sync.checkpoints)

    async def tokens(self, at: int | None = None) -> list[int] | None:
        return await self._worker.run(self.sync.tokens, at)

    async def attachments(
        self, at: int | None = None, *, framework: Framework = "numpy"
    ) -> dict[str, Any]:
        return await self._worker.run(self.sync.attachments, at, framework=framework)

    async def attachments_into(self, buffer: Buffer, at: int | None = None) -> dict[str, Any]:
        return await self._worker.run(self.sync.attachments_into, buffer, at)

    async def fork(self, id: str, *, at: int | None = None) -> Sequence:
        return Sequence(self.model, await self._worker.run(self.sync.fork, id, at=at))

    async def rewind(self, position: int) -> int:
        return await self._worker.run(self.sync.rewind, position)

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

    async def pin(self) -> None:
        await self._worker.run(self.sync.pin)

    async def unpin(self) -> None:
        await self._worker.run(self.sync.unpin)

    async def prefetch(self, *, wait: bool = False) -> None:
        await self._worker.run(self.sync.prefetch, wait=wait)

    async def offload(self, tier: Tier = "host") -> None:
        await self._worker.run(self.sync.offload, tier)

    async def delete(self) -> None:
        await self._worker.run(self.sync.delete)
