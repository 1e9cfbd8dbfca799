"""The commands that pip installs. Each turns into the program of its name.

This stands apart from the recurd package so that they start without importing NumPy.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def prefix() -> Path:
    """The folder that holds bin/ and lib/: RECURD_PREFIX, or the wheel's own."""
    return Path(os.environ.get("RECURD_PREFIX") or Path(__file__).parents[1] / "recurd/_native")


def _become(name: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = prefix() / "bin" / name
    try:
        os.execv(program, [str(program), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")


def daemon() -> NoReturn:
    _become("recurd")


def cli() -> NoReturn:
    _become("recurd-cli")


def bench() -> NoReturn:
    _become("recurd-bench")
