"""Reads a call's inputs as a `Prompt` for each row: its tokens, and the context of each token.

An image, an embedding or a position id of the caller's own marks the tokens that it shapes, so that
no other input is ever matched to their state. A prompt can be read in any pieces, since it knows
every token's position and vector. `check_supported` refuses what a recurrence cannot honour.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recurd._conversations.history import NO_ID, History, mark_of
from recurd._conversations.weights import raw_bytes
from recurd._errors import InvalidError, UnsupportedError

Keywords = dict[str, Any]

_MEDIA = {"image": "pixel_values", "video": "pixel_values_videos"}
MEDIA_NAMES = (
    *_MEDIA.values(),
    *(f"{kind}_grid_thw" for kind in _MEDIA),
    "mm_encoder_outputs",
    "mm_token_type_ids",
)
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_AXES = 3  # of a multimodal position: time, height and width


def lead_of(keywords: Keywords) -> Any:
    """The tensor that gives the batch's rows and columns."""
    embeddings = keywords.get("inputs_embeds")
    return keywords.get("input_ids") if embeddings is None else embeddings


def real_of(keywords: Keywords) -> Tensor:
    """Which of the lead's columns hold a token rather than padding, on the host."""
    rows, length = lead_of(keywords).shape[:2]
    if length == 0:
        raise InvalidError("there is no token to read")
    mask = keywords.get("attention_mask")
    if mask is None:
        return torch.ones(rows, length, dtype=torch.bool)
    if mask.shape[0] != rows or mask.shape[1] < length:
        raise InvalidError(
            f"attention_mask is {list(mask.shape)}, but the input has {rows} rows of {length}"
        )
    real: Tensor = mask[:, -length:].bool().cpu()
    return real


def is_multimodal(model: Any) -> bool:
    return hasattr(model.base_model, "get_rope_index")


def check_supported(keywords: Keywords) -> None:
    """A row is one sequence, whose every token follows all those before it."""
    mask, samples = keywords.get("attention_mask"), keywords.get("seq_idx")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        raise UnsupportedError(
            "attention_mask must be [rows, columns]: a recurrent layer can follow no other pattern"
        )
    if keywords.get("is_causal") is False:
        raise UnsupportedError("is_causal is False, but stored states and KV must be causal")

    rows = len(lead_of(keywords))
    packed = [x for x in _BOUNDARIES if keywords.get(x) is not None and len(keywords[x]) > rows + 1]
    if samples is not None and (samples != samples[..., :1]).any():
        packed.append("seq_idx")
    if mask is not None and (mask > 1).any():
        packed.append("attention_mask")
    if (given := keywords.get("position_ids")) is not None and _starts_again(given, keywords):
        packed.append("position_ids")
    if packed:
        raise UnsupportedError(
            f"{packed[0]} packs several samples into a row, whose states recurd would not keep "
            "apart: give each sample a row of its own"
        )


def _starts_again(positions: Tensor, keywords: Keywords) -> bool:
    """On three axes an image's tokens go back and forth, though never to 0."""
    has_axes = positions.dim() == 3 and len(positions) == _AXES
    if positions.dim() == 3:
        positions = positions.amax(0) if has_axes else positions[0]
    real = real_of(keywords)
    positions = positions.cpu()[:, -real.shape[1] :].expand(real.shape)
    rows = [row[own] for row, own in zip(positions, real, strict=True)]
    if has_axes:
        return any(((row[1:] == 0) & (row[:-1] > 0)).any() for row in rows)
    return any((row.diff() <= 0).any() for row in rows)


def _bytes(tensor: Tensor) -> bytes:
    return raw_bytes(tensor).cpu().numpy().tobytes()


def _embedding_marks(vectors: Tensor) -> list[int]:
    return [mark_of(b"embedding" + _bytes(each)) for each in vectors.cpu()]


@dataclass
class _Item:
    """An image or a video."""

    digest: bytes
    count: int
    features: Callable[[], Tensor]
    """A vector for each token. They are computed only if one of the tokens is to be read."""
    places: list[int] = field(default_factory=list)


class Prompt:
    """One row, without its padding. Its first token has the index `start` in its conversation."""

    def __init__(self, ids: list[int], start: int = 0, offset: int = 0) -> None:
        self.ids, self.start = ids, start
        self.history = History.plain(ids, offset)
        self.has_own_positions = False
        self.borrowed_until = 0
        """The tokens before this may stand for images that were read, and not given again."""
        self._offset = offset
        self._positions: Tensor | None = None  # [3, tokens], where they do not simply count on
        self._embeddings: Tensor | None = None
        self._items: list[_Item] = []

    def piece(self, at: int, ids: list[int]) -> History:
        """The history of `ids`, which begin at index `at`, and may go on past the prompt's end."""
        first = at - self.start
        piece = self.history[first : first + len(ids)]
        generated = History.plain(ids[len(piece) :], self.offset)
        if generated and self.has_own_positions:
            generated.marks = self._position_marks(generated, at + len(piece))
        piece.extend(generated)
        return piece

    @property
    def offset(self) -> int:
        return self.history.offset if self.history else self._offset

    def positions(self, at: int, count: int) -> Tensor:
        """[3, count]. Those past the prompt's end count on from its last."""
        indices = torch.arange(at, at + count) - self.start
        if self._positions is None or not self.ids:
            return self._counted(at, count)
        inside = indices.clamp(max=len(self.ids) - 1)
        positions = self._positions[:, inside]
        if not self.has_own_positions:
            positions = torch.where(indices == inside, positions, positions.amax(0))
        return positions + indices - inside

    def _counted(self, at: int, count: int) -> Tensor:
        offsets = self.history.offsets[at - self.start : at - self.start + count]
        offsets += [self.offset] * (count - len(offsets))
        return (torch.arange(at, at + count) + torch.tensor(offsets).long()).expand(_AXES, -1)

    def _position_marks(self, piece: History, at: int, usual: Tensor | None = None) -> list[int]:
        """The piece's marks, changed for each token that is not at its usual position."""
        given, marks = self.positions(at, len(piece)), list(piece.marks)
        usual = self._counted(at, len(piece)) if usual is None else usual
        for i in (given != usual).any(0).nonzero().flatten().tolist():
            shift = (given[:, i] - (at + i)).tolist()  # the same all along a run of tokens
            marks[i] = mark_of(repr(("position", marks[i], shift)).encode())
        return marks

    def vectors(self, at: int, count: int) -> Iterator[tuple[list[int], Tensor]]:
        """Among `count` tokens from `at`: the places of those whose vector is not their id's."""
        first = at - self.start
        if self._embeddings is not None and len(vectors := self._embeddings[first : first + count]):
            yield list(range(len(vectors))), vectors
        for item in self._items:
            if own := [i for i, place in enumerate(item.places) if 0 <= place - first < count]:
                yield [item.places[i] - first for i in own], item.features()[own]

    # Building one

    def _set_embeddings(self, vectors: Tensor) -> None:
        self._embeddings = vectors
        self.history.tokens, self.history.marks = [NO_ID] * len(vectors), _embedding_marks(vectors)

    def _place(self, items: Iterator[_Item], token: int, kind: str) -> None:
        free = [i for i, each in enumerate(self.ids) if each == token]
        while free:
            if (item := next(items, None)) is None or item.count > len(free):
                raise _miscounted(kind)
            item.places, free = free[: item.count], free[item.count :]
            first, later = mark_of(b"first" + item.digest), mark_of(b"later" + item.digest)
            for place in item.places:
                self.history.marks[place] = first if place == item.places[0] else later
            self._items.append(item)

    def _set_grid_positions(self, positions: Tensor) -> None:
        self._positions = positions + self.start + self._offset
        indices = torch.arange(len(self.ids)) + self.start
        self.history.offsets = (self._positions.amax(0) - indices).tolist()

    def _set_own_positions(self, given: Tensor) -> None:
        usual = self.positions(self.start, len(self.ids))
        if not given.equal(usual):
            self._positions, self.has_own_positions = given, True
            marks, kept = self._position_marks(self.history, self.start, usual), self.borrowed_until
            self.history.marks[kept:] = marks[kept:]

    def _borrow_images(self, known: History, placeholders: set[int]) -> None:
        """A placeholder without its image stands for the one that the conversation has there."""
        pairs = zip(
            self.history.tokens, self.history.marks, known.tokens, known.marks, strict=False
        )
        for i, (token, mark, known_token, known_mark) in enumerate(pairs):
            if token in placeholders and not mark and known_mark and known_token in (token, NO_ID):
                self.history.marks[i] = max(known_mark, 1)
                self.borrowed_until = i + 1
        if (end := self.borrowed_until) and self._positions is None:
            following = known.offsets[min(end, len(known) - 1)]
            self.history.offsets = known.offsets[:end] + [following] * (len(self.ids) - end)

    def _match_embeddings(self, known: History, embed: Callable[[list[int]], Tensor]) -> None:
        """A token and its embedding are the same input, so take the form that the history has."""
        own = self.history
        mixed = [
            i
            for i, (ours, theirs) in enumerate(zip(own.tokens, known.tokens, strict=False))
            if (ours == NO_ID) != (theirs == NO_ID) and min(own.marks[i], known.marks[i]) == 0
        ]
        ids = [max(own.tokens[i], known.tokens[i]) for i in mixed]
        for i, mark in zip(mixed, _embedding_marks(embed(ids)) if ids else [], strict=True):
            if mark == max(own.marks[i], known.marks[i]):
                own.tokens[i], own.marks[i] = known.tokens[i], known.marks[i]


def _miscounted(kind: str) -> InvalidError:
    return InvalidError(
        f"the {kind}s do not fit the prompt's {kind} tokens: give all of a conversation's {kind}s, "
        "or none once they have been read"
    )


def _items(model: Any, kind: str, keywords: Keywords) -> list[_Item]:
    pixels = keywords.get(_MEDIA[kind])
    grids: Any = keywords.get(f"{kind}_grid_thw")
    encoded: Any = (keywords.get("mm_encoder_outputs") or {}).get(kind)
    if pixels is None and encoded is None:
        return []
    if keywords.get("inputs_embeds") is not None:
        raise UnsupportedError(f"give the {kind}s with input_ids, or put them into inputs_embeds")
    is_placed = grids is not None and keywords.get("mm_token_type_ids") is not None

    def digest(index: int, content: Tensor) -> bytes:
        layout = (kind, content.shape, content.dtype, is_placed and grids[index].tolist())
        return hashlib.blake2b(repr(layout).encode() + _bytes(content)).digest()

    if pixels is None:
        outputs = enumerate(encoded.pooler_output)
        return [_Item(digest(i, x), len(x), x.detach) for i, x in outputs]
    if grids is None or grids.prod(1).sum() != len(pixels):
        raise InvalidError(
            f"{kind}_grid_thw must give the patches of each {kind} in {_MEDIA[kind]}"
        )

    def item(index: int, patches: Tensor) -> _Item:
        @cache
        def features() -> Tensor:
            encode = getattr(model.base_model, f"get_{kind}_features")
            inputs = patches.to(model.device), grids[index : index + 1].to(model.device)
            return torch.cat(list(encode(*inputs, return_dict=True).pooler_output))

        merged = model.config.vision_config.spatial_merge_size**2
        content = digest(index, patches) + _bytes(grids[index].long())
        return _Item(content, len(patches) // merged, features)

    return [item(*each) for each in enumerate(torch.split(pixels, grids.prod(1).tolist()))]


def _add_media(model: Any, prompts: list[Prompt], keywords: Keywords, real: Tensor) -> None:
    for kind in _MEDIA:
        if listed := _items(model, kind, keywords):
            items = iter(listed)
            for prompt in prompts:
                prompt._place(items, getattr(model.config, f"{kind}_token_id"), kind)
            if next(items, None):
                raise _miscounted(kind)

    ids, types = keywords.get("input_ids"), keywords.get("mm_token_type_ids")
    grids = {name: keywords.get(name) for name in (f"{kind}_grid_thw" for kind in _MEDIA)}
    if ids is None or types is None or all(each is None for each in grids.values()):
        return
    positions, _ = model.base_model.get_rope_index(
        ids,
        mm_token_type_ids=types[:, -ids.shape[1] :].to(ids.device),
        attention_mask=real.to(ids.device),
        **{name: each if each is None else each.to(ids.device) for name, each in grids.items()},
    )
    for row, (prompt, own) in enumerate(zip(prompts, real, strict=True)):
        prompt._set_grid_positions(positions[:, row].cpu()[:, own])


def read_prompts(
    model: Any, keywords: Keywords, histories: list[History], *, whole: bool
) -> list[Prompt]:
    """`whole` inputs repeat the rows' histories. Others follow them."""
    real, embeddings = real_of(keywords), keywords.get("inputs_embeds")
    ids = keywords["input_ids"].cpu() if embeddings is None else torch.zeros_like(real).long()
    prompts = [
        Prompt(row[own].tolist(), *((0, 0) if whole else (len(history), history.offset)))
        # PyTorch would wake all its threads to index a long row.
        for row, own, history in zip(ids.numpy(), real.numpy(), histories, strict=True)
    ]
    if embeddings is not None:
        for prompt, row, own in zip(prompts, embeddings, real, strict=True):
            prompt._set_embeddings(row[own.to(row.device)])
    if is_multimodal(model):
        _add_media(model, prompts, keywords, real)

    def embed(tokens: list[int]) -> Tensor:
        vectors: Tensor = model.get_input_embeddings()(torch.tensor(tokens, device=model.device))
        return vectors

    placeholders = {getattr(model.config, f"{kind}_token_id", NO_ID) for kind in _MEDIA} - {NO_ID}
    for prompt, history in zip(prompts, histories, strict=True):
        if whole and not (history.is_text and prompt.history.is_text):
            prompt._borrow_images(history, placeholders)
            prompt._match_embeddings(history, embed)

    if (given := keywords.get("position_ids")) is not None:
        given = given.cpu()[-_AXES:] if given.dim() == 3 else given.cpu()
        given = given[..., -real.shape[1] :].long().expand(_AXES, *real.shape)
        for row, (prompt, own) in enumerate(zip(prompts, real, strict=True)):
            prompt._set_own_positions(given[:, row, own])
    return prompts
