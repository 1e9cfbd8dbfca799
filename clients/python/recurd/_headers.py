"""Turns librecurd's public headers into ctypes, so that no struct or prototype is written twice.

The headers keep to a small part of C: integer constants, enums, structs with one field to a
declaration, callback typedefs and prototypes. Anything else in a struct or a prototype raises, and
so fails the import of recurd.

`char *` becomes c_char_p, a pointer to a public struct or a callback is typed, and every other
pointer is c_void_p. A typed field keeps what it points to alive; a c_void_p field does not.
"""

import ctypes
import re
from typing import Any

_PRIMITIVES = {
    "void": None,
    **{name: getattr(ctypes, f"c_{name}") for name in ("bool", "char", "int", "float", "double")},
    **{
        f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    "size_t": ctypes.c_size_t,
}
_DECLARATOR = re.compile(r"(\w+)\b([\s*]*)(\w*)(?:\[(\w+)\])?")


class _Sized(ctypes.Structure):
    """A struct that begins with its own size. The constructor sets it, as RECURD_INIT does."""

    __slots__ = ()

    def __init__(self, *values: Any, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), *values, **fields)


class Declarations:
    """What `text` declares. A header's types may be used before the header in which they stand."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"/\*.*?\*/|\bconst\b", " ", text, flags=re.DOTALL)
        self.constants = _constants(text)
        self.types: dict[str, Any] = dict.fromkeys(
            re.findall(r"typedef enum (\w+)", text), ctypes.c_int
        )
        structs = re.findall(r"typedef struct (\w+) \{(.*?)\}", text, flags=re.DOTALL)
        for name, body in structs:
            base = _Sized if body.split()[:2] == ["size_t", "size;"] else ctypes.Structure
            self.types[name] = type(name, (base,), {"__slots__": ()})
        for result, name, parameters in re.findall(r"typedef ([\w *]+?)(\w+)\(([^)]*)\);", text):
            self.types[name] = ctypes.CFUNCTYPE(*self._signature(result, parameters))
        for name, body in structs:
            self.types[name]._fields_ = [self._declarator(each) for each in body.split(";")[:-1]]

        prototypes = re.findall(r"^RECURD_API ([\w\s*]+?)(\w+)\(([^)]*)\);", text, re.MULTILINE)
        self.functions = {name: self._signature(result, rest) for result, name, rest in prototypes}
        """The result's type, then the parameters'."""
        self.fallible = {name for result, name, _ in prototypes if "recurd_status" in result}

    def _signature(self, result: str, parameters: str) -> list[Any]:
        listed = [] if parameters == "void" else parameters.split(",")
        return [self._declarator(each)[1] for each in (result, *listed)]

    def _declarator(self, text: str) -> tuple[str, Any]:
        """The name and the type in a declaration such as `int64_t shape[RECURD_MAX_RANK]`."""
        found = _DECLARATOR.fullmatch(text.strip())
        if not found:
            raise ValueError(f"cannot read the declaration {text.strip()!r}")
        base, stars, name, length = found.groups()
        kind = self._pointer(base, stars.count("*")) if "*" in stars else self._value(base)
        return name, kind * int(self.constants.get(length, length)) if length else kind

    def _value(self, base: str) -> Any:
        return self.types[base] if base in self.types else _PRIMITIVES[base]

    def _pointer(self, base: str, depth: int) -> Any:
        target = self.types.get(base, ctypes.c_int)
        if depth > 1 or target is ctypes.c_int:
            return ctypes.c_char_p if (base, depth) == ("char", 1) else ctypes.c_void_p
        return ctypes.POINTER(target) if issubclass(target, ctypes.Structure) else target


def _constants(text: str) -> dict[str, int]:
    """Integer macros, and enumerators. Each enumerator spells its value, since that is ABI."""
    found = re.findall(r"^#define (RECURD_\w+) +(\d+) *$", text, re.MULTILINE)
    for body in re.findall(r"\benum\b[\w ]*\{(.*?)\}", text, flags=re.DOTALL):
        found += [each.split("=") for each in body.split(",") if each.strip()]
    return {name.strip(): int(value, 0) for name, value in found}
