"""A conversation has one writer at a time, and keeps its attachments and its salt to itself."""

import contextlib
import signal
import threading

import numpy as np
import pytest
from support import PATIENCE_S

import recurd

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from workers import (  # noqa: E402
    RECURRENT,
    Daemon,
    count_reads,
    families,
    paths,
    read,
    say,
    text,
    turn,
)

# One owner


@families
@pytest.mark.parametrize("is_saved", [True, False])
def test_a_worker_s_copy_of_a_regenerated_reply_is_not_used(daemon, family, is_saved):
    a, b = daemon.worker(family), daemon.worker(family)
    torch.manual_seed(1)
    old = say(a, held := a.cache("c"), text(20), do_sample=True)
    held.save()
    b.cache("c").seek(text(20))
    new = say(b, "c", text(20), do_sample=True)
    assert new != old
    if is_saved:
        b.cache("c").save()
    with pytest.raises(recurd.StaleError, match="changed by another caller"):
        held.save()
    for whole in (new, old):
        held.seek(whole + text(3, 1))
        say(a, held, whole + text(3, 1))


@paths
def test_forward_never_goes_on_from_another_worker_s_tokens(daemon, path):
    a, b = daemon.worker(RECURRENT, path=path), daemon.worker(RECURRENT, path=path)
    read(a, held := a.cache("c"), text(10))
    read(b, b.cache("c"), text(5, 1))
    for _ in range(2):
        with pytest.raises(recurd.Error):
            read(a, held, text(5, 2))
    b.cache("c").checkpoint()
    assert b.model.open("c").position == 15


def test_evicting_a_copy_changes_no_save(daemon):
    a, b = daemon.worker(keep_bytes=60_000), daemon.worker()
    say(a, "mine", text(20, 5))
    a.cache("mine").save({"title": b"notes"})
    torch.manual_seed(1)
    turn(a, "c", text(20), do_sample=True)
    latest = turn(b, "c", text(20), do_sample=True)
    written = daemon.connect().stats()["saves"]
    for user in range(4):
        say(a, f"other-{user}", text(9, 10 + user), 1)
    assert daemon.connect().stats()["saves"] == written
    daemon.restart()
    assert a.cache("c").tokens == [latest[:-1]]
    assert a.cache("mine").attachments() == [{"title": b"notes"}]


@paths
@pytest.mark.parametrize("is_new", [True, False])
def test_of_two_turns_at_once_one_is_refused_and_one_is_saved(daemon, path, is_new):
    a, b = daemon.worker(path=path), daemon.worker(path=path)
    start = [] if is_new else turn(a, "c", text(12))
    saved = []

    def attempt(engine, seed, **settings):
        with contextlib.suppress(recurd.ConflictError):
            saved.append(turn(engine, "c", start + text(5, seed), **settings))

    rival = iter([lambda: attempt(b, 2)])
    attempt(a, 1, on_token=lambda _: next(rival, lambda: None)())
    assert len(saved) == 1
    daemon.restart()
    assert b.cache("c").tokens == [saved[0][:-1]]


@pytest.mark.parametrize("moment", ["checkpoints", "rewind"])
@pytest.mark.parametrize("shared", [0, 16], ids=["edit of the start", "later turn"])
def test_a_turn_never_undoes_one_that_was_saved_after_it_began(daemon, monkeypatch, moment, shared):
    """The first worker has its reply, and saves just before one of the second's requests."""
    a, b = daemon.worker(), daemon.worker()
    start = turn(a, "c", text(12))
    whole = say(a, held := a.cache("c"), start + text(5, 1))
    request = getattr(recurd.Sequence, moment)

    def save_first(*arguments):
        monkeypatch.undo()
        held.save({"title": b"first"})
        return request(*arguments)

    def prompt(_):
        monkeypatch.setattr(recurd.Sequence, moment, save_first)
        return start[:shared] + text(5, 2)

    with pytest.raises(recurd.ConflictError):
        b.turn("c", prompt, 2)
    daemon.restart()
    cache = b.cache("c")
    assert (cache.tokens, cache.attachments()) == ([whole[:-1]], [{"title": b"first"}])
    assert daemon.ids() == ["c"]


def test_a_draft_that_a_lost_worker_left_is_dropped(daemon):
    lost = daemon.worker(path="inline")
    whole = turn(lost, "c", text(9))
    (cache := lost.cache("c")).activate_past_recording()
    read(lost, cache, text(3, 1))
    lost.close()
    turn(daemon.worker(), "c", whole + text(3, 2))


def test_a_second_turn_in_another_thread_is_refused(daemon):
    engine, errors = daemon.worker(), []

    def second():
        with pytest.raises(recurd.ConflictError, match="in another turn") as caught:
            engine.turn("c", text(9, 1), 2)
        errors.append(caught.value)

    def meanwhile(_):
        thread = threading.Thread(target=second)
        thread.start()
        thread.join(PATIENCE_S)

    turn(engine, "c", text(9), 1, on_token=meanwhile)
    assert len(errors) == 1


# Attachments and salts


@families
def test_a_prefix_is_shared_without_its_attachments(daemon, family):
    a, b = daemon.worker(family), daemon.worker(family)
    whole = turn(a, "first", text(20), attachments={"profile": b"private"})
    counts = count_reads(b)
    say(b, second := b.cache("second"), whole + text(2, 1), 1)
    assert counts == [3]
    assert a.cache("second").attachments() == second.attachments() == [{}]
    for checkpoint in second.sequences[0].checkpoints():
        assert "profile" not in second.sequences[0].attachments(checkpoint.position)
    assert second.rewind(len(whole) - 1) == [len(whole) - 1]
    assert second.attachments() == [{}]
    assert b.cache("first").attachments() == [{"profile": b"private"}]


def test_a_deleted_conversation_leaves_only_what_it_shared(daemon):
    engine, secret = daemon.worker(), b"what only its owner may know"
    read(engine, cache := engine.cache("first"), text(20))
    cache.save({"profile": secret}, share=True)
    whole = turn(engine, "first", text(20) + text(3, 1))
    turn(engine, "second", whole + text(3, 2))
    cache.delete()
    assert not any(secret in each.read_bytes() for each in daemon.state_dir.iterdir())
    engine.cache("second").delete()
    daemon.restart()
    assert engine.model.match(whole) == 20
    assert engine.cache("first").attachments() == [{}]


@families
def test_automatic_saves_hide_no_record(family):
    with Daemon("--save-tokens=1") as daemon:
        a, b = daemon.start().worker(family), daemon.worker(family)
        read(a, behind := a.cache("c", salt="ours"), text(5))
        behind.save()
        whole = say(b, "c", text(5) + text(4, 1))
        b.cache("c").checkpoint({"title": b"kept"})
        with b.model.attach() as attachment:
            attachment.lease(b.model.open("c")).release()  # which counts as a change
        daemon.restart(signal.SIGTERM)
        cache = a.cache("c")
        assert (cache.tokens, cache.attachments()) == ([whole[:-1]], [{"title": b"kept"}])


def test_attachments_stay_until_they_are_replaced(daemon):
    a, b = daemon.worker(), daemon.worker()
    given = {"raw": b"\x01\x02", "none": b"", "bytes": np.arange(3, dtype=np.uint8)}
    whole = turn(a, "c", text(20), attachments=given)
    given["bytes"][:] = 9
    turn(a, "c", whole + text(3, 1))
    turn(b, "c", text(9, 2))  # an edit of the very first token
    a.cache("c").fork("branch").save()
    daemon.restart()
    for id in ("c", "branch"):
        (found,) = a.cache(id).attachments()
        assert (found["raw"], found["none"], found["bytes"].tolist()) == (b"\1\2", b"", [0, 1, 2])
    assert daemon.ids() == ["branch", "c"]

    for title in (b"one", b"two"):  # of one size, and with no new token
        b.cache("c").save({"title": title})
        assert a.cache("c").attachments() == [{"title": title}]
    b.cache("c").save({})
    assert a.cache("c").attachments() == [{}]
    with pytest.raises(recurd.InvalidError, match="conversation's own"):
        b.cache("c").save({"recurd.notes": b""})


def test_a_rewind_takes_the_attachments_of_its_checkpoint(daemon):
    engine = daemon.worker()
    cache = engine.cache("c")
    for note in (b"1", b"2"):
        read(engine, cache, text(5))
        cache.checkpoint({"note": note})
    assert (cache.rewind(7), cache.attachments()) == ([5], [{"note": b"1"}])
    assert (cache.rewind(0), cache.attachments()) == ([0], [{}])


@families
def test_a_conversation_keeps_its_salt(daemon, family):
    a, b = daemon.worker(family), daemon.worker(family)
    read(a, a.cache("c", salt="ours"), text(10))  # and nothing is stored
    whole = turn(b, "c", text(20))
    a.cache("c").fork("branch").save()
    daemon.restart()
    b.cache("c").reset()
    for id in ("c", "branch"):
        later = turn(daemon.worker(family), id, whole + text(3, 1))
        assert a.model.match(later) == 0
        assert a.model.match(later, salt="ours") == len(later) - 1
    with pytest.raises(recurd.ConflictError, match="another salt"):
        a.cache("c", salt="theirs")
