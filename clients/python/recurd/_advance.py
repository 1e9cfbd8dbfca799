"""Advances that the daemon runs, on the inline and shared paths, and the calls that carry them.

An `Advance` checks the arguments and holds the output. A `Call` submits one or several and polls
for the reply. A call that nobody waits for goes to `Abandoned`, which reports its failure later.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

from recurd import _arrays, _checks, _dlpack, _operands
from recurd._arrays import View
from recurd._descriptors import PARAMETERS
from recurd._errors import InvalidError
from recurd._handles import ModelHandle, SequenceHandle
from recurd._library import c, decode, status_name
from recurd._submission import Submission

T = TypeVar("T")
Path = Literal["inline", "shared"]

_PATHS = {"inline": c.RECURD_PATH_INLINE, "shared": c.RECURD_PATH_SHARED}


def _place_shared(name: str, array: Any, given: View) -> View:
    if name in PARAMETERS:
        return _arrays.dense_on_host(name, array, given)
    if given.token_stride is None:
        raise InvalidError(f"{name} has gaps within a token, which the shared path cannot take")
    return given


@_checks.signatures
class Advance:
    """The arguments of one `Model.advance`, checked and ready for one `Client.advance_many`."""

    def __init__(
        self,
        model: ModelHandle,
        layer: int,
        sequences: Iterable[SequenceHandle | None],
        *,
        cu_seqlens: _arrays.Array | Iterable[int] | None = None,
        path: Path = "inline",
        out: _arrays.Array | None = None,
        kernel: str | None = None,
        context_parallel: bool | str | None = None,
        draft: bool = False,
        **operands: _arrays.Array | float | None,
    ) -> None:
        if not isinstance(model, ModelHandle):
            raise _checks.wrong_type("model", model, "a recurd.Model")
        self._client = model.client
        self._used = False
        self._sequences = model._check_members(sequences)
        count = len(self._sequences)
        self._handles = (ctypes.c_void_p * count)(
            *(each._handle.pointer if each else ctypes.c_void_p() for each in self._sequences)
        )
        self._statuses = (ctypes.c_int * count)()
        self._report = c.recurd_advance_report()
        self._args = args = c.recurd_advance_args(
            layer=model._check_layer(layer),
            sequences=ctypes.addressof(self._handles),
            sequence_count=count,
            kernel=_checks.optional_text("kernel", kernel),
            context_parallel=_operands.context_parallel(context_parallel),
            statuses=ctypes.addressof(self._statuses),
            report=ctypes.pointer(self._report),
            path=_checks.choice("path", path, _PATHS),
            draft=_checks.flag("draft", draft),
        )
        place = _place_shared if path == "shared" else _arrays.dense_on_host
        self._operands = _operands.Operands(operands, place)
        self._operands.fill(args)
        if cu_seqlens is not None:
            self._set_lengths(cu_seqlens)
        self._set_output(out, model, shared=path == "shared")

    def _set_lengths(self, cu_seqlens: Any) -> None:
        self._cu_seqlens = _operands.host_integers("cu_seqlens", cu_seqlens)
        entries, count = len(self._cu_seqlens), len(self._sequences)
        if entries != count + 1:
            raise InvalidError(
                f"cu_seqlens has {entries} entries, but {count} sequences need {count + 1}"
            )
        self._args.cu_seqlens = ctypes.addressof(self._cu_seqlens)

    def _set_output(self, out: Any, model: ModelHandle, *, shared: bool) -> None:
        operands, layer = self._operands, model.layers[self._args.layer]
        self._out_is_callers = out is not None
        if out is None and shared:
            raise InvalidError("the shared path needs out, an array from one of Client.buffer()")
        if out is None:
            out = _arrays.empty(operands.lead, operands.output_shape(layer), on_host=True)
        self._out, self._out_view = out, operands.view_output(out, layer)
        self._args.output, self._args.output_bytes = self._out_view.address, self._out_view.nbytes

        if not shared and self._out_view.device != "cpu":
            raise InvalidError(f"out is on {self._out_view.device}, but inline it must be on cpu")
        gpus = [view.device for view in (*operands.views, self._out_view) if view.device != "cpu"]
        if gpus and not gpus[0].startswith("cuda"):
            raise InvalidError(f"a tensor is on {gpus[0]}, but must be in one of Client.buffer()")
        if gpus:
            self._args.stream = _arrays.current_stream(gpus[0]) or _dlpack.DEFAULT_STREAM

    def _output(self) -> Any:
        return self._out if self._out_is_callers else _arrays.like(self._operands.lead, self._out)


@_checks.signatures
class Call(Generic[T]):
    """Advances that have been sent. Those on one sequence and layer run in the order sent."""

    def __init__(self, advances: list[Advance], gather: Callable[[list[Any]], T]) -> None:
        self._submission = Submission(advances)
        self._abandoned = advances[0]._client._abandoned
        self._gather = gather
        self._outputs: list[Any] | None = None
        self._wanted = True

    def _send(self) -> Call[T]:
        self._abandoned.collect()
        advances, receiver = self._submission.advances, ctypes.byref(self._submission.pointer)
        if len(advances) == 1:
            c.recurd_submit(advances[0]._args, receiver)
        else:
            args = (c.recurd_advance_args * len(advances))(*(each._args for each in advances))
            c.recurd_submit_many(args, len(args), receiver)
        return self

    def _run(self) -> T:
        try:
            return self._send().result()
        finally:
            self._abandon()

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._submission.answered()

    def result(self) -> T:
        """Waits, and returns the output or raises the failure. It may be asked again."""
        self._submission.wait()
        self._wanted = False
        advances = self._submission.advances
        if self._submission.error is None:
            return self._gather_outputs()
        error = type(self._submission.error)(*self._submission.error.args)
        error.status = self._submission.error.status
        error.statuses = tuple(status_name(code) for each in advances for code in each._statuses)
        rows = [row for each in advances for row in each._sequences]
        if any(row and status == "ok" for row, status in zip(rows, error.statuses, strict=True)):
            error.output = self._gather_outputs()
        try:
            raise error
        finally:
            del error  # or its traceback would keep this frame, and the handles, in a cycle

    def _gather_outputs(self) -> T:
        if self._outputs is None:
            self._outputs = [each._output() for each in self._submission.advances]
        return self._gather(self._outputs)

    @property
    def kernel(self) -> str:
        """What ran the first advance, such as "hopper+cp". Empty until `result` has returned."""
        return decode(self._submission.advances[0]._report.kernel)

    def _abandon(self) -> None:
        if self._wanted and (self._submission.pointer or self._submission.error):
            self._wanted = False
            self._abandoned.add(self._submission)

    def __del__(self) -> None:
        self._abandon()


def _only(outputs: list[Any]) -> Any:
    return outputs[0]


def one(advance: Advance) -> Call[Any]:
    return Call([advance], _only)


def many(client: object, advances: Iterable[Advance]) -> Call[list[Any]]:
    listed = _checks.items("advances", advances, "a list of recurd.Advance")
    if not listed:
        raise InvalidError("advances is empty")
    for each in listed:
        if not isinstance(each, Advance):
            raise _checks.wrong_type("an entry of advances", each, "a recurd.Advance")
        if each._client is not client:
            raise InvalidError("an advance belongs to another client")
    if len(set(listed)) < len(listed) or any(each._used for each in listed):
        raise InvalidError("an Advance serves once, because it holds its output; make another")
    for each in listed:
        each._used = True
    return Call(listed, list)
