"""The tokens that a state has read, with their context, in the form that the daemon matches on.

Context is whatever shapes a state besides token ids. The daemon matches on ids and a salt, so this
module folds the context into those two. The context of single tokens (an image, an embedding, a
position id) replaces their ids with negative ones. The context of a whole conversation (adapters,
an initial state) goes into the salt. A replaced id has only 31 bits, so whoever finds a checkpoint
must also compare the full marks in its record.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field

import numpy as np

NO_ID = -1
"""In `tokens`: a token that came as an embedding, or whose id was not recorded."""

_PLAIN, _UNKNOWN = 0, -1  # as marks
_NEGATIVE_IDS = 2**31 - 2  # those below NO_ID


def marks_of(content: bytes, count: int = 1) -> list[int]:
    """A mark for each of `count` tokens that this content shaped."""
    words = np.frombuffer(hashlib.shake_256(content).digest(8 * count), "<u8")
    return [word >> 1 | 1 for word in words.tolist()]


def salt_of(salt: str | None, *context: str) -> str | None:
    """The salt to give the daemon. Without context it is the caller's own."""
    if not any(context):
        return salt
    return hashlib.sha256(json.dumps([salt, *context]).encode()).hexdigest()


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
        return not any(self.marks)

    @property
    def known(self) -> int:
        """The number of tokens before the first unknown one."""
        return self.marks.index(_UNKNOWN) if _UNKNOWN in self.marks else len(self)

    def agreement(self, other: History) -> int:
        """The length of the prefix that both are known to share."""
        length = min(self.known, len(other))
        ours, theirs = self[:length], other[:length]
        if (ours.tokens, ours.marks) == (theirs.tokens, theirs.marks):
            return length
        same = np.equal(ours.tokens, theirs.tokens) & np.equal(ours.marks, theirs.marks)
        return int(same.argmin())

    def keys(self) -> list[int] | None:
        """The ids to give the daemon, or None if no look-up may find this history."""
        if self.is_text:
            return self.tokens or None
        if self.known < len(self):
            return None
        return [
            token if mark == _PLAIN else NO_ID - 1 - mark % _NEGATIVE_IDS
            for token, mark in zip(self.tokens, self.marks, strict=True)
        ]
