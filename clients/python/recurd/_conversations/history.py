"""The tokens that a state has read, with the context of each.

Context is whatever shapes a state besides token ids. That of single tokens (an image, an embedding,
a position id) is kept here as a mark on each token, and goes to the daemon as ranges. That of a
whole conversation (adapters, an initial state) is in its notes.
"""

from __future__ import annotations

import hashlib
import itertools
import os
from dataclasses import dataclass, field

import numpy as np

NO_ID = -1
"""In `tokens`: a token that came as an embedding, or whose id was not recorded."""

_PLAIN, _UNKNOWN = 0, -1  # as marks
_MOST_RANGES = 1000  # of the 1,024 that the daemon takes

Range = tuple[int, int | None, bytes]


def mark_of(content: bytes) -> int:
    """The mark of a token that this content shaped."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little") >> 1 | 1


@dataclass
class History:
    """Three lists with an entry for each token."""

    tokens: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)
    """A positive hash of the token's context, 0 if it has none, or -1 if nothing is known of it."""
    offsets: list[int] = field(default_factory=list)
    """Its rotary position less its index. An image takes fewer positions than it has tokens."""

    @classmethod
    def plain(cls, tokens: list[int], offset: int = 0) -> History:
        return cls(list(tokens), [_PLAIN] * len(tokens), [offset] * len(tokens))

    @classmethod
    def unknown(cls, count: int, offset: int = 0) -> History:
        return cls([NO_ID] * count, [_UNKNOWN] * count, [offset] * count)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, span: slice) -> History:
        return History(self.tokens[span], self.marks[span], self.offsets[span])

    def extend(self, more: History) -> None:
        self.tokens += more.tokens
        self.marks += more.marks
        self.offsets += more.offsets

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self.marks[length:], self.offsets[length:]

    @property
    def offset(self) -> int:
        """The offset of the text that follows."""
        return self.offsets[-1] if self.offsets else 0

    @property
    def is_text(self) -> bool:
        """Whether the ids alone are enough to read it again."""
        return self.marks.count(_PLAIN) == len(self.marks)  # several times as fast as any()

    @property
    def known(self) -> int:
        """The number of tokens before the first unknown one."""
        if self.is_text or _UNKNOWN not in self.marks:
            return len(self)
        return self.marks.index(_UNKNOWN)

    def agreement(self, other: History) -> int:
        """The length of the prefix that both are known to share."""
        length = min(self.known, len(other))
        ours, theirs = (
            (x.tokens, x.marks) if len(x) == length else (x.tokens[:length], x.marks[:length])
            for x in (self, other)
        )
        return length if ours == theirs else int(np.equal(ours, theirs).all(0).argmin())

    def context(self) -> list[Range]:
        """A range for each run of equal marks. That of unknown tokens matches nothing.

        Past the daemon's limit on ranges, one digest stands for all further marks. A checkpoint
        among those tokens is then found only by prompts that have no later mark.
        """
        if self.is_text:
            return []
        known = self.known
        marks = np.array(self.marks[:known], np.int64)
        edges = np.flatnonzero(np.diff(marks, prepend=_PLAIN, append=_PLAIN)).tolist()
        runs = [(start, end) for start, end in itertools.pairwise(edges) if marks[start]]
        ranges: list[Range] = [(*run, marks[run[0]].tobytes()) for run in runs[:_MOST_RANGES]]
        if rest := runs[_MOST_RANGES:]:
            start, end = rest[0][0], rest[-1][1]
            ranges.append((start, end, hashlib.sha256(marks[start:end].tobytes()).digest()))
        if known < len(self):
            ranges.append(unique_range(known))
        return ranges


def unique_range(start: int) -> Range:
    """Context that no other prompt has."""
    return start, None, os.urandom(16)
