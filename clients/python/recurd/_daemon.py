"""The private daemon behind `recurd.serve`."""

import os
import selectors
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from _recurd_programs import prefix
from recurd import _checks
from recurd._errors import Error, InvalidError, UnavailableError

_START_S = 120
_READY = b"listening on "
_EXIT_USAGE = 2
_MAX_FOLDER_BYTES = 64  # a socket's whole path must fit about 100

# These are meant for the host's own daemon, whose folder and ports a private one must leave alone.
_NOT_INHERITED = (
    "NOTIFY_SOCKET",
    "RECURD_CONFIG",
    "RECURD_METRICS",
    "RECURD_STATE_DIR",
    "RECURD_STORE",
    "RECURD_TLS_CERT",
    "RECURD_TLS_KEY",
    "RECURD_TOKEN_FILE",
)


class Daemon:
    """A daemon that this process owns. It has a session of its own, so Ctrl-C does not reach it."""

    url: str
    pid: int

    def __init__(self, options: Mapping[str, object]) -> None:
        flags = [_flag(name, value) for name, value in options.items() if value is not None]
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="recurd-", dir=None if short else "/tmp")
        program = [str(prefix() / "bin/recurd"), f"--listen=ipc://{folder}/recurd.sock", *flags]
        supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_supervisor.py"))]

        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it outlives this call
        weakref.finalize(self, self._log.close)
        self._supervisor = subprocess.Popen(
            [*supervisor, str(os.getpid()), folder, *program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
            start_new_session=True,
        )
        self._finalizer = weakref.finalize(self, _stop, self._supervisor, folder, os.getpid())
        try:
            assert self._supervisor.stdout
            self._await_ready(self._supervisor.stdout)
        except BaseException:
            self.stop()
            raise

    def _await_ready(self, stdout: IO[bytes]) -> None:
        """Reads two lines: the daemon's process id, and its address."""
        deadline, output = time.monotonic() + _START_S, b""
        with selectors.PollSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ)
            while output.count(b"\n") < 2:
                if not selector.select(deadline - time.monotonic()):
                    raise UnavailableError(f"the daemon was not ready within {_START_S} s")
                if not (more := os.read(stdout.fileno(), 4096)):
                    raise self._start_failure()
                output += more
        pid, ready, _ = output.split(b"\n", 2)
        self.pid, self.url = int(pid), os.fsdecode(ready.removeprefix(_READY))

    def _start_failure(self) -> Error:
        status = self._supervisor.wait()
        kind = InvalidError if status == _EXIT_USAGE else UnavailableError
        cause = self.log().strip() or f"its exit status was {status}"
        return kind(f"the daemon did not start: {cause}")

    def log(self) -> str:
        """What the daemon has logged so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def stop(self) -> None:
        """Stops the daemon and waits until it has gone. Only a `state_dir` keeps its sequences."""
        self._finalizer()


def _flag(name: str, value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    text = os.fsdecode(_checks.path(name, value, "a str, a number or a path"))
    return f"--{name.replace('_', '-')}={text}"


def _stop(supervisor: "subprocess.Popen[bytes]", folder: str, owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child must leave its parent's daemon alone
    with supervisor:
        supervisor.terminate()
    shutil.rmtree(folder, ignore_errors=True)
