"""A conversation that other weights saved is read again, and its save stands until the next."""

import shutil

import pytest
from support import ROOT

import recurd

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from small_models import build  # noqa: E402
from workers import (  # noqa: E402
    HYBRID,
    RECURRENT,
    Daemon,
    HangUpError,
    assert_cold,
    count_reads,
    families,
    read,
    say,
    text,
    turn,
)


@families
@pytest.mark.parametrize("name", [None, "same"])
def test_new_weights_read_a_conversation_again_and_leave_its_save_until_theirs(
    daemon, family, name
):
    old, new = daemon.worker(family, name=name), daemon.worker(family, seed=1, name=name)
    whole = turn(old, "c", text(20), salt="ours", attachments={"title": b"kept"})
    cache = new.cache("c")
    assert (cache.tokens, cache.attachments()) == ([whole[:-1]], [{"title": b"kept"}])
    say(new, cache, whole + text(3, 1), reference=build(family, 1))
    cache.checkpoint()

    daemon.restart()
    counts = count_reads(old)
    say(old, old.cache("c").fork(), whole, 1)
    assert counts == [1]

    cache = new.cache("c")
    assert_cold(read(new, cache, whole[-1:]), [*whole, 0], build(family, 1))
    cache.save()
    daemon.restart()
    assert [(x.id, x.model) for x in daemon.connect().sequences()] == [("c", new.model.name)]
    assert new.cache("c").attachments() == [{"title": b"kept"}]
    assert (new.model.match(whole), new.model.match(whole, salt="ours")) == (0, len(whole))


def test_a_crash_while_a_save_is_replaced_loses_nothing(daemon, monkeypatch):
    whole = turn(daemon.worker(), "c", text(20), attachments={"title": b"kept"})
    new, delete = daemon.worker(seed=1), recurd.Sequence.delete

    def delete_and_crash(sequence):
        delete(sequence)
        raise HangUpError

    with monkeypatch.context() as patch, pytest.raises(HangUpError):
        patch.setattr(recurd.Sequence, "delete", delete_and_crash)
        new.cache("c").save()
    daemon.restart()
    cache = daemon.worker(seed=1).cache("c")
    assert (cache.tokens, cache.attachments()) == ([whole[:-1]], [{"title": b"kept"}])
    assert daemon.ids() == ["c"]


def test_of_two_workers_with_new_weights_one_replaces_the_save(daemon):
    whole = turn(daemon.worker(), "c", text(20))
    a, b, reference = daemon.worker(seed=1), daemon.worker(seed=1), build(HYBRID, 1)
    say(a, held := a.cache("c"), whole + text(3, 1), reference=reference)
    theirs = turn(b, "c", whole + text(3, 2), reference=reference)
    with pytest.raises(recurd.StaleError):
        held.save()
    assert a.cache("c").tokens == [theirs[:-1]]


def test_an_unrelated_model_s_sequence_is_left_alone(daemon):
    turn(daemon.worker(RECURRENT), "c", text(9))
    with pytest.raises(recurd.ConflictError, match="belongs to model"):
        daemon.worker().cache("c")


@families
def test_conversations_that_release_0_1_saved_go_on(family):
    """Each has read text(20) under the salt "ours", and was saved with two attachments."""
    with Daemon() as daemon:
        shutil.copytree(ROOT / "tests/data/format-1/conversations", daemon.state_dir)
        engine = daemon.start().worker(family, name=family)
        cache = engine.cache(family)
        (attachments,) = cache.attachments()
        assert (cache.tokens, attachments["title"]) == ([text(20)], b"old")
        assert attachments["scores"].tolist() == [0.5, 2]
        whole = turn(engine, family, text(20) + text(3, 1))
        daemon.restart()
        assert engine.cache(family).attachments()[0]["title"] == b"old"
        assert engine.model.match(whole) == 0
