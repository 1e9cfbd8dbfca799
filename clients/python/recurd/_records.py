"""Copies librecurd's structs, and its listings, into frozen dataclasses."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from recurd._library import decode

Record = TypeVar("Record")


def copy(kind: type[Record], struct: ctypes.Structure) -> Record:
    described: Any = kind
    values = (getattr(struct, field.name) for field in dataclasses.fields(described))
    return kind(*(decode(value) if isinstance(value, bytes) else value for value in values))


def collect(
    kind: type[Record], visitor: Any, function: Callable[..., object], *arguments: object
) -> list[Record]:
    """Calls a function that ends in a callback of type `visitor` and its context."""
    found: list[Record] = []
    interrupts: list[BaseException] = []

    def visit(_context: int, pointer: Any) -> bool:
        try:
            found.append(copy(kind, pointer.contents))
        except BaseException as interrupt:  # an exception cannot pass through C
            interrupts.append(interrupt)
        return not interrupts

    function(*arguments, visitor(visit), None)
    if interrupts:
        raise interrupts.pop()
    return found


def named_values(visitor: Any, function: Callable[..., object], client: object) -> dict[str, Any]:
    """The same for a callback that takes a name and a number."""
    found: dict[str, Any] = {}
    function(client, visitor(lambda _, name, value: found.update({decode(name): value})), None)
    return found
