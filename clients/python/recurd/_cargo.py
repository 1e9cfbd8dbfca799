"""A checkpoint's token ids, context and attachments, to and from C."""

import array
import contextlib
import ctypes
import importlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from recurd import _arrays, _checks
from recurd._buffer import Buffer
from recurd._errors import InvalidError, UnsupportedError
from recurd._library import Handle, c, decode

Tokens = _arrays.Array | Iterable[int]
Attachments = Mapping[str, _arrays.Array | bytes | bytearray | memoryview]
Context = Iterable[tuple[int, int | None, bytes | str]]
Framework = Literal["numpy", "torch"]

_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _TYPES.items()}


def token_ids(tokens: Any) -> npt.NDArray[np.int32]:
    """A list or an array of ids. A batch of one, as a tokenizer gives, will do."""
    if type(tokens) is list and tokens and type(tokens[0]) is int:
        with contextlib.suppress(OverflowError, TypeError):  # several times as fast as NumPy
            packed = np.frombuffer(array.array("I", tokens), np.int32)
            if packed.min() >= 0:
                return packed
    if hasattr(tokens, "__dlpack__"):
        tokens = _arrays.native("tokens", tokens)
        if _arrays.is_torch(tokens):
            tokens = tokens.tolist() if tokens.is_floating_point() else tokens.numpy(force=True)
    else:
        tokens = _checks.items("tokens", tokens, "a list or an array of integers")
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise InvalidError("tokens must be one list of integers") from None
    ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidError(f"tokens is {ids.dtype} {list(ids.shape)}, but must be 1-D integers")
    narrow = np.ascontiguousarray(ids, np.int32)
    if ids.dtype != narrow.dtype and not np.array_equal(narrow, ids):
        raise InvalidError("a token id does not fit 32 bits")
    return narrow


def _context_range(given: Any, keep: list[object]) -> Any:
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise _checks.wrong_type("a range of the context", given, "a tuple (start, end, value)")
    start, end, value = given
    if not isinstance(value, bytes | str):
        raise _checks.wrong_type("a context's value", value, "bytes or a str")
    data = np.frombuffer(value if isinstance(value, bytes) else _checks.text("value", value), "B")
    keep.append(data)
    return c.recurd_context(
        _checks.size("a context's start", start),
        0 if end is None else _checks.integer("a context's end", end, 1, _checks.INT64_MAX),
        data.ctypes.data,
        len(data),
    )


def _key(tokens: Tokens, salt: str | None, context: Context, keep: list[object]) -> dict[str, Any]:
    """The fields that a prefix and a checkpoint's options have in common."""
    ids = token_ids(tokens)
    given = _checks.items("context", context, "a list of (start, end, value)")
    ranges = [_context_range(each, keep) for each in given]
    keep.append(ids)
    return {
        "tokens": ids.ctypes.data,
        "token_count": len(ids),
        "salt": _checks.optional_text("salt", salt),
        "context": (c.recurd_context * len(ranges))(*ranges),
        "context_count": len(ranges),
    }


def prefix(tokens: Tokens, salt: str | None, context: Context, keep: list[object]) -> Any:
    """Adds to `keep` what the struct points to."""
    return c.recurd_prefix(**_key(tokens, salt, context, keep))


def position(at: object, keep: list[object]) -> int | None:
    """The address of an `at`, or None. Adds to `keep` what it points to."""
    if at is None:
        return None
    value = ctypes.c_int64(_checks.size("at", at))
    keep.append(value)
    return ctypes.addressof(value)


def _blob(name: str, subject: str, value: Any, keep: list[object]) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        value = np.frombuffer(value.tobytes() if isinstance(value, memoryview) else value, np.uint8)
    value = value.detach() if _arrays.is_torch(value) else value
    view = _arrays.view(subject, value)
    if view.device != "cpu" or view.token_stride != 0:
        view = _arrays.dense_on_host(subject, value, view)
    if view.dtype not in _TYPES or len(view.shape) > c.RECURD_BLOB_MAX_RANK:
        raise InvalidError(f"{subject} is {view.dtype} {list(view.shape)}, which no file can hold")
    keep.append(view)
    return c.recurd_blob(
        name=_checks.text("an attachment's name", name),
        dtype=_TYPES[view.dtype].encode(),
        rank=len(view.shape),
        shape=view.shape,
        data=view.address,
        bytes=_arrays.native(subject, value).nbytes,
    )


def raw_bytes(name: str, value: Any) -> bytes:
    keep: list[object] = []
    blob = _blob(name, name, value, keep)
    return ctypes.string_at(blob.data, blob.bytes)


def options(
    at: int | None,
    tokens: Tokens | None,
    salt: str | None,
    context: Context,
    attachments: Attachments | None,
    keep: list[object],
) -> Any:
    """Adds to `keep` what the struct points to."""
    if not isinstance(attachments, Mapping | None):
        raise _checks.wrong_type("attachments", attachments, "a dict of arrays or bytes")
    listed = [
        _blob(name, f"attachment {name!r}", value, keep)
        for name, value in (attachments or {}).items()
    ]
    blobs = (c.recurd_blob * len(listed))(*listed)
    return c.recurd_checkpoint_options(
        **_key(() if tokens is None else tokens, salt, context, keep),
        at=position(at, keep),
        attachments=blobs,
        attachment_count=len(blobs),
    )


def _fetch(
    call: Any, sequence: Handle, at: int | None, how: int | Handle
) -> tuple[Handle, ctypes.Structure]:
    handle = Handle(lambda pointer: c.recurd_cargo_free(c.recurd_cargo.from_address(pointer.value)))
    where = -1 if at is None else _checks.size("at", at)
    call(sequence, where, how, handle.receiver)
    return handle, c.recurd_cargo.from_address(handle.pointer.value or 0)


def _blobs(cargo: ctypes.Structure) -> list[ctypes.Structure]:
    pointers = (ctypes.c_void_p * cargo.attachment_count).from_address(cargo.attachments)
    return [c.recurd_blob.from_address(pointer) for pointer in pointers]


def _layout(blob: ctypes.Structure) -> tuple[str, tuple[int, ...]]:
    return _NAMES.get(decode(blob.dtype), "uint8"), tuple(blob.shape[: blob.rank])


def fetch_tokens(sequence: Handle, at: int | None) -> list[int] | None:
    _handle, cargo = _fetch(c.recurd_get_cargo, sequence, at, c.RECURD_CARGO_TOKENS_ONLY)
    if not cargo.tokens:
        return None
    ids = (ctypes.c_int32 * cargo.token_count).from_address(cargo.tokens)
    tokens: list[int] = np.frombuffer(ids, np.int32).tolist()  # several times as fast as ids[:]
    return tokens


def fetch_salt(sequence: Handle, at: int | None) -> str | None:
    _handle, cargo = _fetch(c.recurd_get_cargo, sequence, at, c.RECURD_CARGO_TOKENS_ONLY)
    return decode(cargo.salt) or None


def fetch_context(sequence: Handle, at: int | None) -> list[tuple[int, int | None, bytes]]:
    _handle, cargo = _fetch(c.recurd_get_cargo, sequence, at, c.RECURD_CARGO_TOKENS_ONLY)
    ranges = cargo.context[: cargo.context_count]
    return [(x.start, x.end or None, ctypes.string_at(x.value, x.bytes)) for x in ranges]


def _as_torch(memory: Any, dtype: str, shape: tuple[int, ...], name: str) -> Any:
    try:
        torch = sys.modules.get("torch") or importlib.import_module("torch")
    except ImportError:
        raise UnsupportedError(f"attachment {name!r} is {dtype}, which needs PyTorch") from None
    if len(memory) == 0:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).view(shape)


def _unpack(blob: ctypes.Structure, owner: Handle, as_torch: bool) -> Any:
    """The arrays share the library's memory, and keep it."""
    memory: Any = (ctypes.c_char * blob.bytes).from_address(blob.data)
    memory.owner = owner
    dtype, shape = _layout(blob)
    if as_torch or not hasattr(np, dtype):
        return _as_torch(memory, dtype, shape, decode(blob.name))
    if dtype == "uint8" and len(shape) == 1:
        return bytes(memory)
    return np.frombuffer(memory, dtype).reshape(shape)


def fetch_attachments(sequence: Handle, at: int | None, framework: Framework) -> dict[str, Any]:
    as_torch = _checks.choice("framework", framework, {"numpy": False, "torch": True})
    handle, cargo = _fetch(c.recurd_get_cargo, sequence, at, 0)
    return {decode(blob.name): _unpack(blob, handle, as_torch) for blob in _blobs(cargo)}


def _in_buffer(blob: ctypes.Structure, buffer: Buffer) -> Any:
    """One that follows another of an odd size is copied, to align it."""
    torch, (name, shape) = sys.modules["torch"], _layout(blob)
    dtype, offset = getattr(torch, name), blob.data - buffer._address
    if not blob.bytes:
        return torch.empty(shape, dtype=dtype, device=buffer.device)
    raw = buffer.take(blob.bytes, torch.uint8, offset=offset)
    return (raw.clone() if offset % dtype.itemsize else raw).view(dtype).view(shape)


def fetch_into(sequence: Handle, at: int | None, buffer: Buffer) -> dict[str, Any]:
    if not isinstance(buffer, Buffer):
        raise _checks.wrong_type("buffer", buffer, "what Client.buffer() returns")
    if "torch" not in sys.modules:
        raise UnsupportedError("attachments in a buffer are PyTorch's tensors; import torch first")
    _arrays.synchronize(buffer.device)
    _handle, cargo = _fetch(c.recurd_get_cargo_into, sequence, at, buffer._handle)
    return {decode(blob.name): _in_buffer(blob, buffer) for blob in _blobs(cargo)}
