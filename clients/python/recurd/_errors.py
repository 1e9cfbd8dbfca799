"""One exception class for each kind of failure that a caller would handle differently."""

from typing import Any


class Error(Exception):
    """Any failure. The message gives the cause."""

    __module__ = "recurd"

    status: str = "unknown_failure"
    """As the protocol spells it, such as "not_found"."""

    statuses: tuple[str, ...] = ()
    """After a failed advance, the status of each of its sequences."""

    output: Any = None
    """After an advance that failed for some sequences only. Good where `statuses` has "ok"."""


class InvalidError(Error, ValueError, TypeError):
    """An argument has the wrong name, shape, type, device or value."""

    status = "invalid"


class UnsupportedError(Error, NotImplementedError):
    """The call makes sense, but recurd cannot do it."""

    status = "unsupported"


class NotFoundError(Error, LookupError):
    """There is no such model or sequence."""

    status = "not_found"


class ConflictError(Error):
    """The name belongs to something else, or is in use."""

    status = "conflict"


class StaleError(Error):
    """The sequence is not where this handle believes. `Sequence.refresh` catches up."""

    status = "stale"


class FullError(Error):
    """The daemon has no room. Nothing was dropped to make some."""

    status = "full"


class NonFiniteError(Error):
    """An input or an output holds an infinity or a NaN."""

    status = "non_finite"


class PoisonedError(Error):
    """A state turned non-finite. Rewind, set it again, or delete the sequence."""

    status = "poisoned"


class LeasedError(Error):
    """An attached caller holds the sequence."""

    status = "leased"


class LostError(Error):
    """A process ended while it held the sequence. Rewind it, set its states, or delete it."""

    status = "lost"


class NotWholeError(Error):
    """The layers of a sequence are at different positions, or a draft waits for its commit."""

    status = "not_whole"


class StorageError(Error):
    """The disk or the store failed, or the daemon has none."""

    status = "storage"


class DamagedError(Error):
    """A state file is cut short, does not match its checksums, or is no state file."""

    status = "damaged"


class BusyError(Error):
    """The daemon is overloaded. Nothing was done, so the call can be made again."""

    status = "busy"


class ExpiredError(Error):
    """The advance could not start within the client's deadline. Nothing was done."""

    status = "expired"


class CancelledError(Error):
    """The caller cancelled the transfer."""

    status = "cancelled"


class DeniedError(Error):
    """The token is missing or wrong, or this caller lacks the right."""

    status = "denied"


class UnavailableError(Error, ConnectionError):
    """No daemon is listening, or it is stopping. Nothing was done."""

    status = "unavailable"


class OutcomeUnknownError(Error):
    """The reply was late or the connection broke. Repeat the call, or refresh the sequence."""

    status = "timeout"


class ForkedError(Error):
    """This process was forked from one that had used recurd."""

    status = "forked"


_CLASSES: dict[str, type[Error]] = {
    **{kind.status: kind for kind in Error.__subclasses__()},
    "already_applied": StaleError,
    "disconnected": OutcomeUnknownError,
}

for _kind in Error.__subclasses__():
    _kind.__module__ = "recurd"


def from_status(status: str, message: str) -> Error:
    error = _CLASSES.get(status, Error)(message)
    error.status = status
    return error
