"""The connection to a daemon, and the calls that concern the daemon as a whole."""

from __future__ import annotations

import ctypes
import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from recurd import _advance, _checks, _layer, _records
from recurd._advance import Advance, Call
from recurd._buffer import Buffer, Memory
from recurd._daemon import Daemon
from recurd._errors import InvalidError, UnsupportedError
from recurd._layer import Layer
from recurd._library import Handle, c
from recurd._listings import BackupInfo, Erased, ModelInfo, PrefixInfo, SequenceInfo, make_filter
from recurd._model import Model

Url = str | os.PathLike[str]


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
class Client:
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

        self.url = os.fsdecode(c.recurd_url(handle))
        self.daemon = daemon
        """The private daemon, if `serve` made this client."""
        self._open_handle: Handle | None = handle
        self._timeout = timeout
        self._deadline = deadline
        self._abandoned = _advance.Abandoned()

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
    def _handle(self) -> Handle:
        handle = self._open_handle
        if handle is None:
            raise InvalidError("the client is closed")
        return handle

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

    def models(self) -> list[ModelInfo]:
        """The models that are defined, by name."""
        found = _records.collect(ModelInfo, c.recurd_model_fn, c.recurd_list_models, self._handle)
        return sorted(found, key=lambda entry: entry.name)

    def sequences(
        self,
        model: str | Model | None = None,
        *,
        salt: str | None = None,
        id_prefix: str | None = None,
    ) -> list[SequenceInfo]:
        """The sequences that meet every condition that is given, by id."""
        wanted = make_filter(model, salt, id_prefix)
        found = _records.collect(
            SequenceInfo, c.recurd_list_fn, c.recurd_list_matching, self._handle, wanted
        )
        found = [
            dataclasses.replace(each, saved=None) if each.saved == -1 else each for each in found
        ]
        return sorted(found, key=lambda entry: entry.id)

    def prefixes(
        self, model: str | Model | None = None, *, salt: str | None = None
    ) -> list[PrefixInfo]:
        """The prefixes on this daemon that were stored with `share` or `publish`."""
        wanted = make_filter(model, salt)
        found = _records.collect(
            PrefixInfo, c.recurd_prefix_fn, c.recurd_list_prefixes, self._handle, wanted
        )
        return sorted(found, key=lambda entry: (entry.model, entry.salt, entry.position))

    def erase(
        self,
        model: str | Model | None = None,
        *,
        salt: str | None = None,
        id_prefix: str | None = None,
    ) -> Erased:
        """Deletes the sequences and shared prefixes that meet every condition, in the store too.

        It needs a condition, and none may be empty. No shared prefix matches an `id_prefix`.
        """
        report = c.recurd_erase_report()
        c.recurd_erase(self._handle, make_filter(model, salt, id_prefix), report)
        return _records.copy(Erased, report)

    def backup(self, folder: Url) -> BackupInfo:
        """Has the daemon save every sequence, and copies its state directory to a new folder."""
        report = c.recurd_backup_report()
        c.recurd_backup(self._handle, _checks.path("folder", folder), report)
        return _records.copy(BackupInfo, report)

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
