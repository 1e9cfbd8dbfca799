"""The drafts of an attachment. Each keeps a copy of its inputs, which its commit replays."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurd import _arrays, _operands
from recurd._descriptors import PARAMETERS
from recurd._errors import InvalidError

_MAX_TOKENS = 16


def snapshot(name: str, array: Any) -> Any:
    """Copies an array on its device, which a graph can record. Anything else stays as it is."""
    if not hasattr(array, "__dlpack__"):
        return array
    array = _arrays.native(name, array)
    return np.array(array, order="C") if isinstance(array, np.ndarray) else array.clone()


def snapshot_inputs(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Learned parameters do not change between a draft and its commit."""
    return {
        name: value if name in PARAMETERS else snapshot(name, value)
        for name, value in keywords.items()
    }


def check_lengths(cu_seqlens: Any) -> Any:
    """Nothing can check them once they are on a GPU. Returns what to use in their place."""
    if cu_seqlens is None or hasattr(cu_seqlens, "__dlpack__"):
        return snapshot("cu_seqlens", cu_seqlens)
    starts = list(_operands.host_integers("cu_seqlens", cu_seqlens))
    longest = max((end - start for start, end in itertools.pairwise(starts)), default=0)
    if longest > _MAX_TOKENS:
        raise InvalidError(f"a draft has at most {_MAX_TOKENS} tokens for each slot, not {longest}")
    return starts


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
