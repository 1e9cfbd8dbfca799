"""Conversations of a transformers model with several workers, through restarts and new weights."""

import contextlib
import http.client
import os
import random
import runpy
import shutil
import signal
import socket
import sys
import threading
import time

import numpy as np
import pytest
from support import PATIENCE_S, ROOT, wait_until

import recurd

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from small_models import CONFIGS, TEMPLATE, build, greedy, make_folder, unchanged  # noqa: E402
from workers import (  # noqa: E402
    HYBRID,
    RECURRENT,
    Daemon,
    HangUpError,
    assert_cold,
    assert_logits,
    count_reads,
    die_in_reply,
    hang_up_at,
    processes,
    say,
    text,
    turn,
)

families = pytest.mark.parametrize("family", [HYBRID, RECURRENT])
paths = pytest.mark.parametrize("path", ["auto", "inline"])
both_ends = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])


@pytest.fixture
def daemon():
    with Daemon() as daemon:
        yield daemon.start()


def read(engine, cache, tokens):
    return engine.hf_model(torch.tensor([tokens]), past_key_values=cache).logits[0]


def run_to_its_death(*arguments, **settings):
    process = processes().Process(target=die_in_reply, args=arguments, kwargs=settings)
    process.start()
    process.join(PATIENCE_S)
    assert process.exitcode == -signal.SIGKILL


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


# A turn


@families
def test_a_turn_reads_only_the_rewritten_reply_and_the_new_message(daemon, family):
    workers, whole, reads = [daemon.worker(family), daemon.worker(family)], text(60), []
    counts = [count_reads(each) for each in workers]
    for i in range(5):
        asked = whole + text(10, i)
        counts[i % 2].clear()
        if i < 3:
            whole = turn(workers[i % 2], "c", asked, 6)
        else:
            (cache := workers[i % 2].cache("c")).seek(asked)
            whole = say(workers[i % 2], cache, asked, 6)
            cache.save()
        del whole[len(asked) : len(asked) + 2]  # the template drops the reasoning
        reads.append(counts[i % 2][0])
    assert reads == [70, 15, 15, 15, 15]


def test_the_tokens_read_do_not_grow_over_100_turns(daemon):
    engine, whole = daemon.worker(RECURRENT), []
    counts = count_reads(engine)
    for i in range(100):
        whole += text(2, i)
        whole += engine.turn("c", whole, 1, durability=None)
    assert counts == [2, *[3] * 99]


def test_an_edit_resumes_at_a_stored_prefix(daemon):
    engine, prefix = daemon.worker(), text(40)
    read(engine, engine.cache("c"), prefix + text(20, 1))
    engine.cache("c").save({"title": b"kept"})
    read(engine, engine.cache("shared"), prefix)
    engine.cache("shared").checkpoint({"title": b"another's"})
    assert engine.cache("c").seek(prefix + text(10, 2)) == [40]
    daemon.restart()
    assert engine.cache("c").attachments() == [{"title": b"kept"}]
    say(engine, "c", prefix + text(10, 2))


@families
def test_a_prompt_that_comes_twice_is_a_hit_and_its_last_token_is_read_once(daemon, family):
    engine = daemon.worker(family)
    turn(engine, "first", text(7))
    counts = count_reads(engine)
    say(engine, "second", text(7), 1)
    assert counts == [1]


def test_a_full_pool_costs_only_the_checkpoints_and_the_hits():
    with Daemon("--max-sequences=3", saves=False) as daemon:
        engine = daemon.start().worker()
        whole = turn(engine, "first", text(9), durability=None)
        say(engine, "second", whole + text(2, 1))


def test_a_prefix_without_its_kv_is_a_miss(daemon):
    engine = daemon.worker()
    cache = engine.cache("c")
    read(engine, cache, text(20)[:5])
    cache.checkpoint()
    read(engine, cache, text(20)[5:15])
    cache.sequences[0].checkpoint(tokens=text(20)[:15])
    counts = count_reads(engine)
    say(engine, "other", text(20), 1)
    assert counts == [15]


def test_a_reply_that_ends_inside_a_draft_is_stored_exactly(daemon):
    engine, asked = daemon.worker(), text(6) * 3
    free = greedy(unchanged(HYBRID), torch.tensor([asked]), 8)[0, len(asked) :].tolist()
    asked = free + asked  # so that the prompt holds candidates
    free = greedy(unchanged(HYBRID), torch.tensor([asked]), 8)[0, len(asked) :].tolist()
    reply = engine.turn("c", asked, 8, prompt_lookup_num_tokens=5, eos_token_id=free[4])
    assert reply == free[: free.index(free[4]) + 1]
    daemon.restart()
    assert engine.cache("c").tokens == [asked + reply[:-1]]
    say(engine, "c", asked + reply + text(3))


def test_a_row_that_a_criterion_ends_takes_no_padding(daemon):
    engine = daemon.worker()
    cache = engine.cache(["short", "long"])
    output = greedy(
        engine.hf_model,
        torch.tensor([text(10), text(10, 1)]),
        past_key_values=cache,
        stopping_criteria=[lambda ids, *_, **__: torch.tensor([ids.shape[1] >= 13, False])],
        eos_token_id=2,
        suppress_tokens=[0, 2],
    )
    assert cache.positions == [12, 17]
    say(engine, "short", output[0, :13].tolist() + text(5, 2))


@families
@pytest.mark.parametrize("again", ["the same", "another", "after a save"])
def test_a_request_works_after_its_caller_hung_up(daemon, family, again):
    engine = daemon.worker(family)
    start = turn(engine, "c", text(12))
    with pytest.raises(HangUpError):
        say(engine, "c", start + text(9, 1), stopping_criteria=[hang_up_at(len(start) + 12)])
    if again == "after a save":
        engine.cache("c").save()
        engine = daemon.worker(family)
    counts = count_reads(engine)
    say(engine, "c", start + text(9, 2 if again == "another" else 1), 1)
    assert counts == [10 if again == "another" else 1]


def test_a_turn_refuses_bad_arguments_before_it_changes_anything(daemon):
    engine = daemon.worker()
    whole = turn(engine, "c", text(9))
    cases = {
        "no token": {"prompt": []},
        "from 0 to 96": {"prompt": [97]},
        "max_new_tokens": {"max_new_tokens": 0},
        "durability": {"durability": "tape"},
        "one reply": {"num_beams": 2},
        "no streamer": {"streamer": print},
        "array of numbers": {"attachments": {"title": "text"}},
    }
    for cause, wrong in cases.items():
        with pytest.raises(recurd.InvalidError, match=cause):
            engine.turn("c", **{"prompt": text(5, 1), "max_new_tokens": 2} | wrong)
    assert daemon.worker().cache("c").tokens == [whole[:-1]]


# Restarts and deaths


@paths
@both_ends
def test_an_engine_and_its_caches_outlive_the_daemon(daemon, path, how):
    engine = daemon.worker(path=path)
    held, temporary = engine.cache("held"), engine.cache("held").fork()
    whole = turn(engine, "c", text(20))
    read(engine, held, text(9)[:5])
    read(engine, temporary, text(9)[:5])
    daemon.restart(how)
    counts = count_reads(engine)
    whole = say(engine, "c", whole + text(3, 1), 1)
    assert counts == [4]
    assert engine.path == ("attached" if path == "auto" else path)
    for cache in (held, temporary):
        want = unchanged(HYBRID)(torch.tensor([text(9)])).logits[0, 5:]
        assert_logits(read(engine, cache, text(9)[5:]), want)
    daemon.restart(how)
    assert held.save() == [9]


def test_an_engine_outlives_a_daemon_that_keeps_nothing():
    with Daemon(saves=False) as daemon:
        engine = daemon.start().worker()
        whole = turn(engine, "c", text(9), salt="ours", durability=None)
        daemon.restart()
        whole = turn(engine, "c", whole + text(3, 1), durability=None)
        assert engine.model.match(whole) == 0


@paths
@both_ends
def test_a_turn_goes_on_through_a_restart_and_streams_each_token_once(daemon, path, how):
    engine, streamed = daemon.worker(path=path), []
    start = turn(engine, "c", text(12), attachments={"title": b"kept"})
    starter = threading.Timer(0.1, daemon.start)

    def stream(token):
        streamed.append(token)
        if len(streamed) == 2:
            daemon.stop(how)
            starter.start()

    whole = turn(engine, "c", start + text(5, 1), 5, on_token=stream)
    starter.join()
    assert streamed == whole[-5:]
    daemon.restart()
    assert engine.cache("c").tokens == [whole[:-1]]
    assert engine.cache("c").attachments() == [{"title": b"kept"}]


@pytest.mark.parametrize("when", ["first reply", "later reply"])
def test_a_request_works_after_its_worker_was_killed(daemon, when):
    engine = daemon.worker()
    asked = (turn(engine, "c", text(12), salt="ours") if when == "later reply" else []) + text(9, 1)
    run_to_its_death(daemon.url, "c", asked, salt="ours")
    wait_until(lambda: not engine.model.client.info().leases, "the lease to end")
    whole = say(engine, "c", asked)
    engine.cache("c").save()
    assert engine.model.match(whole) == 0


def test_a_killed_worker_s_temporary_sequences_go_too(daemon):
    run_to_its_death(daemon.url, "c", text(9), num_beams=3)
    wait_until(lambda: daemon.ids() == ["c"], "the beams to go")


def test_a_large_kv_comes_back_through_a_shared_buffer(daemon):
    whole = turn(daemon.worker(), "c", text(9), attachments={"odd": b"x" * (2**20 + 1)})
    engine = daemon.worker()
    assert len(engine.cache("c").attachments()[0]["odd"]) == 2**20 + 1
    say(engine, "c", whole)


# Several daemons


@pytest.fixture
def machine(fleet):
    """Makes a worker with a daemon of its own, on a store that they all share."""

    def make(**options):
        engine = recurd.transformers.use(build(HYBRID), fleet.serve(**options))
        return fleet.stack.enter_context(engine)

    return make


def test_turns_move_between_machines_and_publish_no_attachments(machine):
    a, b, c = machine(), machine(), machine()
    secret = {"title": b"private"}
    first = turn(a, "c", text(20), attachments=secret, durability="store", publish=True)
    counts, whole = count_reads(b), first
    for i, engine in enumerate((b, a, b)):
        whole = turn(engine, "c", whole + text(3, i), 1, durability="store")
        assert engine.cache("c").attachments() == [secret]
    assert counts == [4, 4]
    prefix = c.model.lookup("other", first)
    assert prefix.position == len(first) - 1
    assert "title" not in prefix.attachments()


def test_a_slow_store_never_opens_a_conversation_empty(machine, fleet):
    whole = turn(machine(), "c", text(20), durability="store")
    relay = fleet.relay()
    engine, delays = machine(through=relay, store_check_timeout="50ms"), [0.3]

    def handle(exchange):
        time.sleep(delays.pop() if delays else 0)
        exchange.pass_on()

    relay.handle = handle
    assert engine.cache("c").tokens == [whole[:-1]]


def test_new_weights_take_a_conversation_from_the_store(machine, fleet):
    here = machine()
    turn(here, "local", text(5), durability="store")
    whole = turn(machine(), "c", text(20), attachments={"title": b"kept"}, durability="store")
    for client in (here.model.client, fleet.serve()):
        with recurd.transformers.use(build(HYBRID, 1), client) as new:
            whole = turn(new, "c", whole + text(3, 1), 2, build(HYBRID, 1), durability="store")
            assert new.cache("c").attachments() == [{"title": b"kept"}]
    assert len(fleet.objects()) == 4  # a head and a state for each, and no backup


# New weights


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


# The example


def serve_example(*arguments):
    sys.argv = ["chat_back_end.py", *map(str, arguments)]
    runpy.run_path(str(ROOT / "clients/python/examples/chat_back_end.py"), run_name="__main__")


def test_the_back_end_example_keeps_a_conversation_through_a_restart(daemon, tmp_path):
    tokenizer = make_folder(tmp_path, HYBRID, TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--url={daemon.url}", f"--port={port}", "--max-new-tokens=6", "--device=cpu"]
    program = processes().Process(target=serve_example, args=(tmp_path, "--workers=2", *flags))

    def post(message):
        link = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
        with contextlib.closing(link):
            wait_until(lambda: not isinstance(connect(link), OSError), "the back end to listen")
            link.request("POST", "/chat-17", message)
            return link.getresponse().read().decode()

    def connect(link):
        try:
            return link.connect()
        except ConnectionRefusedError as error:
            assert program.is_alive()
            return error

    program.start()
    try:
        history = ""
        for message in ("one", "two", "three", "four"):
            history += f"[u]{message}<end>[a]"
            ids = tokenizer(history, return_tensors="pt").input_ids
            made = greedy(unchanged(HYBRID), ids, 6)[0, ids.shape[1] :]
            want = tokenizer.decode(made, skip_special_tokens=True)
            assert post(message) == want
            history += f"{want}<end>"
            if message == "three":
                daemon.restart()
    finally:
        program.terminate()
        program.join()


# All of it at random


class Users:
    """Two workers serve a few conversations at random. `texts` is what their users have seen."""

    def __init__(self, daemon, family, seed):
        self.daemon, self.family, self.random = daemon, family, random.Random(seed)
        self.workers = [self.hire("auto"), self.hire("inline")]
        self.texts = {id: [] for id in "abc"}
        self.asked = dict.fromkeys(self.texts, 0)
        self.titles = {id: {} for id in self.texts}
        self.opening = self.words(8)
        torch.manual_seed(seed)

    def hire(self, path):
        keep_bytes = self.random.choice([0, 40_000, 1 << 30])
        return self.daemon.worker(self.family, path=path, keep_bytes=keep_bytes)

    def words(self, most=6):
        return text(self.random.randint(1, most), self.random.getrandbits(30))

    def pick(self):
        return self.random.choice(self.workers), self.random.choice(sorted(self.texts))

    def continued(self, id):
        return (self.texts[id] or self.opening) + self.words()

    def reply(self, engine, id, asked, *, is_edit):
        settings = {"do_sample": True, "prefill_chunk_size": self.random.choice([None, None, 4])}
        count = self.random.randint(1, 3)
        if self.random.random() < 0.5:
            self.titles[id] = {"title": self.random.randbytes(4)}
            whole = turn(engine, id, asked, count, attachments=self.titles[id], **settings)
        else:
            cache = engine.cache(id)
            if is_edit:
                cache.seek(asked)
            whole = say(engine, cache, asked, count, **settings)
            self.random.choice([cache.save, cache.checkpoint, lambda: None])()
        self.texts[id], self.asked[id] = whole, len(asked)

    def go_on(self):
        engine, id = self.pick()
        self.reply(engine, id, self.continued(id), is_edit=False)

    def edit(self):
        engine, id = self.pick()
        kept = self.texts[id][: self.random.randint(0, len(self.texts[id]))]
        self.reply(engine, id, kept + self.words(), is_edit=True)

    def regenerate(self):
        engine, id = self.pick()
        self.reply(engine, id, self.texts[id][: self.asked[id]] or self.opening, is_edit=True)

    def fork(self):
        engine, id = self.pick()
        branch, cache = f"{id}{len(self.texts)}", engine.cache(id)
        cache.seek([*self.texts[id], 0])
        cache.fork(branch).save()
        for table in (self.texts, self.asked, self.titles):
            table[branch] = table[id]
        self.reply(self.pick()[0], branch, self.continued(branch), is_edit=False)

    def batch(self):
        engine, ids = self.pick()[0], self.random.sample(sorted(self.texts), 3)
        rows = [self.continued(id) for id in ids]
        width, counts = max(map(len, rows)), [self.random.randint(1, 3) for _ in ids]
        cache = engine.cache(ids)
        output = engine.hf_model.generate(
            torch.tensor([[0] * (width - len(row)) + row for row in rows]),
            attention_mask=torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in rows]),
            past_key_values=cache,
            max_new_tokens=3,
            stopping_criteria=[lambda x, *_, **__: torch.tensor(counts) + width <= x.shape[1]],
            eos_token_id=2,
            suppress_tokens=[2],
            prefill_chunk_size=self.random.choice([None, 4]),
            return_dict_in_generate=True,
            output_logits=True,
        )
        for place, (id, row, count) in enumerate(zip(ids, rows, counts, strict=True)):
            self.texts[id] = row + output.sequences[place, width : width + count].tolist()
            self.asked[id] = len(row)
            logits = [each[place] for each in output.logits[:count]]
            assert_cold(logits, self.texts[id], unchanged(self.family))
        assert cache.tokens == [self.texts[id][:-1] for id in ids]
        self.random.choice([cache.save, lambda: None])()

    def lose_worker(self):
        """It stops between two layers of some pass, and all that it knew goes with it."""
        engine, id = self.pick()
        asked, passes = self.continued(id), iter(range(self.random.randint(0, 2)))

        def crash(*_):
            if next(passes, None) is None:
                raise HangUpError

        engine.hf_model.base_model.layers[0].register_forward_hook(crash)
        with pytest.raises(HangUpError):
            engine.turn(id, asked, 3)
        engine.close()
        self.workers[self.workers.index(engine)] = self.hire(self.random.choice(["auto", "inline"]))
        self.reply(self.pick()[0], id, asked, is_edit=False)

    def lose_daemon(self):
        self.daemon.restart(self.random.choice([signal.SIGTERM, signal.SIGKILL]))

    def run(self, rounds):
        actions = [self.edit, self.regenerate, self.fork, self.batch, *[self.go_on] * 3]
        actions += [self.lose_worker, self.lose_daemon]
        for _ in range(rounds):
            for action in self.random.sample(actions, len(actions)):
                print(action.__name__)
                action()
                engine, id = self.pick()
                assert engine.cache(id).attachments() == [self.titles[id]]


@pytest.mark.parametrize("family", CONFIGS)
def test_two_workers_at_random_give_the_unchanged_model_s_logits(family):
    """RECURD_CHAT_ROUNDS makes it longer, and RECURD_CHAT_SEED different."""
    seed = int(os.environ.get("RECURD_CHAT_SEED", 0)) * 100 + list(CONFIGS).index(family)
    with Daemon(*["--save-tokens=1"] * (seed % 2)) as daemon:
        Users(daemon.start(), family, seed).run(int(os.environ.get("RECURD_CHAT_ROUNDS", 2)))
