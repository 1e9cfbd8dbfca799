"""Puts, fetches and finds, which run on librecurd's own threads."""

import ctypes
import math
import time
from dataclasses import dataclass

from recurd import _checks
from recurd._library import Handle, c, decode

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
