"""An RWKV checkpoint whose sequences are in the daemon: `load`, and the calls of its `Engine`.

Arguments are checked here, before any state changes, and `Session` runs the network. A sequence
that other weights saved is read again from its tokens, or raises ConflictError if it has none.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from recurd import _checks
from recurd._client import Client, Model, Sequence
from recurd._conversations import seeking
from recurd._conversations.conversation import Conversation
from recurd._conversations.history import History
from recurd._conversations.route import PathChoice, Route
from recurd._conversations.turn import Durability, NewAttachments, Prompt, Turn
from recurd._conversations.weights import fingerprint
from recurd._errors import Error, InvalidError, NotFoundError, NotWholeError
from recurd._files import Place
from recurd.rwkv import _files, _states
from recurd.rwkv._network import Network
from recurd.rwkv._sequence import RecordedSequence
from recurd.rwkv._session import Row, Session


@_checks.signatures
class Engine:
    """From `load`. A sequence has all of its state in the daemon."""

    def __init__(self, session: Session) -> None:
        self.version = session.network.version
        self._session, self._network, self._route = session, session.network, session.route
        self._close = weakref.finalize(self, session.route.close)

    @property
    def model(self) -> Model:
        """The recurd model."""
        return self._route.model

    @property
    def path(self) -> str:
        """Either "attached" or "inline"."""
        return self._route.path

    def __repr__(self) -> str:
        return f"<recurd.rwkv.Engine of model {self.model.name!r} on {self._route}>"

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """The sequences stay in the daemon."""
        self._close()

    def open(self, id: str, *, salt: str | None = None) -> Sequence:
        """Resumes the sequence, or creates it, from the checkpoint's tuned state if it has one.

        What it stores is found only by prompts with the same `salt`, which it then keeps.
        """
        _checks.text("id", id)
        _checks.optional_text("salt", salt)
        conversations = self._session.conversations
        with self._session.call():
            conversation = conversations.open(id, salt)
            self._session.bring_up_to_date(conversation)
            return RecordedSequence(conversations, conversation)

    def import_state(self, id: str, state: Any, *, replace: bool = False) -> Sequence:
        """Creates a sequence from a running state or a tuned one, or from a file of either."""
        given = _files.read(state) if isinstance(state, str | os.PathLike) else state
        origin = _states.flatten(_states.parse(self._network, given))
        with self._session.call():
            if replace:
                with contextlib.suppress(NotFoundError):
                    self.model.client.delete(id)
            conversation = Conversation(self._session, id, self.model.open(id, mode="new"))
            conversation.note(start=fingerprint({"origin": origin}), origin=origin)
            try:
                conversation.begin()
            except BaseException:
                with contextlib.suppress(Error):
                    conversation.sequence.delete()
                raise
            return RecordedSequence(self._session.conversations, conversation)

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
        with self._session.call():
            return self._session.run(self._rows(rows, ids), ids, full_output=full_output)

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
        sample, unread = _sampler(temperature, top_p), self._ids(tokens)
        self.model._check_member(sequence)
        with self._session.conversations.turn_on([sequence.id]), self._session.call():
            (row,) = self._rows([sequence], [unread])
            return self._write(row, unread, count, sample, set(stop), on_token)

    def turn(
        self,
        id: str,
        prompt: Prompt,
        max_new_tokens: int,
        *,
        salt: str | None = None,
        on_token: Callable[[int], object] | None = None,
        attachments: NewAttachments = None,
        durability: Durability = "disk",
        publish: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        stop: Iterable[int] = (0,),
    ) -> list[int]:
        """Replies to a whole conversation, reading as little of it as it can, and saves it.

        It is `recurd.transformers.Engine.turn`, with the sampling of `generate`.
        """
        reply = functools.partial(self._reply, _sampler(temperature, top_p), set(stop))
        return Turn(
            self._session.conversations,
            reply,
            id,
            prompt,
            max_new_tokens,
            salt,
            on_token,
            attachments,
            durability,
            publish,
        ).take()

    def _reply(
        self,
        sample: Callable[[Tensor], int],
        ends: set[int],
        conversation: Conversation,
        tokens: list[int],
        count: int,
        emit: Callable[[int], None],
    ) -> None:
        seeking.seek(conversation, History.plain(tokens[:-1]))
        if unread := tokens[len(conversation.history) : -1]:
            self._session.read(conversation, unread)
        conversation.mark(len(tokens) - 1)
        self._write(conversation, tokens[-1:], count, sample, ends, emit)

    def _write(
        self,
        row: Row,
        unread: list[int],
        count: int,
        sample: Callable[[Tensor], int],
        ends: set[int],
        on_token: Callable[[int], object] | None,
    ) -> list[int]:
        made, shifts = list[int](), self._session.shifts([row])
        while len(made) < count and ends.isdisjoint(made[-1:]):
            unread = [sample(self._session.run([row], [unread], shifts)[0])]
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

    def _rows(self, sequences: list[Sequence], ids: list[list[int]]) -> list[Row]:
        """The sequences, ready for these tokens. A handle from elsewhere keeps no record."""
        for sequence in sequences:
            self._check_whole(sequence)
        if len({sequence.id for sequence in sequences}) < len(sequences):
            raise InvalidError("a sequence is given twice")
        thorough = max(map(len, ids)) > 1
        self._session.identify(thorough=thorough)
        rows: list[Row] = []
        for sequence in sequences:
            if isinstance(sequence, RecordedSequence):
                sequence._notice_advances()
                seeking.prepare_to_append(sequence._conversation, thorough=thorough)
            rows.append(getattr(sequence, "_conversation", sequence))
        return rows


def _sampler(temperature: float, top_p: float) -> Callable[[Tensor], int]:
    if not (temperature >= 0 and 0 < top_p <= 1):
        raise InvalidError("temperature must be at least 0, and top_p above 0 and at most 1")
    return functools.partial(_sample, temperature=temperature, top_p=top_p)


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
        revision = fingerprint(network.weights)
    if name is None:
        name = f"{stem.removesuffix('.pth')[:48]}@{revision[:48]}"
    route = Route(
        client,
        name,
        network.layers(),
        revision=revision,
        deterministic=deterministic,
        device=where,
        path=path,
    )
    return Engine(Session(network, route))
