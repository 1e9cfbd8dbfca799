"""Runs an RWKV network on sequences, and keeps the histories of those that are conversations.

A pass that fails may leave a sequence's layers at different positions; it then needs a rewind.
"""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from recurd._client import Sequence
from recurd._conversations import seeking
from recurd._conversations.conversation import Conversation
from recurd._conversations.history import History
from recurd._conversations.host import Host
from recurd._conversations.registry import Registry
from recurd._conversations.route import Route
from recurd._conversations.weights import Watch, Weights
from recurd._errors import ConflictError
from recurd.rwkv import _states
from recurd.rwkv._network import Network

Row = Conversation | Sequence

_KEEP_BYTES = 1 << 28  # of the histories of sequences that have no handle
_HELD_BY_DAEMON = ("att.time_faaaa",)


def _sequence_of(row: Row) -> Sequence:
    return row.sequence if isinstance(row, Conversation) else row


def _sampled_revision(weights: Weights) -> str:
    """The revision in saves that have no record. It was taken from 64 values of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
        values = tensor.flatten()
        digest.update(values[:: len(values) // 64 | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


class Session(Host):
    def __init__(self, network: Network, route: Route) -> None:
        super().__init__(route, attends=False, vocabulary=network.vocabulary)
        self.network = network
        self.conversations = Registry(self, _KEEP_BYTES)
        self._watch = Watch(network.weights, _HELD_BY_DAEMON)  # they may be the caller's tensors

    def _inspect(self, thorough: bool) -> str | None:
        return "" if self._watch.matches(self.network.weights, thorough=thorough) else None

    def initialise(self, sequence: Sequence, origin: Tensor | None) -> bool:
        if origin is not None:
            state = _states.unflatten(self.network, origin)
        elif _states.tuned_name(0) in self.network.weights:
            state = _states.parse(self.network, self.network.weights)
        else:
            return False
        _states.put(self.network, sequence, state)
        return True

    def bring_up_to_date(self, conversation: Conversation) -> None:
        """Moves a conversation of another revision onto these weights."""
        old = conversation.sequence
        if old.model.name == self.route.model.name:
            if not (conversation.history or conversation.overshot):
                seeking.prepare_to_append(conversation, thorough=False)
            return
        is_complete = conversation.history and not conversation.overshot
        if not is_complete and old.model.revision == _sampled_revision(self.network.weights):
            state = _states.get(self.network, old)
            conversation.start_on_stand_in()
            _states.put(self.network, conversation.sequence, state, old.position)
            conversation.forget_tokens()
        elif conversation.history or not conversation.overshot:
            seeking.rewind(conversation, len(conversation.history))
        else:
            raise ConflictError(
                f'sequence "{old.id}" belongs to model "{old.model.name}", and has no tokens that '
                "these weights could read again: give turn() the whole conversation, or move the "
                "state with export_state() and import_state()"
            )

    def read(self, conversation: Conversation, tokens: list[int]) -> None:
        self.run([conversation], [tokens])

    def shifts(self, rows: list[Row]) -> Tensor:
        """The token shifts, which `run` updates. They can be read only while there is no lease."""
        for row in rows:
            self.route.release(_sequence_of(row).id)
        each = [_states.get_shifts(self.network, _sequence_of(row)) for row in rows]
        return torch.stack(each, dim=2).to(self.route.device)

    def run(
        self,
        rows: list[Row],
        ids: list[list[int]],
        shifts: Tensor | None = None,
        *,
        full_output: bool = False,
    ) -> list[Tensor]:
        """Reads each row's ids, and returns its logits after the last of them, or after each."""
        shifts = self.shifts(rows) if shifts is None else shifts
        recorded = [
            (x, own) for x, own in zip(rows, ids, strict=True) if isinstance(x, Conversation)
        ]
        for conversation, _ in recorded:
            conversation.claim()
        lengths = [len(each) for each in ids]
        packed = torch.tensor([token for each in ids for token in each], device=self.route.device)
        launch = self.route.prepare(list(map(_sequence_of, rows)), lengths)
        try:
            x = self.network.run(packed, lengths, shifts, launch)
        except BaseException:
            for conversation, _ in recorded:
                conversation.overshot = True
            raise
        for conversation, own in recorded:
            conversation.history.extend(History.plain(own))
        if full_output:
            return list(torch.split(self.network.logits(x), lengths))
        lasts = torch.stack([each[-1] for each in torch.split(x, lengths)])
        return list(self.network.logits(lasts))
