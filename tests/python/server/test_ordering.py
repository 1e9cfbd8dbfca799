"""A request is applied once, on the state that its caller meant. One that fails changes nothing."""

import contextlib
import math

import numpy as np
import pytest
from counting import add, layer, outcome, outcomes, submit, tokens, total
from support import frozen

import recurd


@pytest.fixture
def small():
    with recurd.serve(device="cpu", device_memory="8M", max_message_size="64K") as client:
        yield client.define("m", [layer()] * 2)


def test_requests_behind_a_stale_one_are_stale_whatever_the_handle_has_read(small):
    ours = small.open("s")
    add(small.open("s"))
    ours.get_state(0)
    assert outcomes([submit(ours, 2, 10), submit(ours, 2, 100)]) == ["stale", "stale"]
    assert outcome(add, ours, 1000) == "stale"  # which is split into several requests
    assert total(ours) == (1, 1)


@pytest.mark.parametrize(
    "follower", ["advance", "set_state", "checkpoint", "fork", "export", "lease"]
)
def test_nothing_is_done_behind_a_refusal_that_has_not_been_waited_for(small, follower):
    sequence = small.open("s")
    add(sequence)
    with small.attach() as attachment:
        refused = submit(sequence, 1, math.nan)
        follow = {
            "advance": lambda: add(sequence),
            "set_state": lambda: sequence.set_state(0, np.zeros((1, 16, 16), np.float32)),
            "checkpoint": sequence.checkpoint,
            "fork": lambda: sequence.fork("branch"),
            "export": sequence.export,
            "lease": lambda: attachment.lease(sequence).__enter__(),
        }[follower]
        assert outcome(follow) == "stale"
        assert outcomes([refused]) == ["non_finite"]
        assert total(sequence) == (1, 1)
        assert outcome(follow) == "ok"


def test_a_commit_behind_one_layers_refused_draft_commits_no_layer(small):
    sequence = small.open("s")
    drafts = [
        submit(sequence, 3, value, index, draft=True) for index, value in enumerate([1, math.nan])
    ]
    assert outcome(sequence.commit, 2) == "stale"
    assert outcomes(drafts) == ["ok", "non_finite"]
    submit(sequence, 3, 1, 1, draft=True).result()
    sequence.commit(2)
    assert [total(sequence, index) for index in range(2)] == [(2, 2), (2, 2)]


@pytest.mark.parametrize("late", ["advance", "set_state", "commit"])
def test_new_requests_do_not_chain_to_one_that_timed_out(small, late):
    daemon = small.client
    with recurd.connect(daemon.url, timeout=0.3) as client:
        sequence = client.model("m").open("s")
        add(sequence, 1, 1, draft=late == "commit")
        send = {
            "advance": lambda: submit(sequence).result(),
            "set_state": lambda: sequence.set_state(0, np.full((1, 16, 16), 2, np.float32)),
            "commit": lambda: sequence.commit(1),
        }[late]
        with frozen(daemon):
            assert outcome(send) == "timeout"
        client.timeout = 60
        assert outcomes([submit(sequence, 1, 10), submit(sequence, 1, 100)]) == ["stale", "stale"]
        assert total(sequence)[1] == (1 if late == "commit" else 2)


def test_calls_that_timed_out_may_all_be_made_again(small):
    with recurd.connect(small.client.url, timeout=0.3) as client:
        sequence = client.model("m").open("s")
        add(sequence)
        with frozen(small.client):
            assert outcomes([submit(sequence, 1, 10), submit(sequence, 1, 100)]) == ["timeout"] * 2
        client.timeout = 60
        calls = [submit(sequence, 1, value) for value in (10, 100, 1000)]
        assert outcomes(calls) == ["ok"] * 3
        assert total(sequence) == (4, 1111)


@pytest.fixture
def large(tmp_path):
    """A sequence of 16 layers that takes most of the pool."""
    with recurd.serve(state_dir=tmp_path, device="cpu", device_memory="4M") as client:
        sequence = client.define("large", [layer(6, 64)] * 16).open("s")
        add(sequence)
        yield sequence


@contextlib.contextmanager
def locked_out(sequence):
    """A lease in the middle of the pool leaves no gap for the sequence, though there is room."""
    client = sequence.model.client
    sequence.offload("disk")
    filler = client.define("filler", [layer(20, 128)]).open("filler")
    wedge = client.define("wedge", [layer()]).open("wedge")
    add(filler)
    with wedge.model.attach() as attachment, attachment.lease(wedge):
        filler.delete()
        yield


def test_a_chunk_that_finds_no_room_stops_the_next_and_can_be_sent_again(large):
    layers = range(len(large.model.layers))
    with locked_out(large):
        first = [submit(large, 2, 10, index) for index in layers]
        large.checkpoints()  # takes in the replies, but does not wait for the calls
    second = [submit(large, 2, 100, index) for index in layers]
    assert set(outcomes(first)) == {"full"}
    assert set(outcomes(second)) == {"stale"}
    add(large, 2, 10)
    assert {total(large, index) for index in layers} == {(3, 21)}


def test_another_writers_failure_leaves_a_handle_good(large):
    with locked_out(large):
        assert outcome(add, large.model.open("s")) == "full"
    add(large)
    assert total(large) == (2, 2)


def test_a_draft_that_finds_no_room_is_not_left_pending(large):
    with locked_out(large):
        assert outcome(add, large, 3, draft=True) == "full"
    add(large, 3, 10, draft=True)
    large.commit(2)
    assert total(large) == (3, 21)


@pytest.mark.parametrize("change", ["commit", "set_state"])
def test_a_change_that_finds_no_room_keeps_the_draft(large, change):
    add(large, 3, 10, draft=True)
    with locked_out(large):
        if change == "commit":
            assert outcome(large.commit, 2) == "full"
        else:
            assert outcome(large.set_state, 0, np.zeros((6, 64, 64), np.float32)) == "full"
    large.commit(2)
    assert total(large) == (3, 21)


def test_no_advance_passes_the_last_position_and_a_lease_that_does_is_kept(tmp_path):
    last = 2**62 - 1
    with recurd.serve(state_dir=tmp_path, device="cpu", device_memory="8M") as client:
        model = client.define("m", [layer()])
        sequence = model.open("s")
        sequence.set_state(0, np.zeros((1, 16, 16), np.float32), position=last - 1)
        assert outcome(add, sequence, 2) == outcome(add, sequence, 2, draft=True) == "invalid"
        add(sequence)
        with model.attach() as attachment, attachment.lease(sequence) as lease:
            attachment.advance(0, np.array([lease.slot], np.int32), **tokens(model))
        assert sequence.save() == last + 1
        with model.attach() as attachment:
            assert outcome(lambda: attachment.lease(sequence).__enter__()) == "invalid"
    with recurd.serve(state_dir=tmp_path, device="cpu", device_memory="8M") as client:
        assert total(client.model("m").open("s", mode="existing")) == (last + 1, 2)
