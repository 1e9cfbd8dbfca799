"""Loads librecurd. ctypes releases the GIL for the length of every call."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from _recurd_programs import prefix
from recurd._errors import Error, from_status

_status, _pointer, _text = c_int, c_void_p, c_char_p

# The result's type, then the arguments'.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "recurd_version": (_text,),
    "recurd_status_name": (_text, _status),
    "recurd_last_error": (_text,),
    "recurd_connect": (_status, _text, _pointer, _pointer),
    "recurd_close": (None, _pointer),
    "recurd_set_timeout": (None, _pointer, c_int64),
    "recurd_set_deadline": (None, _pointer, c_int64),
    "recurd_metrics": (_status, _pointer, _pointer, _pointer),
    "recurd_url": (_text, _pointer),
    "recurd_ping": (_status, _pointer),
    "recurd_info": (_status, _pointer, _pointer),
    "recurd_define": (_status, _pointer, _pointer, _pointer),
    "recurd_preset": (_status, _text, c_uint32, _pointer, _pointer),
    "recurd_preset_name": (_text, c_size_t),
    "recurd_find_model": (_status, _pointer, _text, _pointer),
    "recurd_undefine": (_status, _pointer, _text),
    "recurd_model_name": (_text, _pointer),
    "recurd_model_revision": (_text, _pointer),
    "recurd_model_deterministic": (c_bool, _pointer),
    "recurd_model_layer_count": (c_size_t, _pointer),
    "recurd_model_layer": (_status, _pointer, c_size_t, _pointer),
    "recurd_model_release": (None, _pointer),
    "recurd_open": (_status, _pointer, _text, c_uint32, _pointer),
    "recurd_sequence_release": (None, _pointer),
    "recurd_position": (c_int64, _pointer, c_size_t),
    "recurd_refresh": (_status, _pointer),
    "recurd_delete": (_status, _pointer, _text),
    "recurd_list": (_status, _pointer, _text, _pointer, _pointer),
    "recurd_get_state": (_status, _pointer, c_size_t, c_uint32, _pointer, c_size_t),
    "recurd_set_state": (_status, _pointer, c_size_t, c_uint32, _pointer, c_int64),
    "recurd_buffer_create": (_status, _pointer, c_int, c_size_t, _pointer),
    "recurd_buffer_free": (None, _pointer),
    "recurd_buffer_data": (_pointer, _pointer),
    "recurd_buffer_device": (_text, _pointer),
    "recurd_submit": (_status, _pointer, _pointer),
    "recurd_submit_many": (_status, _pointer, c_size_t, _pointer),
    "recurd_call_done": (c_bool, _pointer),
    "recurd_wait": (_status, _pointer),
    "recurd_attach": (_status, _pointer, _pointer, _pointer),
    "recurd_detach": (_status, _pointer, _pointer),
    "recurd_attachment_device": (_text, _pointer),
    "recurd_lease": (_status, _pointer, _pointer, _pointer),
    "recurd_end_lease": (_status, _pointer, _pointer, _pointer),
    "recurd_launch": (_status, _pointer, _pointer),
    "recurd_launch_workspace_bytes": (_status, _pointer, _pointer, _pointer),
    "recurd_checkpoint": (_status, _pointer, _pointer, _pointer),
    "recurd_save": (_status, _pointer, _pointer, _pointer),
    "recurd_list_checkpoints": (_status, _pointer, _pointer, _pointer),
    "recurd_get_cargo": (_status, _pointer, c_int64, c_uint32, _pointer),
    "recurd_get_cargo_into": (_status, _pointer, c_int64, _pointer, _pointer),
    "recurd_cargo_free": (None, _pointer),
    "recurd_fork": (_status, _pointer, _text, _pointer, _pointer),
    "recurd_rewind": (_status, _pointer, c_int64, _pointer),
    "recurd_lookup": (_status, _pointer, _text, _pointer, c_uint32, _pointer, _pointer),
    "recurd_sequence_tier": (_text, _pointer),
    "recurd_pin": (_status, _pointer, c_bool),
    "recurd_prefetch": (_status, _pointer, _pointer, c_size_t, c_uint32),
    "recurd_offload": (_status, _pointer, _text),
    "recurd_stats": (_status, _pointer, _pointer, _pointer),
    "recurd_export": (_status, _pointer, _pointer, _pointer, _pointer),
    "recurd_file_free": (None, _pointer),
    "recurd_import": (_status, _pointer, _text, _pointer, c_size_t, c_uint32, _pointer),
    "recurd_commit": (_status, _pointer, _pointer, c_size_t),
    "recurd_drafted": (c_int, _pointer, c_size_t),
    "recurd_ops_workspace_bytes": (_status, _pointer, _pointer),
    "recurd_ops_update_keys": (_status, _pointer),
    "recurd_ops_advance": (_status, _pointer),
}


def _load() -> ctypes.CDLL:
    path = prefix() / "lib/librecurd.so.0"
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _PROTOTYPES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"cannot load librecurd: {error}. Install the package with pip, or set RECURD_PREFIX "
            "to a build of the same version"
        ) from None
    return library


librecurd = _load()


def decode(text: bytes) -> str:
    return text.decode(errors="replace")


def status_name(status: int) -> str:
    return decode(librecurd.recurd_status_name(status))


def last_error(status: int) -> Error:
    """The failure of the call that has just returned `status` on this thread."""
    message = decode(librecurd.recurd_last_error())
    return from_status(status_name(status), message)


def check(status: int) -> None:
    if status:
        raise last_error(status)


class Handle:
    """Owns a pointer, which is released with the last reference, so never while a call uses it."""

    def __init__(self, release: Callable[[c_void_p], object]) -> None:
        self._as_parameter_ = self.pointer = c_void_p()
        self._release = release

    @property
    def receiver(self) -> int:
        """Where the library is to store the pointer. An interrupt then cannot lose it."""
        return ctypes.addressof(self.pointer)

    def __del__(self) -> None:
        if self.pointer:
            self._release(self.pointer)
