"""Copies librecurd's structs, and its listings, into frozen dataclasses."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from recurd._library import check, decode

Record = TypeVar("Record")

_Visitor = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)


def copy(kind: type[Record], struct: ctypes.Structure) -> Record:
    described: Any = kind
    values = (getattr(struct, field.name) for field in dataclasses.fields(described))
    return kind(*(decode(value) if isinstance(value, bytes) else value for value in values))


def collect(
    kind: type[Record], struct: type[ctypes.Structure], run: Callable[[Any], int]
) -> list[Record]:
    """`run` makes the call, with the visitor that it is given."""
    found: list[Record] = []
    interrupts: list[BaseException] = []

    def visit(_context: int, address: int) -> bool:
        try:
            found.append(copy(kind, struct.from_address(address)))
        except BaseException as interrupt:  # it cannot pass through C
            interrupts.append(interrupt)
        return not interrupts

    check(run(_Visitor(visit)))
    if interrupts:
        raise interrupts.pop()
    return found
