"""How a PyTorch model in this process reaches its sequences: attached where it can, else inline.

Leases last only while the model runs, so between its calls the sequences are the daemon's, and any
handle can read, fork or save them.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import logging
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch

from recurd import _checks
from recurd._attachment import Attachment, Lease
from recurd._client import Client
from recurd._errors import ConflictError, Error, FullError, InvalidError, UnsupportedError
from recurd._layer import Layer
from recurd._model import Model
from recurd._sequence import CheckpointInfo, Sequence

PathChoice = Literal["auto", "attached", "inline"]
Launch = Callable[..., torch.Tensor]
"""Advances one layer, given first, of certain sequences by packed tensors, given as keywords."""

_SAMPLES = 64


def fingerprint(weights: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Tells checkpoints and their fine-tunes apart, from a few values of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in weights:
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        if not tensor.is_meta:
            values = tensor.detach().flatten()
            digest.update(values[:: len(values) // _SAMPLES | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def define(
    client: Client, name: str, layers: list[Layer], revision: str, deterministic: bool
) -> Model:
    if not isinstance(client, Client):
        raise _checks.wrong_type("client", client, "what recurd.connect() or serve() returns")
    try:
        return client.define(name, layers, revision=revision, deterministic=deterministic)
    except ConflictError as error:
        raise ConflictError(f"{error}; give other weights or another type another name") from None


def temporary_id() -> str:
    return f"temporary/{uuid.uuid4().hex}"


class Route:
    def __init__(self, model: Model, device: torch.device, path: PathChoice) -> None:
        _checks.choice("path", path, dict.fromkeys(("auto", "attached", "inline")))
        self.model = model
        self.device = device
        self.cause = "it was asked for" if path == "inline" else ""
        """Why the path is not the attached one."""
        self._attachment: Attachment | None = None
        try:
            self._attachment = None if path == "inline" else self._attach()
        except Error as error:
            if path == "attached":
                raise
            self.cause = str(error)
        self.path = "attached" if self._attachment else "inline"
        level = (
            logging.WARNING
            if path == "auto" and self.cause and device.type == "cuda"
            else logging.INFO
        )
        logging.getLogger("recurd").log(level, "model %r takes %s", model.name, self)

        self.pending: Callable[[], None] | None = None
        """Commits the draft that is pending, if any. Leases are kept until it has been called."""
        self.unwanted: collections.deque[Sequence] = collections.deque()
        """To be deleted. A finalizer may add to it, but must not call the daemon itself."""
        self._leases: dict[str, Lease] = {}
        self._lock = threading.RLock()
        self._depth = 0
        self._closed = False

    def __str__(self) -> str:
        return f"the {self.path} path" + (f" ({self.cause})" if self.cause else "")

    def _attach(self) -> Attachment:
        where = self.model.client.info().device
        if where.partition(":")[0] == self.device.type:
            attachment = self.model.attach()
            if attachment.device == str(self.device):
                return attachment
            where = attachment.device
            attachment.close()
        raise UnsupportedError(f"the model is on {self.device}, but the daemon is on {where}")

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Surrounds all use of the route. Threads take turns."""
        with self._lock:
            if self._closed:
                raise InvalidError(f'the engine of model "{self.model.name}" is closed')
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if self._depth == 0 and not self.pending:
                    self._let_go()

    def _let_go(self) -> None:
        with contextlib.ExitStack() as stack:  # so that one poisoned sequence holds back no other
            stack.callback(self.sweep)
            while self._leases:
                stack.callback(self._leases.popitem()[1].release)

    def sweep(self) -> None:
        while self.unwanted:
            sequence = self.unwanted.popleft()
            with contextlib.suppress(Error):
                self.release(sequence)
            with contextlib.suppress(Error):
                sequence.delete()

    def release(self, sequence: Sequence) -> None:
        if lease := self._leases.pop(sequence.id, None):
            lease.release()

    def settle(self) -> None:
        if self.pending:
            self.pending()

    def close(self) -> None:
        with self._lock, contextlib.suppress(Error):
            self._closed, self.pending = True, None
            try:
                self._let_go()
            finally:
                if self._attachment:
                    self._attachment.close()

    def prepare(self, sequences: list[Sequence], lengths: list[int], **fixed: Any) -> Launch:
        """Does once what every layer's advance by these numbers of tokens would repeat."""
        starts = [0, *itertools.accumulate(lengths)]
        if not (attachment := self._attachment):
            return lambda layer, **inputs: self.model.advance(
                layer, sequences, cu_seqlens=starts, **fixed, **inputs
            )
        for sequence in sequences:
            if sequence.id not in self._leases:
                self._leases[sequence.id] = attachment.lease(sequence)
        numbers = [self._leases[sequence.id].slot for sequence in sequences] + starts
        steering = torch.tensor(numbers, dtype=torch.int32, device=self.device)
        slots, cu_seqlens = steering[: len(sequences)], steering[len(sequences) :]
        if set(lengths) != {1}:
            fixed.update(cu_seqlens=cu_seqlens, shortest=min(lengths), longest=max(lengths))
        return lambda layer, **inputs: attachment.advance(layer, slots, **fixed, **inputs)

    def attachments(self, sequence: Sequence, checkpoint: CheckpointInfo) -> dict[str, Any]:
        """On the model's device. They go straight there, if the daemon shares it and has room."""
        if self._attachment and self.device.type == "cuda":
            with contextlib.suppress(FullError):
                buffer = self.model.client.buffer(checkpoint.attachment_bytes, memory="device")
                lent = sequence.attachments_into(buffer, checkpoint.position)
                return {name: each.clone() for name, each in lent.items()}
        on_host = sequence.attachments(checkpoint.position, framework="torch")
        return {name: each.to(self.device) for name, each in on_host.items()}

    def commit(self, sequences: list[Sequence], counts: list[int]) -> None:
        if self._attachment:
            self._attachment.commit(counts)
        else:
            self.model.commit(sequences, counts)
