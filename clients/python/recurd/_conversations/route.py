"""How a PyTorch model in this process reaches its sequences: attached where it can, else inline.

All use is inside `Route.hold`, which first reconnects if the daemon has restarted. Leases last only
until the outermost hold ends. So between calls the sequences are the daemon's, and any handle can
read, fork or save them. While the daemon is down, a hold raises UnavailableError.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from recurd import _checks
from recurd._attachment import Attachment, Lease
from recurd._client import Client, Model, Sequence
from recurd._errors import (
    ConflictError,
    Error,
    InvalidError,
    NotFoundError,
    UnsupportedError,
)
from recurd._layer import Layer

PathChoice = Literal["auto", "attached", "inline"]
Launch = Callable[..., torch.Tensor]
"""Advances one layer, given first, of certain sequences by packed tensors, given as keywords."""


def _free_name(client: Client, name: str, revision: str) -> str:
    """`name`, unless other weights have it. Their states must stay, until they are read again."""
    longer = f"{name[:128]}@{revision[:48]}"
    with contextlib.suppress(NotFoundError):
        if client.model(longer).revision == revision:
            return longer
    with contextlib.suppress(NotFoundError):
        if client.model(name).revision != revision:
            return longer
    return name


def _temporary_id() -> str:
    return f"temporary/{uuid.uuid4().hex}"


class Route:
    """Defines the model, and attaches to the daemon's pool if `path` and the daemon allow it."""

    def __init__(
        self,
        client: Client,
        name: str,
        layers: list[Layer],
        *,
        revision: str,
        deterministic: bool,
        device: torch.device,
        path: PathChoice,
    ) -> None:
        if not isinstance(client, Client):
            raise _checks.wrong_type("client", client, "what recurd.connect() or serve() returns")
        _checks.choice("path", path, dict.fromkeys(("auto", "attached", "inline")))
        _checks.text("name", name)
        _checks.text("revision", revision)
        self.device = device
        self.lock = threading.RLock()
        """Threads take turns at the model, also where they do not need the daemon."""
        self.restarts = 0
        """How many times the daemon has been found to have restarted."""
        self.pending: Callable[[], None] | None = None
        """Commits the draft that is pending, if any. Leases are kept until it has been called."""
        self.unwanted: collections.deque[str] = collections.deque()
        """The ids to delete. A finalizer may add to it, but must not call the daemon itself."""

        self._client, self._name, self._layers, self._wanted_path = client, name, layers, path
        self._revision, self._deterministic = revision, deterministic
        self._attachment: Attachment | None = None
        self._leases: dict[str, Lease] = {}
        self._other_revisions: dict[str, Model] = {}
        self._depth = 0
        self._closed = False
        self._connect()

    def __str__(self) -> str:
        return f"the {self.path} path" + (f" ({self._cause})" if self._cause else "")

    @property
    def path(self) -> str:
        return "attached" if self._attachment else "inline"

    def _connect(self) -> None:
        client = self._client
        try:
            self.model = client.define(
                _free_name(client, self._name, self._revision),
                self._layers,
                revision=self._revision,
                deterministic=self._deterministic,
            )
        except ConflictError as error:
            raise ConflictError(f"{error}; give this one another name or revision") from None
        defined_at = time.monotonic()
        self._cause = "it was asked for" if self._wanted_path == "inline" else ""
        try:
            self._attachment = None if self._cause else self._attach()
        except Error as error:
            if self._wanted_path == "attached" or error.status in ("unavailable", "disconnected"):
                raise
            self._cause = str(error)
        is_slow = self._wanted_path == "auto" and self._cause and self.device.type == "cuda"
        logging.getLogger("recurd").log(
            logging.WARNING if is_slow else logging.INFO, "model %r takes %s", self.model.name, self
        )
        self._defined_at = defined_at

    def _attach(self) -> Attachment:
        where = self._client.info().device
        if where.partition(":")[0] == self.device.type:
            attachment = self.model.attach()
            if attachment.device == str(self.device):
                return attachment
            where = attachment.device
            attachment.close()
        raise UnsupportedError(f"the model is on {self.device}, but the daemon is on {where}")

    def _has_restarted(self) -> bool:
        """Whether the daemon is younger than this model's definition in it."""
        uptime_s = self._client.info().uptime_ms / 1000
        if uptime_s >= time.monotonic() - self._defined_at:
            return False
        asked_at = time.monotonic()  # ask again, as the first answer may only have been slow
        return self._client.info().uptime_ms / 1000 < asked_at - self._defined_at

    def reconnect(self) -> None:
        """If the daemon has restarted, defines the model and attaches again."""
        if self._closed or not self._has_restarted():
            return
        self.restarts += 1
        self.pending = None
        self._leases.clear()
        self._other_revisions.clear()
        if attachment := self._attachment:
            self._attachment = None
            with contextlib.suppress(Error):
                attachment.close()
        self._connect()

    @contextlib.contextmanager
    def hold(self, *, even_if_closed: bool = False) -> Iterator[None]:
        """Surrounds all use of the route."""
        with self.lock:
            if self._closed and not even_if_closed:
                raise InvalidError(f'the engine of model "{self.model.name}" is closed')
            if self._depth == 0:
                self.reconnect()
            self._depth += 1
            try:
                yield
            except BaseException:
                with contextlib.suppress(Error):  # which would hide the cause
                    self._leave()
                raise
            self._leave()

    def _leave(self) -> None:
        self._depth -= 1
        if self._depth == 0 and not self.pending:
            self._release_all()

    def _release_all(self) -> None:
        with contextlib.ExitStack() as stack:  # so that one poisoned sequence holds back no other
            stack.callback(self.sweep)
            while self._leases:
                stack.callback(self._leases.popitem()[1].release)

    def close(self) -> None:
        with self.lock, contextlib.suppress(Error):
            self._closed, self.pending = True, None
            try:
                self._release_all()
            finally:
                if self._attachment:
                    self._attachment.close()

    # Sequences

    def open(self, id: str | None) -> Sequence:
        """Without an id it is temporary: it goes once it is `unwanted`, or with this process."""
        if id is None:
            return self.model.open(_temporary_id(), mode="new", temporary=True)
        return self.model.open(id)

    def fork(self, sequence: Sequence, id: str | None) -> Sequence:
        return sequence.fork(_temporary_id() if id is None else id, temporary=id is None)

    @contextlib.contextmanager
    def trial(self, **key: Any) -> Iterator[Sequence]:
        """A temporary sequence at the longest stored prefix, by the keywords of `Model.lookup`."""
        sequence = self.model.lookup(_temporary_id(), **key, temporary=True)
        try:
            yield sequence
        finally:
            self.unwanted.append(sequence.id)
            self.sweep()

    def sweep(self) -> None:
        while self.unwanted:
            id = self.unwanted.popleft()
            with contextlib.suppress(Error):
                self.release(id)
            with contextlib.suppress(Error):
                self._client.delete(id)

    def other_revisions(self) -> Iterator[Model]:
        """Other models with the same layers. Listing all sequences to find more comes last."""
        yield from list(self._other_revisions.values())
        names = {self._name, *(each.model for each in self._client.sequences())}
        for name in sorted(names - {self.model.name, *self._other_revisions}):
            try:
                model = self._client.model(name)
            except NotFoundError:
                continue
            if model.layers == self.model.layers:
                yield self._other_revisions.setdefault(name, model)

    # Advances

    def lease(self, sequence: Sequence) -> bool:
        """Leases it if the path is the attached one. False if it was leased already."""
        if sequence.id in self._leases:
            return False
        if self._attachment:
            self._leases[sequence.id] = self._attachment.lease(sequence)
        return True

    def release(self, id: str) -> None:
        if lease := self._leases.pop(id, None):
            lease.release()

    def prepare(self, sequences: list[Sequence], lengths: list[int], **fixed: Any) -> Launch:
        """Does once what every layer's advance by these numbers of tokens would repeat."""
        starts = [0, *itertools.accumulate(lengths)]
        if not (attachment := self._attachment):
            return lambda layer, **inputs: self.model.advance(
                layer, sequences, cu_seqlens=starts, **fixed, **inputs
            )
        for sequence in sequences:
            self.lease(sequence)
        numbers = [self._leases[sequence.id].slot for sequence in sequences] + starts
        steering = torch.tensor(numbers, dtype=torch.int32, device=self.device)
        slots, cu_seqlens = steering[: len(sequences)], steering[len(sequences) :]
        if set(lengths) != {1}:
            fixed.update(cu_seqlens=cu_seqlens, shortest=min(lengths), longest=max(lengths))
        return lambda layer, **inputs: attachment.advance(layer, slots, **fixed, **inputs)

    def commit(self, sequences: list[Sequence], counts: list[int]) -> None:
        if self._attachment:
            self._attachment.commit(counts)
        else:
            self.model.commit(sequences, counts)

    def settle(self) -> None:
        if self.pending:
            self.pending()
