"""Whole checkpoints: puts, fetches and finds, which run on librecurd's own threads."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from recurd import _cargo, _checks, _tensors
from recurd._cargo import Context, Tokens
from recurd._errors import InvalidError
from recurd._handles import ModelHandle
from recurd._library import Handle, c, decode
from recurd._tensors import Blocks, Pools, Slots, Tensors

_SLICE_S = 0.1  # of a wait, so that an interrupt is noticed


@dataclass(frozen=True)
class TransferReport:
    """`position` is 0 if a find missed. `tier` is the slowest that held a part of the checkpoint.

    `bytes` and `pages` count what moved, and `seconds` run from the call to the end.
    """

    position: int
    tier: str | None
    bytes: int
    pages: int
    seconds: float


@_checks.signatures
class Transfer:
    """From `Model.put`, `Model.fetch` or `Model.find`.

    Dropping a put or a fetch waits until it has finished with the tensors. Dropping a find cancels
    it, and gives up its hold.
    """

    def __init__(self, keep: list[object]) -> None:
        def free(pointer: ctypes.c_void_p) -> None:
            c.recurd_transfer_free(pointer)
            keep.clear()  # the memory that the transfer was using

        self._handle = Handle(free)

    def done(self, timeout: float | None = 0) -> bool:
        """Whether it has ended, after a wait of up to `timeout` seconds. None is no limit."""
        if timeout == 0:
            return bool(c.recurd_transfer_done(self._handle, 0))
        milliseconds = _checks.milliseconds("timeout", timeout)
        end = math.inf if milliseconds < 0 else time.monotonic() + milliseconds / 1000
        while (left := end - time.monotonic()) > 0:
            if c.recurd_transfer_done(self._handle, math.ceil(1000 * min(left, _SLICE_S))):
                return True
        return False

    def source_done(self) -> bool:
        """Whether it has finished with the tensors, which is so at its end, or sooner."""
        return bool(c.recurd_transfer_source_done(self._handle))

    def cancel(self) -> None:
        """Does not wait. `source_done` soon turns true, even if the daemon hangs.

        The transfer ends with CancelledError, unless it had moved everything.
        """
        c.recurd_transfer_cancel(self._handle)

    def release(self) -> None:
        """Gives up the hold of a find, without waiting."""
        self.cancel()

    def wait(self) -> TransferReport:
        """Waits for the end, and raises the transfer's failure if it had one."""
        self.done(None)
        report = c.recurd_transfer_report()
        c.recurd_transfer_wait(self._handle, report)
        tier, seconds = decode(report.tier) or None, report.elapsed_us / 1e6
        return TransferReport(report.position, tier, report.bytes, report.pages, seconds)


@_checks.signatures
class TransferCalls(ModelHandle):
    def tensors(
        self,
        *,
        states: Pools | None = None,
        windows: Pools | None = None,
        spares: Pools | None = None,
        pages: Pools | None = None,
        state_v_first: bool = False,
        page_tokens: int | None = None,
    ) -> Tensors:
        """Describes the caller's own memory, with any strides, on the CPU or on one GPU.

        For each layer, `states` has [slots, Hv, K, V], `windows` [slots, conv_width - 1, channels]
        and `spares` [slots, n]. Each of `pages` is [blocks, block_tokens, ...], of any type. A page
        has `page_tokens` tokens, by default those of a block.
        """
        pools = {"states": states, "windows": windows, "spares": spares, "pages": pages}
        return Tensors(self._handle, len(self.layers), pools, state_v_first, page_tokens)

    def put(
        self,
        tokens: Tokens,
        tensors: Tensors,
        *,
        slots: Slots = 0,
        blocks: Blocks | None = None,
        salt: str | None = None,
        context: Context = (),
        durability: Literal["memory", "disk"] | None = None,
        publish: bool = False,
        snapshot: bool = False,
    ) -> Transfer:
        """Starts to store a shared checkpoint of these tokens, behind the current stream's work.

        `slots` is one for all layers, or one for each. `blocks` is one list for all page tensors,
        or one for each. With `snapshot`, the stream first copies the slots aside, so that its later
        work may overwrite them. Without a `durability`, the disk follows in the background.
        """
        keep: list[object] = []
        prefix = _cargo.prefix(tokens, salt, context, keep)
        selection, transfer = _tensors.source(tensors, slots, blocks, keep), Transfer(keep)
        options = c.recurd_put_options(
            _checks.optional_text("durability", durability), _checks.flag("publish", publish)
        )
        if _checks.flag("snapshot", snapshot):
            room, selection.snapshot = tensors._snapshot_room()
            keep.append(room)
        c.recurd_put(self._handle, prefix, selection, options, transfer._handle.receiver)
        return transfer

    def fetch(
        self,
        tokens: Tokens,
        tensors: Tensors,
        *,
        slots: Slots = 0,
        blocks: Blocks | None = None,
        salt: str | None = None,
        context: Context = (),
        start: int = 0,
    ) -> Transfer:
        """Starts to read the checkpoint of exactly these tokens, with its pages from `start` on.

        `blocks` begins at token 0 all the same. If there is no such checkpoint, the transfer ends
        with NotFoundError.
        """
        keep: list[object] = []
        prefix, transfer = _cargo.prefix(tokens, salt, context, keep), Transfer(keep)
        selection = _tensors.destination(tensors, slots, blocks, start, keep)
        c.recurd_fetch(self._handle, prefix, selection, transfer._handle.receiver)
        return transfer

    def find(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        context: Context = (),
        hold: bool = False,
        others: Iterable[ModelHandle] = (),
    ) -> Transfer:
        """Starts a `match`, for a position at which the `others` have a checkpoint too.

        With `hold`, the hit is not evicted until the transfer is released or dropped.
        """
        keep: list[object] = []
        models = [self, *_checks.items("others", others, "a list of models")]
        if not all(isinstance(each, ModelHandle) for each in models):
            raise InvalidError("others must be a list of what Client.model() returns")
        handles = (ctypes.c_void_p * len(models))(*(each._handle.pointer for each in models))
        prefix, transfer = _cargo.prefix(tokens, salt, context, keep), Transfer([])
        flags = c.RECURD_FIND_HOLD * _checks.flag("hold", hold)
        c.recurd_find(handles, len(models), prefix, flags, transfer._handle.receiver)
        return transfer

    def missing_pages(
        self, tokens: Tokens, tensors: Tensors, *, salt: str | None = None, context: Context = ()
    ) -> range:
        """The numbers of the pages that a checkpoint of these tokens would have to send."""
        keep: list[object] = []
        first, count = ctypes.c_int64(), ctypes.c_int64()
        c.recurd_missing_pages(
            self._handle,
            _cargo.prefix(tokens, salt, context, keep),
            _tensors.check("tensors", tensors)._handle,
            ctypes.byref(first),
            ctypes.byref(count),
        )
        return range(first.value, first.value + count.value)
