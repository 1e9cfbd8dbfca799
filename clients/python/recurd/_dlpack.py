"""Reads the description of any array that speaks DLPack."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_READ_ONLY = 1
DEFAULT_STREAM = 1
"""CUDA's legacy default stream, to DLPack and to librecurd alike, where 0 would mean none."""


class Tensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor begins."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("type_bits", c_uint8),
        ("type_lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    def dtype(self) -> str:
        name = f"{_TYPE_CODES.get(self.type_code, 'other')}{self.type_bits}"
        return name if self.type_lanes == 1 else f"{name}x{self.type_lanes}"


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned, which alone can carry a read-only array."""

    _fields_ = (
        ("version", c_int32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device(array: Any) -> str:
    kind, index = array.__dlpack_device__()
    if kind in (_CPU, _CUDA_HOST):
        return "cpu"
    return f"cuda:{index}" if kind == _CUDA else f"DLPack device type {int(kind)}"


def borrow(array: Any, stream: int | None) -> tuple[object, Tensor, bool]:
    """A capsule that frees the tensor, the tensor, and whether that is read-only.

    The producer orders the CUDA `stream` behind its own writes. It is None on the host.
    """
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # how the standard has a producer from before DLPack 1.0 answer
        capsule = array.__dlpack__() if stream is None else array.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return capsule, Tensor.from_address(_capsule_pointer(capsule, name)), False
    managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.version[0] != 1:
        raise BufferError(f"its DLPack version is {managed.version[0]}, not 1")
    return capsule, managed.tensor, bool(managed.flags & _READ_ONLY)
