"""The scheduler's record of stores, from the decision to make one until every rank is done.

A store holds a reference to each block that it reads, so the block is not reused even if its
request ends or is preempted. The state of a request that goes on is first copied to spare blocks
from vLLM's own pool, so the connector needs no GPU memory for it. A store is skipped if there are
no such blocks, or if the daemon is behind.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurd.vllm.connector._groups import Groups
from recurd.vllm.connector._messages import Place, Prefix, Report, Store
from recurd.vllm.connector._metrics import Recorder
from recurd.vllm.connector._prompts import Prompt


@dataclass
class _Pending:
    prefix: Prefix
    held: list[Any]  # vLLM's blocks, in the order in which they should be evicted
    ranks_reading: int
    ranks_busy: int


class Stores:
    def __init__(
        self,
        manager: Any,
        groups: Groups,
        ranks: int,
        may_store: Callable[[], bool],
        recorder: Recorder,
    ) -> None:
        self._manager, self._pool, self._groups = manager, manager.block_pool, groups
        self._ranks, self._may_store, self._recorder = ranks, may_store, recorder
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._unsent: list[Store] = []
        self._late: set[int] = set()  # while there are any, the daemon is behind

    def add(self, prompt: Prompt, position: int, *, column: int = 0, copy: bool = False) -> None:
        """The state is in the block of the last token, or in the `column`th block after that."""
        groups = self._groups
        spare_count = len(groups.states) if copy else 0
        has_room = not self._late and spare_count <= self._pool.get_num_free_blocks()
        if not (has_room and self._may_store() and (prefix := prompt.prefix(position))):
            self.skip()
            return

        tables = self._manager.get_blocks(prompt.request.request_id).blocks
        index = (position - 1) // groups.state_block_size
        pages = {
            group: tables[group][: -(-position // each.block_size)]
            for group, each in groups.pages.items()
        }
        firsts = [tables[group][index] for group in groups.states]
        states = [tables[group][index + column] for group in groups.states]
        held = [block for table in pages.values() for block in reversed(table)]
        if not copy:
            held += states + firsts
        self._pool.touch(held)
        if copy:
            states = self._pool.get_new_blocks(spare_count)
            held += states

        store = Store(
            next(self._ids),
            prefix,
            Place(
                self._by_group(states),
                {group: [block.block_id for block in table] for group, table in pages.items()},
            ),
            copy_from=self._by_group(firsts) if copy else None,
            window_from=self._by_group(firsts) if column else None,
            window_offset=column,
        )
        self._unsent.append(store)
        self._pending[store.id] = _Pending(prefix, held, self._ranks, self._ranks)

    def skip(self) -> None:
        self._recorder.add("store", "skipped")

    def take_unsent(self) -> list[Store]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def take_report(self, report: Report) -> None:
        for store_id in self._pending.keys() & (report.read.keys() | report.ended.keys()):
            pending = self._pending[store_id]
            pending.ranks_reading -= report.read[store_id]
            pending.ranks_busy -= report.ended[store_id]
            if not pending.ranks_reading:
                self._release(pending)
            if not pending.ranks_busy:
                del self._pending[store_id]
        self._late = (self._late | report.late) & self._pending.keys()

    def forget_all(self) -> None:
        """Every rank must have ended every store."""
        for pending in self._pending.values():
            self._release(pending)
        self._pending.clear()
        self._late.clear()

    def any_pending(self) -> bool:
        return bool(self._pending)

    def has_queue(self) -> bool:
        """Stores run one at a time, and each holds its blocks while it waits."""
        return len(self._pending) > 1

    def any_begins(self, prefix: Prefix) -> bool:
        """Whether a look-up of the prefix is likely to find more once a pending store has ended."""
        return not self._late and any(
            each.prefix.salt == prefix.salt
            and np.array_equal(each.prefix.tokens, prefix.tokens[: len(each.prefix.tokens)])
            for each in self._pending.values()
        )

    def frees_blocks_soon(self) -> bool:
        """If so, vLLM waits for a step where it would otherwise preempt a request."""
        return not self._late and any(each.held for each in self._pending.values())

    def _release(self, pending: _Pending) -> None:
        self._pool.free_blocks(pending.held)
        pending.held = []

    def _by_group(self, blocks: list[Any]) -> dict[int, int]:
        return {g: block.block_id for g, block in zip(self._groups.states, blocks, strict=True)}
