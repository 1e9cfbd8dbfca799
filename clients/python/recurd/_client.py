"""A client, its models and their sequences, which make and refer to one another.

Dropping one never deletes anything in the daemon. Their larger groups of calls are inherited from
`_listings`, `_transfer`, `_states` and `_checkpoints`.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from recurd import _advance, _cargo, _checks, _files, _layer, _operands, _records
from recurd._advance import Advance, Call
from recurd._attachment import Attachment
from recurd._buffer import Buffer, Memory
from recurd._cargo import Context, Tokens
from recurd._checkpoints import CheckpointCalls
from recurd._daemon import Daemon
from recurd._errors import InvalidError, UnsupportedError
from recurd._layer import Layer
from recurd._library import Handle, c, decode
from recurd._listings import ListingCalls
from recurd._states import StateCalls
from recurd._transfer import TransferCalls

Url = str | os.PathLike[str]
OpenMode = Literal["any", "existing", "new"]
Tier = Literal["host", "disk"]

_OPEN_FLAGS = {"any": 0, "existing": c.RECURD_OPEN_EXISTING, "new": c.RECURD_OPEN_NEW}


@dataclass(frozen=True)
class DaemonInfo:
    """What `recurd-cli info` shows. The counts from `requests` to `tokens` run from the start."""

    version: str
    device: str
    device_name: str
    fallback_cause: str
    mps: bool
    uptime_ms: int
    connections: int
    models: int
    sequences: int
    leases: int
    buffers: int
    max_sequences: int
    max_message_bytes: int
    budget_bytes: int
    overhead_bytes: int
    slot_bytes: int
    device_buffer_bytes: int
    free_bytes: int
    host_buffer_bytes: int
    requests: int
    failures: int
    launches: int
    launched_rows: int
    tokens: int


@_checks.signatures
class Client(ListingCalls):
    """From `connect` or `serve`. Threads may share one. Its handles keep it alive."""

    def __init__(
        self,
        url: Url | None,
        timeout: float | None,
        daemon: Daemon | None,
        *,
        deadline: float | None = None,
        token: str | None = None,
        token_file: Url | None = None,
        tls_ca: Url | None = None,
    ) -> None:
        address = _checks.optional_path("url", url)
        if not isinstance(token, str | None) or (token and (not token.isascii() or "\0" in token)):
            raise InvalidError("token must be a str of ASCII characters")  # never quoted
        options = c.recurd_connect_options(
            timeout_ms=_checks.milliseconds("timeout", timeout),
            deadline_ms=_checks.milliseconds("deadline", deadline),
            token=None if token is None else token.encode(),
            token_file=_checks.optional_path("token_file", token_file),
            tls_ca=_checks.optional_path("tls_ca", tls_ca),
        )
        handle = Handle(c.recurd_close)
        c.recurd_connect(address, options, handle.receiver)

        super().__init__(handle)
        self.url = os.fsdecode(c.recurd_url(handle))
        self.daemon = daemon
        """The private daemon, if `serve` made this client."""
        self._timeout = timeout
        self._deadline = deadline

    def __repr__(self) -> str:
        return f"<recurd.Client {self.url}>"

    def __reduce__(self) -> NoReturn:
        """Models and sequences come here too, since they hold their client."""
        raise UnsupportedError(
            "a client and its handles cannot be pickled or deep-copied; pass on the client's url "
            "and the sequence's id, and connect and open again"
        )

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the private daemon, if any. The connection closes when the last handle has gone."""
        self._open_handle = None
        if self.daemon:
            self.daemon.stop()
        self._abandoned.collect()

    @property
    def timeout(self) -> float | None:
        """The seconds that each request may take, or None for no limit."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        c.recurd_set_timeout(self._handle, _checks.milliseconds("timeout", seconds))
        self._timeout = seconds

    @property
    def deadline(self) -> float | None:
        """An advance that waits this many seconds in the daemon raises `ExpiredError` instead."""
        return self._deadline

    @deadline.setter
    def deadline(self, seconds: float | None) -> None:
        c.recurd_set_deadline(self._handle, _checks.milliseconds("deadline", seconds))
        self._deadline = seconds

    def ping(self) -> None:
        c.recurd_ping(self._handle)

    def info(self) -> DaemonInfo:
        struct = c.recurd_daemon_info()
        c.recurd_info(self._handle, struct)
        return _records.copy(DaemonInfo, struct)

    def define(
        self,
        name: str,
        layers: Iterable[Layer] | _layer.Source,
        *,
        revision: str = "",
        deterministic: bool = False,
    ) -> Model:
        """Defines a model. Doing so again is harmless, unless the definitions differ.

        `layers` may be whatever `preset` takes, such as "qwen3.5-9b" or a folder.
        A `deterministic` model's results are bit-equal whatever the batch and the path.
        """
        keep: list[object] = []
        listed = _layer.listed(layers)
        structs = (c.recurd_layer * len(listed))(*(_layer.to_struct(each, keep) for each in listed))
        definition = c.recurd_model_definition(
            name=_checks.text("name", name),
            revision=_checks.text("revision", revision),
            layers=structs,
            layer_count=len(structs),
            deterministic=_checks.flag("deterministic", deterministic),
        )
        handle = Handle(c.recurd_model_release)
        c.recurd_define(self._handle, definition, handle.receiver)
        return Model(self, handle)

    def model(self, name: str) -> Model:
        """A model that is defined already."""
        handle = Handle(c.recurd_model_release)
        c.recurd_find_model(self._handle, _checks.text("name", name), handle.receiver)
        return Model(self, handle)

    def undefine(self, name: str) -> None:
        """Makes the daemon forget a model that has no sequences."""
        c.recurd_undefine(self._handle, _checks.text("name", name))

    def stats(self) -> dict[str, int]:
        """The cache's counters, such as "host_used_bytes"."""
        return _records.named_values(c.recurd_counter_fn, c.recurd_stats, self._handle)

    def metrics(self) -> dict[str, float]:
        """What /metrics shows, by names such as 'recurd_errors_total{status="busy"}'."""
        return _records.named_values(c.recurd_sample_fn, c.recurd_metrics, self._handle)

    def prefetch(self, ids: Iterable[str], *, wait: bool = False) -> None:
        """Starts to bring sequences to the device, ahead of their next advance."""
        texts = [_checks.text("an id", id) for id in _checks.items("ids", ids, "a list of ids")]
        array = (ctypes.c_char_p * len(texts))(*texts)
        c.recurd_prefetch(self._handle, array, len(texts), _checks.flag("wait", wait))

    def delete(self, id: str) -> None:
        """Deletes a sequence."""
        c.recurd_delete(self._handle, _checks.text("id", id))

    def buffer(self, nbytes: int, *, memory: Memory = "host") -> Buffer:
        """Zeroed memory for the shared path, on the host or on the daemon's device."""
        return Buffer(self, nbytes, memory)

    def advance_many(self, advances: Iterable[Advance]) -> list[Any]:
        """Runs several advances in one request, which is accepted whole or not at all."""
        return _advance.many(self, advances)._run()

    def submit_many(self, advances: Iterable[Advance]) -> Call[list[Any]]:
        """Like `advance_many`, but returns once the request has been sent."""
        return _advance.many(self, advances)._send()


@_checks.signatures
class Model(TransferCalls):
    """From `Client.define` or `Client.model`."""

    client: Client

    def __repr__(self) -> str:
        return f"<recurd.Model {self.name!r} of {len(self.layers)} layers>"

    def open(self, id: str, *, mode: OpenMode = "any", temporary: bool = False) -> Sequence:
        """Creates the sequence with a zero state, or resumes it. `mode` can rule out either.

        The daemon deletes a `temporary` one when this client's connection closes, however that is.
        """
        handle = Handle(c.recurd_sequence_release)
        flags = _checks.choice("mode", mode, _OPEN_FLAGS)
        flags |= c.RECURD_TEMPORARY * _checks.flag("temporary", temporary)
        c.recurd_open(self._handle, _checks.text("id", id), flags, handle.receiver)
        return Sequence(self, id, handle)

    def lookup(
        self,
        id: str,
        tokens: Tokens,
        *,
        salt: str | None = None,
        context: Context = (),
        replace: bool = False,
        temporary: bool = False,
    ) -> Sequence:
        """Creates a sequence at the longest checkpoint whose token ids `tokens` begins with.

        Its `position` says how many of them that covers, and is 0 if no checkpoint matches. With
        `replace`, a sequence of that id gives way. `temporary` is as for `open`.
        """
        handle = Handle(c.recurd_sequence_release)
        flags = c.RECURD_REPLACE * _checks.flag("replace", replace)
        flags |= c.RECURD_TEMPORARY * _checks.flag("temporary", temporary)
        self._look(_checks.text("id", id), tokens, salt, context, flags, handle.receiver)
        return Sequence(self, id, handle)

    def match(self, tokens: Tokens, *, salt: str | None = None, context: Context = ()) -> int:
        """How many of the tokens `lookup` would cover."""
        return self._look(None, tokens, salt, context, 0, None)

    def _look(
        self,
        id: bytes | None,
        tokens: Tokens,
        salt: str | None,
        context: Context,
        flags: int,
        receiver: int | None,
    ) -> int:
        keep: list[object] = []
        prefix, matched = _cargo.prefix(tokens, salt, context, keep), ctypes.c_int64()
        c.recurd_lookup(self._handle, id, prefix, flags, receiver, ctypes.byref(matched))
        return matched.value

    def import_state(
        self,
        id: str,
        source: _files.Place | bytes | bytearray | memoryview,
        *,
        replace: bool = False,
    ) -> Sequence:
        """Creates a sequence from what `Sequence.export` gave: a file's path, or its bytes."""
        name, flags = _checks.text("id", id), c.RECURD_REPLACE * _checks.flag("replace", replace)
        data, handle = _files.read(source), Handle(c.recurd_sequence_release)
        c.recurd_import(self._handle, name, data, len(data), flags, handle.receiver)
        return Sequence(self, id, handle)

    def commit(self, sequences: Iterable[Sequence | None], counts: Tokens) -> None:
        """Each sequence keeps the first `counts[i]` of its drafted tokens, and drops the rest."""
        rows, kept = self._check_members(sequences), _operands.host_integers("counts", counts)
        if len(kept) != len(rows):
            raise InvalidError(f"there are {len(rows)} sequences, but {len(kept)} counts")
        pairs = [(row._handle.pointer, count) for row, count in zip(rows, kept, strict=True) if row]
        handles = (ctypes.c_void_p * len(pairs))(*(handle for handle, _ in pairs))
        numbers = (ctypes.c_int32 * len(pairs))(*(count for _, count in pairs))
        self.client._abandoned.collect(wait=True)
        c.recurd_commit(handles, numbers, len(pairs))

    def advance(self, layer: int, sequences: Iterable[Sequence | None], **keywords: Any) -> Any:
        """Advances one layer of the sequences by their packed tokens, and returns the output.

        The operator's tensors and options are keywords. So are `cu_seqlens`, `path`, `out`,
        `kernel`, `context_parallel` and `draft`. None among the sequences is padding.
        """
        call = _advance.one(Advance(self, layer, sequences, **keywords))
        return call._run()

    def submit(
        self, layer: int, sequences: Iterable[Sequence | None], **keywords: Any
    ) -> Call[Any]:
        """Like `advance`, but returns once the request has been sent."""
        return _advance.one(Advance(self, layer, sequences, **keywords))._send()

    def attach(self, *, workspace_bytes: int | None = None) -> Attachment:
        """Maps the daemon's pool, so that this process can run the kernels on leased sequences.

        The workspace serves context parallelism, and by default also the convolution of 8,192
        16-bit tokens. An advance of more takes its room from PyTorch.
        """
        return Attachment(self, workspace_bytes)


@_checks.signatures
class Sequence(StateCalls, CheckpointCalls):
    """From `Model.open`, `Model.lookup`, `Model.import_state` or `Sequence.fork`."""

    model: Model

    def __repr__(self) -> str:
        return f"<recurd.Sequence {self.id!r} of model {self.model.name!r}>"

    @property
    def positions(self) -> tuple[int, ...]:
        """The tokens that each layer had taken in when this handle last heard from the daemon."""
        self.model.client._abandoned.collect()
        layers = range(len(self.model.layers))
        positions = tuple(c.recurd_position(self._handle, layer) for layer in layers)
        if positions[0] < 0:
            self.refresh()  # which raises the cause
        return positions

    @property
    def position(self) -> int:
        """The position of the layer that is furthest behind."""
        return min(self.positions)

    @property
    def drafted(self) -> int:
        """The most tokens that wait for a `commit` in any layer."""
        self.model.client._abandoned.collect()
        layers = range(len(self.model.layers))
        return max(int(c.recurd_drafted(self._handle, layer)) for layer in layers)

    @property
    def found_in(self) -> str | None:
        """The tier that held its state when it was opened, looked up or refreshed, if any did."""
        return decode(c.recurd_sequence_tier(self._handle)) or None

    def refresh(self) -> None:
        """Learns where the sequence is, once the requests that the daemon has accepted are done."""
        self.model.client._abandoned.collect(wait=True)
        c.recurd_refresh(self._handle)

    def advance(self, layer: int, **keywords: Any) -> Any:
        """Advances one layer by tensors of [T, H, D], and returns the output.

        The keywords are those of `Model.advance`.
        """
        return self.model.advance(layer, [self], **keywords)

    def submit(self, layer: int, **keywords: Any) -> Call[Any]:
        """Like `advance`, but returns once the request has been sent."""
        return self.model.submit(layer, [self], **keywords)

    def commit(self, count: int) -> None:
        """Keeps the first `count` tokens of each layer's draft, and drops the rest."""
        self.model.commit([self], [_checks.integer("count", count)])

    def fork(self, id: str, *, at: int | None = None, temporary: bool = False) -> Sequence:
        """Creates a branch from where the sequence is, or from its checkpoint `at` a position.

        `temporary` is as for `Model.open`.
        """
        keep: list[object] = []
        name, handle = _checks.text("id", id), Handle(c.recurd_sequence_release)
        options = c.recurd_fork_options(at=_cargo.position(at, keep), stream=self._finish_calls())
        options.temporary = _checks.flag("temporary", temporary)
        c.recurd_fork(self._handle, name, options, handle.receiver)
        return Sequence(self.model, id, handle)

    def pin(self) -> None:
        """Keeps the sequence on the device."""
        c.recurd_pin(self._handle, True)

    def unpin(self) -> None:
        c.recurd_pin(self._handle, False)

    def prefetch(self, *, wait: bool = False) -> None:
        """Starts to bring the sequence to the device, ahead of its next advance."""
        self.model.client.prefetch([self.id], wait=wait)

    def offload(self, tier: Tier = "host") -> None:
        """Moves the sequence down now, rather than when its room is needed."""
        c.recurd_offload(self._handle, _checks.text("tier", tier))

    def delete(self) -> None:
        """Deletes the sequence in the daemon."""
        self.model.client.delete(self.id)


@_checks.signature
def connect(
    url: Url | None = None,
    *,
    timeout: float | None = 30,
    deadline: float | None = None,
    token: str | None = None,
    token_file: Url | None = None,
    tls_ca: Url | None = None,
) -> Client:
    """Connects to an ipc://, tcp:// or tls:// URL; by default to RECURD_URL or the usual socket.

    `timeout` is in seconds, for connecting and for each request. For `deadline`, see
    `Client.deadline`. The rest default to RECURD_TOKEN, RECURD_TOKEN_FILE and RECURD_TLS_CA.
    """
    return Client(
        url, timeout, None, deadline=deadline, token=token, token_file=token_file, tls_ca=tls_ca
    )


@_checks.signature
def serve(*, timeout: float | None = 30, **options: Url | float | None) -> Client:
    """Starts a private daemon and connects to it. Keywords are its options: `device_memory="8G"`.

    The daemon stops when the client is closed, when the client and its handles have gone, or when
    this process ends in any way.
    """
    _checks.milliseconds("timeout", timeout)
    daemon = Daemon(options)
    try:
        tokens = options.get("token_file")
        token_file = tokens if isinstance(tokens, str | os.PathLike) else None
        return Client(daemon.url, timeout, daemon, token_file=token_file)
    except BaseException:
        daemon.stop()
        raise
