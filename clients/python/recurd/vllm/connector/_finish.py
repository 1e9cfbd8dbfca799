"""Finds the state that a finished request has left in vLLM's cache, and the position that it is at.

Without drafts, a step overwrites the state in the block of its last token. With k drafts, it writes
k + 1 states, one after each token, to that block and the k next ones in the table: the columns.
Their windows overlap, all in the first of those blocks.

Under async scheduling, one more step is usually running when the scheduler sees the stop token.
That step has overwritten the columns, but its first token is the stop token. So its first column
holds the state after every token of the request, provided that no draft was accepted past the stop.
"""

from typing import NamedTuple


class Step(NamedTuple):
    """What the last step that was scheduled for a request holds of it."""

    tokens: int
    drafts: int


class Finish(NamedTuple):
    tokens: int  # the prompt's and the reply's
    in_flight: int  # tokens in steps that have not returned
    sampled: int  # by the last step that has returned
    kept: int  # of those, up to and with the stop token


class State(NamedTuple):
    position: int
    column: int  # counted from the block that the position's last token is in


def final_state(finish: Finish, step: Step, block_size: int) -> State | None:
    """None if no block is sure to hold a state of only the request's own tokens."""
    if finish.in_flight == 0:
        position, column = finish.tokens - 1, finish.kept - 1
    elif finish.in_flight == step.tokens == 1 + step.drafts and finish.kept == finish.sampled:
        position, column = finish.tokens, 0
    else:
        return None

    if step.drafts:
        start = position - column - 1
        # At a block's border vLLM moves states and windows, by a count that only the GPU knows.
        if step.tokens != 1 + step.drafts or start % block_size + step.tokens >= block_size:
            return None
    return State(position, column)
