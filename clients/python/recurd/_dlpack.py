"""Reads the description of any array that speaks DLPack."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CPU, _CUDA, _CUDA_HOST = 1, 2, 3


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


_capsule_pointer = ctypes.PYFUNCTYPE(POINTER(Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device(array: Any) -> str:
    kind, index = array.__dlpack_device__()
    if kind in (_CPU, _CUDA_HOST):
        return "cpu"
    return f"cuda:{index}" if kind == _CUDA else f"DLPack device type {int(kind)}"


def borrow(array: Any) -> tuple[object, Tensor]:
    """A capsule, and the tensor in it, which lasts as long. The producer's capsule frees it."""
    capsule = array.__dlpack__()
    return capsule, _capsule_pointer(capsule, b"dltensor").contents
