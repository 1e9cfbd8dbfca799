"""Loads librecurd, and binds it by the headers that are installed beside it.

`c` has the headers' functions, structs and constants under their C names. A function that returns
a status raises the matching `recurd.Error` instead. ctypes releases the GIL during every call.
"""

import ctypes
import types
from collections.abc import Callable
from typing import Any

from _recurd_programs import prefix
from recurd._errors import from_status
from recurd._headers import Declarations


def decode(text: bytes) -> str:
    return text.decode(errors="replace")


def status_name(status: int) -> str:
    return decode(c.recurd_status_name(status))


def _raise_failure(status: Any, *_call: object) -> Any:
    if status:
        raise from_status(status_name(status), decode(c.recurd_last_error()))


def _load() -> Any:
    try:
        library = ctypes.CDLL(str(prefix() / "lib/librecurd.so.0"))
        headers = sorted((prefix() / "include/recurd").iterdir())
        declared = Declarations("".join(path.read_text("utf-8") for path in headers))
        functions = {name: getattr(library, name) for name in declared.functions}
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"cannot load librecurd: {error}. Install the package with pip, or set RECURD_PREFIX "
            "to a build of the same version"
        ) from None
    for name, function in functions.items():
        function.restype, *function.argtypes = declared.functions[name]
        if name in declared.fallible:
            function.errcheck = _raise_failure
    return types.SimpleNamespace(**functions, **declared.types, **declared.constants)


c = _load()


class Handle:
    """Owns a pointer, which is released with the last reference, so never while a call uses it."""

    def __init__(self, release: Callable[[ctypes.c_void_p], object]) -> None:
        self._as_parameter_ = self.pointer = ctypes.c_void_p()
        self._release = release

    @property
    def receiver(self) -> int:
        """Where the library is to store the pointer. An interrupt then cannot lose it."""
        return ctypes.addressof(self.pointer)

    def __del__(self) -> None:
        if self.pointer:
            self._release(self.pointer)
