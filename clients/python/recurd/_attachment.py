"""The attached path: this process runs the kernels, on slots leased from the daemon's pool."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import typing
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from recurd import _arrays, _checks, _drafts, _operands
from recurd._arrays import Array, View
from recurd._errors import Error, InvalidError, NotWholeError
from recurd._handles import ModelHandle, SequenceHandle
from recurd._library import c, decode

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    SequenceT = TypeVar("SequenceT", bound=SequenceHandle, default=Any)
else:
    SequenceT = typing.TypeVar("SequenceT")  # a default needs Python 3.13

# The stream was capturing or did not finish, so the release can be tried again.
_STILL_LEASED = ("invalid", "timeout")

# A CUDA graph holds no reference to the attachment that it needs, so none is ever collected.
_open: set[Attachment] = set()
os.register_at_fork(after_in_child=_open.clear)


@_checks.signatures
class Attachment:
    """From `Model.attach`. It lasts until `close`, or the end of the program."""

    def __init__(self, model: ModelHandle, workspace_bytes: int | None) -> None:
        options = c.recurd_attach_options()
        if workspace_bytes is not None:
            size = _checks.size("workspace_bytes", workspace_bytes)
            options.workspace_bytes = size or -1
        self.model = model
        self._pointer = ctypes.c_void_p()
        receiver = ctypes.byref(self._pointer)
        c.recurd_attach(model._handle, options, receiver)
        self.device = decode(c.recurd_attachment_device(self._pointer))
        """Where its tensors must be: "cpu", or "cuda:N" as this process numbers its GPUs."""

        # close() takes both locks. A launch has its own, so that it never waits for the daemon.
        self._launching = threading.Lock()
        self._leasing = threading.Lock()
        self._leases: dict[str, Lease] = {}
        self._drafts: dict[int, _drafts.Draft] = {}
        self._captured: list[_drafts.Draft] = []  # graphs go on using their tensors
        _open.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # last in, first out: before a private daemon stops

    def __repr__(self) -> str:
        return f"<recurd.Attachment to model {self.model.name!r} on {self.device}>"

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the GPU and ends the leases. Its graphs must not be replayed afterwards."""
        with self._leasing, self._launching:
            if not self._pointer:
                return
            _arrays.synchronize(self.device)
            pointer, self._pointer = self._pointer, ctypes.c_void_p()
            _open.discard(self)
            self._leases.clear()
            self._drafts.clear()
            self._captured.clear()
            c.recurd_detach(pointer, _arrays.current_stream(self.device))

    def _open_pointer(self) -> ctypes.c_void_p:
        if not self._pointer:
            raise InvalidError("the attachment is closed")
        return self._pointer

    def lease(self, sequence: SequenceT) -> Lease[SequenceT]:
        """Takes the sole right to change a sequence. Leasing it again gives the same lease."""
        self.model._check_member(sequence)
        self.model.client._abandoned.collect(wait=True)
        slot = ctypes.c_int32()
        with self._leasing:
            pointer = self._open_pointer()
            c.recurd_lease(pointer, sequence._handle, ctypes.byref(slot))
            sequence._leased_on = self.device
            return self._leases.setdefault(sequence.id, Lease(self, sequence, slot.value))

    def _end(self, lease: Lease) -> None:
        with self._leasing:
            if self._leases.get(lease.sequence.id) is not lease:
                return
            stream = _arrays.current_stream(self.device)
            try:
                c.recurd_end_lease(self._pointer, lease.sequence._handle, stream)
            except Error as error:
                if error.status not in _STILL_LEASED:
                    self._forget(lease)
                raise
            self._forget(lease)

    def _forget(self, lease: Lease) -> None:
        del self._leases[lease.sequence.id]
        for draft in self._drafts.values():
            draft.forget_slot(lease.slot)

    def advance(
        self,
        layer: int,
        slots: Array | Iterable[int],
        *,
        cu_seqlens: Array | Iterable[int] | None = None,
        shortest: int = 0,
        longest: int = 0,
        out: Array | None = None,
        kernel: str | None = None,
        context_parallel: bool | str | None = None,
        draft: bool = False,
        **keywords: Array | float | None,
    ) -> Any:
        """Queues one layer's kernels on the current stream, and returns the output.

        `slots` and `cu_seqlens` are read when the kernels run, so a graph can be replayed with
        others. A slot of -1 is padding. Without `cu_seqlens` each slot takes one token. `shortest`
        and `longest`, if known, bound the lengths and help to pick the kernel. A `draft` of up
        to 16 tokens for each slot changes no state until `commit`.
        """
        index = self.model._check_layer(layer)
        if index in self._drafts:
            raise NotWholeError(f"layer {index} has a draft; commit it first")
        if _checks.flag("draft", draft):
            keywords = _drafts.snapshot_inputs(keywords)
            slots, cu_seqlens = _drafts.snapshot("slots", slots), _drafts.check_lengths(cu_seqlens)
        operands = _operands.Operands(keywords, self._place)
        rows = self._indices("slots", slots)
        starts = None if cu_seqlens is None else self._indices("cu_seqlens", cu_seqlens)
        if starts and starts.shape[0] != rows.shape[0] + 1:
            raise InvalidError(
                f"cu_seqlens has {starts.shape[0]} entries, but {rows.shape[0]} slots need one more"
            )
        shape = self.model.layers[index]
        result: Any = out
        if out is None:
            result = _arrays.empty(operands.lead, operands.output_shape(shape), on_host=False)
        output = self._check_device("out", operands.view_output(result, shape))

        steering = {
            "layer": index,
            "shortest": _checks.integer("shortest", shortest),
            "longest": _checks.integer("longest", longest),
            "kernel": _checks.optional_text("kernel", kernel),
            "context_parallel": _operands.context_parallel(context_parallel),
        }
        written = {"output": output.address, "output_bytes": output.nbytes, "draft": draft}
        self._launch(operands, rows, starts, **steering, **written)
        if draft:
            self._keep_draft(index, _drafts.Draft(rows, starts, operands, steering))
        if out is None and not _arrays.is_torch(operands.lead):
            result = _arrays.like(operands.lead, result)
        return result

    def commit(self, counts: Array | Iterable[int]) -> None:
        """Ends the drafts of all layers: row i of each keeps its first `counts[i]` tokens.

        `counts` is read when the kernels run, so a graph can draft, verify and commit.
        """
        kept = self._indices("counts", counts)
        if not self._drafts:
            raise InvalidError("there is no draft to commit")
        for draft in self._drafts.values():
            if draft.rows.shape[0] != kept.shape[0]:
                raise InvalidError(
                    f"the draft has {draft.rows.shape[0]} slots, but counts has {kept.shape[0]}"
                )
        for index, draft in list(self._drafts.items()):
            self._launch(
                draft.operands, draft.rows, draft.starts, **draft.steering, kept=kept.address
            )
            del self._drafts[index]

    def _keep_draft(self, layer: int, draft: _drafts.Draft) -> None:
        self._drafts[layer] = draft
        torch = sys.modules.get("torch")
        if self.device != "cpu" and torch and torch.cuda.is_current_stream_capturing():
            self._captured.append(draft)

    def _launch(
        self, operands: _operands.Operands, rows: View, starts: View | None, **fields: Any
    ) -> None:
        args = c.recurd_launch_args(
            slots=rows.address,
            sequence_count=rows.shape[0],
            cu_seqlens=starts and starts.address,
            stream=_arrays.current_stream(self.device),
            **fields,
        )
        operands.fill(args)
        with self._launching:
            _workspace = self._lend_workspace(args, operands.lead) if starts else None
            c.recurd_launch(self._open_pointer(), args)

    def _lend_workspace(self, args: ctypes.Structure, lead: Any) -> Any:
        """From PyTorch, for a convolution that the attachment's own workspace is too small for."""
        if not self.model.layers[args.layer].conv_width or not _arrays.is_torch(lead):
            return None
        size = ctypes.c_size_t()
        c.recurd_launch_workspace_bytes(self._open_pointer(), args, ctypes.byref(size))
        if not size.value:
            return None
        workspace = lead.new_empty(size.value, dtype=sys.modules["torch"].uint8)
        args.workspace, args.workspace_bytes = workspace.data_ptr(), size.value
        return workspace

    def _check_device(self, name: str, given: View) -> View:
        if given.device != self.device:
            raise InvalidError(f"{name} is on {given.device}, but the pool is on {self.device}")
        return given

    def _place(self, name: str, array: Any, given: View) -> View:
        if self._check_device(name, given).token_stride is None:
            return _arrays.dense_copy(name, array, on_host=False)
        return given

    def _indices(self, name: str, values: Any) -> View:
        """int32 on the device. An int64 tensor is converted there, which a graph can record."""
        if not hasattr(values, "__dlpack__"):
            return _arrays.view(name, self._upload(name, values))
        given = self._check_device(name, _arrays.view(name, values))
        if given.dtype not in ("int32", "int64") or len(given.shape) != 1:
            raise InvalidError(
                f"{name} is {given.dtype} {list(given.shape)}, but must be 1-D int32 or int64"
            )
        if given.dtype == "int32" and given.token_stride == 0:
            return given
        if given.device == "cpu":
            return _arrays.view(name, self._upload(name, values))
        return _arrays.view(name, _arrays.native(name, values).int().contiguous())

    def _upload(self, name: str, values: Any) -> Any:
        on_host = np.array(_operands.host_integers(name, values), np.int32)
        if self.device == "cpu":
            return on_host
        torch = sys.modules.get("torch")
        if torch is None or torch.cuda.is_current_stream_capturing():
            raise _checks.wrong_type(name, values, f"an array on {self.device}")
        return torch.from_numpy(on_host).to(self.device)


@_checks.signatures
class Lease(Generic[SequenceT]):
    """From `Attachment.lease`. It lasts until `release`, or until the attachment is closed."""

    def __init__(self, attachment: Attachment, sequence: SequenceT, slot: int) -> None:
        self.attachment = attachment
        self.sequence = sequence
        self.slot = slot
        """What stands for the sequence in the `slots` of `Attachment.advance`."""

    def __repr__(self) -> str:
        return f"<recurd.Lease of {self.sequence.id!r} in slot {self.slot}>"

    def __enter__(self) -> Lease[SequenceT]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        """Waits for the current stream, which must follow all work on the slot, and ends."""
        self.attachment._end(self)


def _close_all() -> None:
    """A program that ends in good order gives its sequences back, rather than losing them."""
    for attachment in list(_open):
        with contextlib.suppress(Error, RuntimeError):
            attachment.close()
