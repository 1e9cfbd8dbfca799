"""Exported states, as files."""

import os
import secrets
from pathlib import Path
from typing import Any

from recurd import _checks
from recurd._errors import NotFoundError, StorageError

Place = str | os.PathLike[str]


def _path(place: Place) -> Path:
    return Path(os.fsdecode(_checks.path("the file", place, "a path"))).expanduser()


def read(source: Place | bytes | bytearray | memoryview) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    try:
        return _path(source).read_bytes()
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
        raise kind(f"cannot read {source}: {error.strerror}") from None


def _replace(path: Path, data: Any) -> None:
    partial = path.with_name(f".recurd-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(place: Place, data: Any) -> None:
    """A file that is there stays as it was unless all of the new one is written."""
    path = _path(place)
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise StorageError(f"cannot write {place}: {error.strerror}") from None
