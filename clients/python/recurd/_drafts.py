"""The drafts of an attachment. Each keeps a copy of its inputs, which its commit replays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurd import _arrays, _operands


def snapshot(name: str, array: Any) -> Any:
    """Copies an array on its device, which a graph can record. Anything else stays as it is."""
    if not hasattr(array, "__dlpack__"):
        return array
    array = _arrays.native(name, array)
    return np.array(array, order="C") if isinstance(array, np.ndarray) else array.clone()


def snapshot_inputs(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Learned parameters do not change between a draft and its commit."""
    return {
        name: value if name in _operands.PARAMETERS else snapshot(name, value)
        for name, value in keywords.items()
    }


@dataclass
class Draft:
    rows: _arrays.View
    starts: _arrays.View | None
    operands: _operands.Operands
    steering: dict[str, Any]
    """The other fields of its launch."""

    def forget_slot(self, slot: int) -> None:
        """The slot may be another sequence's by the time of the commit."""
        slots: Any = self.rows.owner
        slots[slots == slot] = -1
