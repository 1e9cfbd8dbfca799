"""Pages and context on a sequence's checkpoints."""

import pytest
from support import LAYER, make_inputs

import recurd

pytest.importorskip("torch")
from pools import Pools, assert_equal

TOKENS = list(range(20))


@pytest.fixture
def sequence(client: recurd.Client, name: str) -> recurd.Sequence:
    sequence = client.define(name, [LAYER]).open(name)
    sequence.advance(0, **make_inputs(len(TOKENS)))
    return sequence


def test_a_range_of_tokens_is_read_from_a_forks_pages(
    sequence: recurd.Sequence, device: str
) -> None:
    source, target, before = (Pools(sequence.model, device, seed) for seed in (0, 1, 1))
    sequence.checkpoint(tokens=TOKENS, pages=source.only_pages, blocks=[5, 4, 3, 2])
    assert sequence.checkpoints()[0].page_bytes == sum(x.numel() for x in source.row_bits(0, 20))
    sequence.fork(f"{sequence.id}/fork").read_pages(target.only_pages, start=5, end=13)
    assert_equal(target.row_bits(5, 13), source.row_bits(5, 13, [5, 4, 3, 2]))
    for start, end in ((0, 5), (13, 99)):
        assert_equal(target.row_bits(start, end), before.row_bits(start, end))


def test_pages_that_cannot_be_read_say_why(sequence: recurd.Sequence) -> None:
    pools, longer = Pools(sequence.model), Pools(sequence.model, page_tokens=12)
    sequence.checkpoint(tokens=TOKENS)
    with pytest.raises(recurd.NotFoundError, match="the checkpoint at 20 has no pages"):
        sequence.fetch_pages(pools.only_pages)
    with pytest.raises(recurd.InvalidError, match="need their tokens"):
        sequence.checkpoint(pages=pools.only_pages)
    sequence.checkpoint(tokens=TOKENS, pages=pools.only_pages)
    with pytest.raises(recurd.ConflictError, match=r"6 tokens of 102 bytes, as \"1 x bfloat16"):
        sequence.fetch_pages(longer.only_pages)
    with pytest.raises(recurd.InvalidError, match="tokens 3 to 21 are not among"):
        sequence.fetch_pages(pools.only_pages, start=3, end=21)


def test_context_is_part_of_a_match_and_comes_back(sequence: recurd.Sequence) -> None:
    model, context = sequence.model, [(0, None, b"\0adapter"), (4, 9, b"image")]
    sequence.checkpoint(tokens=TOKENS, context=[*context, (20, 30, "later")])
    assert [each[::2] for each in sequence.context()] == [each[::2] for each in context]
    assert model.match(TOKENS) == model.match(TOKENS, context=context[:1]) == 0
    assert model.match(TOKENS, context=sequence.context()) == 20
    assert model.lookup(f"{sequence.id}/found", TOKENS, context=context[::-1]).position == 20
