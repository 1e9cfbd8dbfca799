"""An RWKV checkpoint whose sequences are in the daemon."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from recurd import _checks, _route
from recurd._client import Client
from recurd._errors import ConflictError, Error, InvalidError, NotFoundError, NotWholeError
from recurd._files import Place
from recurd._route import PathChoice, Route
from recurd._sequence import Sequence
from recurd.rwkv import _files, _states
from recurd.rwkv._network import Network


@_checks.signatures
class Engine:
    """From `load`. `model` is the recurd model, and `path` is "attached" or "inline".

    A sequence has all of its state in the daemon, so it can be saved, forked and rewound as any.
    """

    def __init__(self, network: Network, route: Route) -> None:
        self.model = route.model
        self.path = route.path
        self.version = network.version
        self._network, self._route = network, route
        self._close = weakref.finalize(self, route.close)

    def __repr__(self) -> str:
        return f"<recurd.rwkv.Engine of model {self.model.name!r} on {self._route}>"

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """The sequences stay in the daemon."""
        self._close()

    def open(self, id: str) -> Sequence:
        """Resumes the sequence, or creates it, from the checkpoint's tuned state if it has one."""
        if _states.tuned_name(0) in self._network.weights:
            with contextlib.suppress(ConflictError):
                return self.import_state(id, self._network.weights)
        return self.model.open(id)

    def import_state(self, id: str, state: Any, *, replace: bool = False) -> Sequence:
        """Creates a sequence from a running state or a tuned one, or from a file of either."""
        given = _files.read(state) if isinstance(state, str | os.PathLike) else state
        parsed = _states.parse(self._network, given)
        if replace:
            with contextlib.suppress(NotFoundError):
                self.model.open(id, mode="existing").delete()
        sequence = self.model.open(id, mode="new")
        try:
            _states.put(self._network, sequence, parsed)
            sequence.checkpoint()  # so that a rewind to the start comes back here, not to zero
        except BaseException:
            with contextlib.suppress(Error):
                sequence.delete()
            raise
        return sequence

    def export_state(
        self, sequence: Sequence, file: Place | None = None, *, tuned: bool = False
    ) -> list[Tensor] | dict[str, Tensor]:
        """The state as the rwkv package takes it, also written to `file` if one is given.

        `tuned` gives the form of a tuned initial state, which has no token shifts.
        """
        with self._route.hold():
            self._check_whole(sequence)
            state = _states.get(self._network, sequence)
        tensors = _states.as_tuned(state) if tuned else _states.as_running(self._network, state)
        if file is not None:
            _files.write(file, tensors)
        return tensors

    def forward(self, sequence: Sequence, tokens: Any, *, full_output: bool = False) -> Tensor:
        """Reads token ids, and returns the logits after the last, or after each of them."""
        return self.forward_many([sequence], [tokens], full_output=full_output)[0]

    def forward_many(
        self, sequences: Iterable[Sequence], tokens: Iterable[Any], *, full_output: bool = False
    ) -> list[Tensor]:
        """The same for several sequences in one pass. Their numbers of tokens may differ."""
        rows = _checks.items("sequences", sequences, "a list of sequences")
        ids = [self._ids(each) for each in _checks.items("tokens", tokens, "a list of lists")]
        if len(ids) != len(rows) or not rows:
            raise InvalidError(f"there are {len(rows)} sequences, but {len(ids)} lists of tokens")
        with self._route.hold():
            return self._read(rows, ids, self._shifts(rows), full_output)

    def generate(
        self,
        sequence: Sequence,
        tokens: Any,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: Iterable[int] = (0,),
        on_token: Callable[[int], object] | None = None,
    ) -> list[int]:
        """Reads `tokens` and returns new ones, up to one in `stop`. Temperature 0 is greedy.

        The last of them has not been read: to go on, begin the next call's `tokens` with it.
        """
        count = _checks.integer("max_new_tokens", max_new_tokens, least=1)
        if not (temperature >= 0 and 0 < top_p <= 1):
            raise InvalidError("temperature must be at least 0, and top_p above 0 and at most 1")
        unread, ends, made = self._ids(tokens), set(stop), list[int]()
        with self._route.hold():
            shifts = self._shifts([sequence])
            while len(made) < count and ends.isdisjoint(made[-1:]):
                logits = self._read([sequence], [unread], shifts, full_output=False)[0]
                unread = [_sample(logits, temperature, top_p)]
                made += unread
                if on_token:
                    on_token(made[-1])
        return made

    def _ids(self, tokens: Any) -> list[int]:
        plain = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        listed = (
            [plain] if isinstance(plain, int) else _checks.items("tokens", plain, "a list of ids")
        )
        if not listed:
            raise InvalidError("there is no token to read")
        most = self._network.vocabulary - 1
        return [_checks.integer("a token's id", each, 0, most) for each in listed]

    def _check_whole(self, sequence: Sequence) -> None:
        self.model._check_member(sequence)
        if len(set(sequence.positions)) > 1:
            raise NotWholeError(
                f'sequence "{sequence.id}" was interrupted between its layers: rewind it'
            )

    def _shifts(self, sequences: list[Sequence]) -> Tensor:
        for sequence in sequences:
            self._check_whole(sequence)
        if len({sequence.id for sequence in sequences}) < len(sequences):
            raise InvalidError("a sequence is given twice")
        each = [_states.get_shifts(self._network, sequence) for sequence in sequences]
        return torch.stack(each, dim=2).to(self._route.device)

    def _read(
        self, sequences: list[Sequence], ids: list[list[int]], shifts: Tensor, full_output: bool
    ) -> list[Tensor]:
        lengths = [len(each) for each in ids]
        packed = torch.tensor([token for each in ids for token in each], device=self._route.device)
        x = self._network.run(packed, lengths, shifts, self._route.prepare(sequences, lengths))
        if full_output:
            return list(torch.split(self._network.logits(x), lengths))
        return list(
            self._network.logits(torch.stack([each[-1] for each in torch.split(x, lengths)]))
        )


def _sample(logits: Tensor, temperature: float, top_p: float) -> int:
    if temperature == 0:
        return int(logits.argmax())
    chances, order = (logits / temperature).softmax(0).sort(descending=True)
    chances[chances.cumsum(0) - chances >= top_p] = 0
    return int(order[torch.multinomial(chances, 1)])


@_checks.signature
def load(
    checkpoint: Place | Mapping[str, Tensor],
    client: Client,
    name: str | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    path: PathChoice = "auto",
    deterministic: bool = False,
) -> Engine:
    """Loads a .pth or safetensors checkpoint as RWKV's makers publish it, and defines its model.

    By default it runs in bfloat16 on the current GPU, or in float32 if there is none. `revision`
    defaults to a fingerprint of the weights.
    """
    wanted = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        where = torch.empty(0, device=wanted).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise InvalidError(f"device is {wanted!r}, which cannot be used: {error}") from None
    dtype = dtype or (torch.float32 if where.type == "cpu" else torch.bfloat16)
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise InvalidError(f"dtype is {dtype!r}, but must be torch.float32, float16 or bfloat16")
    if isinstance(checkpoint, str | os.PathLike):
        network, stem = Network(_files.read(checkpoint), where, dtype), PurePath(checkpoint).name
    else:
        network, stem = Network(checkpoint, where, dtype), "rwkv"
    if revision is None:
        revision = _route.fingerprint(sorted(network.weights.items()))
    if name is None:
        name = f"{stem.removesuffix('.pth')[:48]}@{revision[:48]}"
    model = _route.define(client, name, network.layers(), revision, deterministic)
    return Engine(network, Route(model, where, path))
