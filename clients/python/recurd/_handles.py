"""librecurd's handles, as the modules below `Client`, `Model` and `Sequence` need them."""

from __future__ import annotations

from collections.abc import Iterable

from recurd import _arrays, _checks, _layer
from recurd._errors import InvalidError
from recurd._layer import Layer
from recurd._library import Handle, c, decode
from recurd._submission import Abandoned


class ClientHandle:
    def __init__(self, handle: Handle) -> None:
        self._open_handle: Handle | None = handle
        self._abandoned = Abandoned()

    @property
    def _handle(self) -> Handle:
        handle = self._open_handle
        if handle is None:
            raise InvalidError("the client is closed")
        return handle


class ModelHandle:
    def __init__(self, client: ClientHandle, handle: Handle) -> None:
        self.client = client
        self._handle = handle
        self.name = decode(c.recurd_model_name(handle))
        self.revision = decode(c.recurd_model_revision(handle))
        self.deterministic = bool(c.recurd_model_deterministic(handle))
        self.layers = tuple(map(self._describe, range(c.recurd_model_layer_count(handle))))

    def _describe(self, index: int) -> Layer:
        struct = c.recurd_layer()
        c.recurd_model_layer(self._handle, index, struct)
        return _layer.from_struct(struct)

    def _check_layer(self, layer: int) -> int:
        index = _checks.integer("layer", layer, -_checks.INT64_MAX, _checks.INT64_MAX)
        if not 0 <= index < len(self.layers):
            raise InvalidError(
                f'there is no layer {index}: model "{self.name}" has layers 0 to '
                f"{len(self.layers) - 1}"
            )
        return index

    def _check_member(self, sequence: SequenceHandle) -> None:
        if not isinstance(sequence, SequenceHandle):
            raise _checks.wrong_type("a sequence", sequence, "what Model.open() returns")
        if sequence.model.client is not self.client:
            raise InvalidError(f'sequence "{sequence.id}" was opened through another client')
        if sequence.model.name != self.name:
            raise InvalidError(
                f'sequence "{sequence.id}" is of model "{sequence.model.name}", not "{self.name}"'
            )

    def _check_members(
        self, sequences: Iterable[SequenceHandle | None]
    ) -> list[SequenceHandle | None]:
        rows = _checks.items("sequences", sequences, "a list of sequences")
        for sequence in rows:
            if sequence is not None:
                self._check_member(sequence)
        return rows


class SequenceHandle:
    def __init__(self, model: ModelHandle, id: str, handle: Handle) -> None:
        self.model = model
        self.id = id
        self._handle = handle
        self._leased_on = "cpu"  # the device whose current stream a checkpoint must wait for

    def _finish_calls(self) -> int:
        """Waits for abandoned advances. Returns the stream on which a lease's kernels run."""
        self.model.client._abandoned.collect(wait=True)
        return _arrays.current_stream(self._leased_on)
