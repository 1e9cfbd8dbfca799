"""Checks on what C could not see: ctypes cuts an integer to size and a string at its first NUL."""

import functools
import inspect
import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from recurd._errors import InvalidError

P = ParamSpec("P")
T = TypeVar("T")

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def wrong_type(name: str, value: object, wanted: str) -> InvalidError:
    return InvalidError(f"{name} is of type {type(value).__name__}, but must be {wanted}")


def integer(name: str, value: Any, least: int = 0, most: int = INT32_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, value, "an integer") from None
    if isinstance(value, bool):
        raise wrong_type(name, value, "an integer")
    if not least <= number <= most:
        raise InvalidError(f"{name} is {number}, but must be from {least} to {most}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InvalidError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def text(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a str")
    if "\0" in value:
        raise InvalidError(f"{name} holds a NUL character: {value[:64]!r}")
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise InvalidError(f"{name} is not valid Unicode: {value[:64]!r}") from None


def optional_text(name: str, value: object) -> bytes | None:
    return None if value is None else text(name, value)


def path(name: str, value: object, wanted: str = "a str or a path") -> bytes:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, value, wanted)
    if b"\0" in (encoded := os.fsencode(value)):
        raise InvalidError(f"{name} holds a NUL character")
    return encoded


def optional_path(name: str, value: object) -> bytes | None:
    return None if value is None else path(name, value)


def size(name: str, value: object) -> int:
    """A count of bytes or tokens, which C holds in 64 bits."""
    return integer(name, value, 0, INT64_MAX)


def choice(name: str, value: object, choices: dict[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise InvalidError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")
    return choices[value]


def items(name: str, values: Iterable[T], wanted: str) -> list[T]:
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise wrong_type(name, values, wanted)
    return list(values)


def milliseconds(name: str, seconds: float | None) -> int:
    """librecurd's form of a time-out, in which a negative one is no limit."""
    if seconds is None or seconds == math.inf:
        return -1
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InvalidError(f"{name} is {seconds!r}, but must be a time in seconds, or None")
    return min(math.ceil(seconds * 1000), INT32_MAX)


def signature(function: Callable[P, T]) -> Callable[P, T]:
    """Turns the TypeError for a missing or unknown argument into an InvalidError."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:  # it was never entered
                raise InvalidError(str(error)) from None
            raise

    return checked


def signatures(cls: type[T]) -> type[T]:
    """Applies `signature` to the constructor and to every public method."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            setattr(cls, name, signature(member))
    return cls
