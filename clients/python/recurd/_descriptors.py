"""What each operator takes, as librecurd's descriptors say. Python keeps no copy of it."""

from dataclasses import dataclass

from recurd import _records
from recurd._library import c


@dataclass(frozen=True)
class Operand:
    """A tensor or an option: see recurd_operand in <recurd/ops.h>."""

    op: str
    name: str
    role: str
    main_type: bool
    per_step: bool


_ALL = _records.collect(Operand, c.recurd_operand_fn, c.recurd_ops_describe)


def _names(*roles: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.name for role in roles for each in _ALL if each.role == role))


OPERANDS = {first.op: {each.name: each for each in _ALL if each.op == first.op} for first in _ALL}
"""By operator, and then by name."""

# A name has the same role in every operator that has it.
PARAMETERS = frozenset(_names("parameter"))
NULLABLE = frozenset(_names("input", "parameter", "number"))
LEADS = _names("query", "packed")
"""Each advance has one of these, which gives the output its type and length."""
