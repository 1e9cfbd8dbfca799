"""A turn reads as little as it can, whatever the prompt or the caller does."""

import contextlib
import http.client
import runpy
import socket
import sys

import pytest
from support import PATIENCE_S, ROOT, wait_until

import recurd

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from small_models import TEMPLATE, greedy, make_folder, unchanged  # noqa: E402
from workers import (  # noqa: E402
    HYBRID,
    RECURRENT,
    Daemon,
    HangUpError,
    count_reads,
    families,
    hang_up_at,
    processes,
    read,
    say,
    text,
    turn,
)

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


@families
def test_the_tokens_read_and_the_bytes_written_do_not_grow_over_100_turns(daemon, family):
    """A page has 64 tokens, so every 16 turns write partial pages of the same sizes."""
    engine, whole, written = daemon.worker(family), [], []
    counts = count_reads(engine)
    for i in range(100):
        whole += text(3, i)
        whole += engine.turn("c", whole, 1)
        written.append(engine.model.client.stats()["written_bytes"])
    assert counts == [3, *[4] * 99]
    assert written[99] - written[83] < 1.1 * (written[19] - written[3])


def test_a_fork_and_a_shared_prefix_store_no_page_again(daemon):
    engine = daemon.worker()
    whole = turn(engine, "first", text(640), 1, attachments={"title": b"private"})
    (saved,) = (each for each in engine.model.open("first").checkpoints() if each.saved)
    before = engine.model.client.stats()["written_bytes"]
    engine.cache("first").fork("branch").save()
    turn(daemon.worker(), "second", whole + text(3, 1), 1)
    assert engine.model.client.stats()["written_bytes"] - before < saved.page_bytes / 2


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


@pytest.mark.parametrize(("family", "slots"), [(RECURRENT, 3), (HYBRID, 4)])
def test_a_full_pool_costs_only_the_checkpoints_and_the_hits(family, slots):
    """A page on the device takes a slot too."""
    with Daemon(f"--max-sequences={slots}", saves=False) as daemon:
        engine = daemon.start().worker(family)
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
