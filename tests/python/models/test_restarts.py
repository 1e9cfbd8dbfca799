"""Conversations go on through the deaths of workers and daemons, and move between daemons."""

import signal
import threading
import time

import pytest
from support import PATIENCE_S, wait_until

import recurd

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from small_models import build, unchanged  # noqa: E402
from workers import (  # noqa: E402
    HYBRID,
    Daemon,
    assert_logits,
    both_ends,
    count_reads,
    die_in_reply,
    families,
    paths,
    processes,
    read,
    say,
    text,
    turn,
)


def run_to_its_death(*arguments, **settings):
    process = processes().Process(target=die_in_reply, args=arguments, kwargs=settings)
    process.start()
    process.join(PATIENCE_S)
    assert process.exitcode == -signal.SIGKILL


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


@families
def test_an_automatic_save_resumes_a_conversation_that_nobody_saved(family):
    with Daemon("--save-tokens=1") as daemon:
        lost = daemon.start().worker(family)
        whole = say(lost, "c", text(70))
        sequence = lost.model.open("c")
        wait_until(lambda: sequence.checkpoints()[-1].saved, "the automatic save")
        daemon.restart()
        counts = count_reads(engine := daemon.worker(family))
        say(engine, "c", whole + text(3, 1), 1)
        assert counts == [4]


def test_kv_that_fails_to_arrive_is_fetched_again(daemon, monkeypatch):
    whole, fetch = turn(daemon.worker(), "c", text(20)), recurd.Sequence.fetch_pages

    def fail(sequence, tensors, at):
        monkeypatch.undo()
        failing = sequence.model.fetch(text(at, 9), tensors)
        failing.done(None)
        return failing

    monkeypatch.setattr(recurd.Sequence, "fetch_pages", fail)
    counts = count_reads(engine := daemon.worker())
    say(engine, "c", whole, 1)
    assert counts == [1]
    assert recurd.Sequence.fetch_pages is fetch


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
