"""One process's connection to the daemon, which a thread makes and repairs in the background.

The engine's threads only read `models` and report failures, so they never wait here. After a
failure the thread defines the models again, since a restarted daemon may have lost them. After a
time-out `models` is also empty until the daemon answers, so that requests stop waiting for it.
"""

import threading
import time
from collections.abc import Callable

from vllm.logger import init_logger

import recurd
from recurd.vllm.connector._messages import Identity
from recurd.vllm.connector._options import Options

logger = init_logger("vllm.recurd")

_RETRY_SECONDS = 0.5
_QUIET_SECONDS = 60


class Link:
    """A worker gives `describe`, which makes its `tensors` once the models are defined."""

    tensors: recurd.Tensors

    def __init__(
        self,
        options: Options,
        identity: Identity,
        describe: Callable[[list[recurd.Model]], recurd.Tensors] | None = None,
    ) -> None:
        self.identity = identity
        self.has_store = False
        self._options, self._describe = options, describe
        self._client: recurd.Client | None = None
        self._models: list[recurd.Model] = []
        self._is_stalled = self._is_closed = False
        self._quiet_until: dict[type, float] = {}
        self._needs_repair = threading.Event()
        threading.Thread(target=self._keep_repairing, name="recurd-link", daemon=True).start()

    @property
    def models(self) -> list[recurd.Model]:
        """By rank. It is empty while the daemon should not be asked."""
        return [] if self._is_stalled else self._models

    def open(self, *, wait: bool) -> None:
        """An absent daemon is no error. With `wait`, a wrong address or token is one."""
        if not wait:
            self._needs_repair.set()
            return
        try:
            self._connect()
        except (recurd.InvalidError, recurd.DeniedError):
            raise
        except recurd.Error as error:
            self.report(error)

    def report(self, error: Exception) -> None:
        """A kind of failure is logged once a minute, however many requests meet it."""
        if (now := time.monotonic()) >= self._quiet_until.get(type(error), 0):
            self._quiet_until[type(error)] = now + _QUIET_SECONDS
            logger.warning("recurd: %s; vLLM computes what it cannot load", error)
        if isinstance(error, TimeoutError):
            self._is_stalled = True
        self._needs_repair.set()

    def erase(self) -> None:
        """Blocks, and raises if the daemon fails."""
        client = self._connect()
        for name in self.identity.names:
            client.erase(model=name)

    def close(self) -> None:
        self._is_closed = True
        self._needs_repair.set()

    def _connect(self) -> recurd.Client:
        options = self._options
        client = self._client = self._client or recurd.connect(
            options.url,
            timeout=options.transfer_timeout,
            token_file=options.token_file,
            tls_ca=options.tls_ca,
        )
        models = [client.define(name, self.identity.layers) for name in self.identity.names]
        self.has_store = any(name.endswith("store_up") for name in client.metrics())
        if not self._models:
            if self._describe is not None:
                self.tensors = self._describe(models)
                self.tensors.prepare()
            self._models = models
            logger.info("recurd: connected to %s as %s", client.url, ", ".join(self.identity.names))
        self._is_stalled = False
        return client

    def _keep_repairing(self) -> None:
        while True:
            self._needs_repair.wait(_QUIET_SECONDS)  # a daemon can also gain a store unnoticed
            self._needs_repair.clear()
            if self._is_closed:
                return
            try:
                self._connect()
            except recurd.Error as error:
                self.report(error)
            time.sleep(_RETRY_SECONDS)
