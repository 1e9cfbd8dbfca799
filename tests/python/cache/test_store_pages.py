"""Pages in a store that daemons share, and the buckets of format 1."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import chats
import numpy as np
import pytest
from chats import text
from counting import add, layer, total
from operating import running, tool
from relay import Exchange
from support import ROOT, wait_until

import recurd

PAGE = 8
ROW = 8192
"""Bytes of a token, so that a page is far larger than a state."""


def define(client):
    return client.define("m", [layer()])


def kv(tokens):
    """Each token's row depends on all the tokens up to it."""
    return np.repeat(np.cumsum(tokens).astype(np.uint8)[:, None], ROW, axis=1)[None]


def turn(sequence, tokens, **keywords):
    add(sequence, len(tokens) - sequence.position)
    pages = sequence.model.tensors(pages=[kv(tokens)], page_tokens=PAGE)
    sequence.save(tokens=tokens, pages=pages, **keywords)
    return sequence


def assert_holds(sequence, tokens):
    got = np.zeros_like(kv(tokens))
    sequence.read_pages(sequence.model.tensors(pages=[got], page_tokens=PAGE))
    assert (total(sequence), sequence.tokens()) == ((len(tokens), len(tokens)), tokens)
    assert np.array_equal(got, kv(tokens))


def copies(fleet):
    return [key for key in fleet.objects("pages/") if "/data." in key]


def test_a_turn_moves_only_its_new_pages_up_and_down(fleet):
    first, second = (define(fleet.serve(auto_save="no")) for _ in range(2))
    sequence = turn(first.open("chat"), text(20 * PAGE + 3), durability="store")
    turn(second.open("other"), text(18 * PAGE))
    sent = first.client.stats()["store_sent_bytes"]
    turn(sequence, text(21 * PAGE + 1), durability="store")
    assert first.client.stats()["store_sent_bytes"] - sent < 1.5 * PAGE * ROW
    assert_holds(second.open("chat"), text(21 * PAGE + 1))
    assert second.client.stats()["store_received_bytes"] < 6 * PAGE * ROW


def test_a_prompt_is_in_the_store_once_and_goes_with_its_last_sequence(fleet):
    model = define(fleet.serve())
    prompt = text(3 * PAGE)

    def converse(number):
        with recurd.connect(model.client.url) as client:
            turn(client.model("m").open(str(number)), [*prompt, number], durability="store")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(converse, range(100)))
    assert len(copies(fleet)) == 3 + 100

    other = define(fleet.serve())
    other.client.delete("0")
    assert len(copies(fleet)) == 3 + 99
    for number in range(1, 99):
        model.client.delete(str(number))
    assert_holds(other.open("99"), [*prompt, 99])
    other.client.delete("99")
    assert fleet.objects("pages/") + fleet.objects() == []


def test_a_delete_erases_what_a_failed_upload_left_in_the_store(fleet):
    relay = fleet.relay()
    relay.handle = lambda x: x.refuse(403, "AccessDenied") if x.is_commit() else x.pass_on()
    model = define(fleet.serve("kept", through=relay))
    with pytest.raises(recurd.StorageError):
        turn(model.open("chat"), text(2 * PAGE), durability="store")
    assert len(copies(fleet)) == 2
    relay.handle = Exchange.pass_on
    model.client.delete("chat")
    assert fleet.objects("pages/") + fleet.objects() == []


def test_callers_cannot_take_the_descriptors_that_the_store_needs(fleet):
    tokens = text(20 * PAGE)
    turn(define(fleet.serve()).open("chat"), tokens, publish=True)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fleet.options().items()]
    with (
        running(*flags, before=(tool("prlimit"), "--nofile=800:800")) as daemon,
        contextlib.ExitStack() as callers,
    ):
        model, buffers = define(callers.enter_context(recurd.connect(daemon.url))), []
        with contextlib.suppress(recurd.Error):
            while True:
                caller = callers.enter_context(recurd.connect(daemon.url, timeout=2))
                buffers.append(caller.buffer(4096))
        found = model.lookup("found", tokens)
        assert (found.found_in, found.position) == ("store", len(tokens))
        found.save(durability="store")


def test_a_fork_that_was_never_saved_drains_with_its_pages_and_survives_a_kill(fleet):
    model = define(fleet.serve(store_drain="yes"))
    turn(model.open("chat"), text(2 * PAGE + 1)).fork("fork")
    model.client.close()
    other = define(fleet.serve("kept"))
    other.open("fork").save()
    chats.kill(other.client)
    again = define(fleet.serve("kept")).open("fork")
    assert (again.found_in, len(copies(fleet))) == ("disk", 3)
    assert_holds(again, text(2 * PAGE + 1))


@pytest.mark.parametrize("durability", [None, "disk"])
def test_a_published_put_is_fetched_elsewhere_only_under_its_context(fleet, durability):
    source, other = define(fleet.serve()), define(fleet.serve())
    tokens, context = text(3 * PAGE + 5), [(0, None, "adapter"), (9, 12, "image")]
    state = np.full((1, 1, 16, 16), 7, np.float32)
    tensors = source.tensors(states=[state], pages=[kv(tokens)], page_tokens=PAGE)
    for length in 5, len(tokens), len(tokens):
        keywords = {"context": context, "salt": "s", "durability": durability}
        source.put(tokens[:length], tensors, publish=True, **keywords).wait()
    if not durability:
        wait_until(lambda: source.client.stats()["store_publications"] == 3, "the uploads")

    def found(context, salt="s"):
        return other.find([*tokens, 1, 2], salt=salt, context=context).wait().position

    assert (found([]), found(context, "t"), found([context[0], (9, 12, "other")])) == (0, 0, 5)
    assert found([*context[::-1], (len(tokens), None, "later")]) == len(tokens)
    got, pages = np.zeros_like(state), np.zeros_like(kv(tokens))
    into = other.tensors(states=[got], pages=[pages], page_tokens=PAGE)
    other.fetch(tokens, into, salt="s", context=context).wait()
    assert (np.array_equal(got, state), np.array_equal(pages, kv(tokens))) == (True, True)

    assert other.client.erase(salt="s") == recurd.Erased(0, 2, 2)
    assert fleet.objects("pages/") + fleet.objects("prefixes/") == []


def test_a_put_never_publishes_a_private_checkpoint_with_the_same_tokens(fleet):
    source, tokens = define(fleet.serve()), text(PAGE)
    turn(source.open("private"), tokens, attachments={"note": b"secret"})
    state = np.full((1, 1, 16, 16), PAGE, np.float32)
    tensors = source.tensors(states=[state], pages=[kv(tokens)], page_tokens=PAGE)
    source.put(tokens, tensors, publish=True, durability="disk").wait()
    found = define(fleet.serve()).lookup("found", tokens)
    assert_holds(found, tokens)
    assert found.attachments() == {}


@pytest.mark.parametrize("fault", ["gone", "another"])
def test_a_sequence_whose_page_is_wrong_does_not_open_as_an_empty_one(fleet, fault):
    turn(define(fleet.serve()).open("chat"), text(2 * PAGE), durability="store")
    key, neighbour = copies(fleet)
    right = fleet.server.request("GET", key)[1]
    if fault == "gone":
        fleet.server.request("DELETE", key)
    else:
        fleet.server.request("PUT", key, fleet.server.request("GET", neighbour)[1])
    other = define(fleet.serve())
    with pytest.raises((recurd.StorageError, recurd.DamagedError), match="page"):
        other.open("chat")
    assert (other.client.sequences(), other.client.stats()["pages"]) == ([], 0)
    fleet.server.request("PUT", key, right)
    assert_holds(other.open("chat"), text(2 * PAGE))


def test_a_backup_and_the_listings_cover_pages(tmp_path):
    with chats.serve(tmp_path / "live", device="cpu") as client:
        sequence = turn(define(client).open("chat"), text(4 * PAGE))
        turn(sequence, text(6 * PAGE), share=True)
        assert 6 <= client.sequences()[0].held_bytes / (PAGE * ROW) < 6.2
        assert 6 <= client.prefixes()[0].bytes / (PAGE * ROW) < 6.2
        client.backup(tmp_path / "copy")
    assert chats.cli("check", tmp_path / "copy").returncode == 0
    with chats.serve(tmp_path / "copy", device="cpu") as client:
        assert_holds(client.model("m").open("chat"), text(6 * PAGE))


def test_an_overtaken_history_with_pages_can_be_imported_with_its_tokens(fleet):
    first = define(fleet.serve("first"))
    sequence = turn(first.open("chat"), text(PAGE), durability="store")
    define(fleet.serve()).open("chat")
    turn(sequence, text(2 * PAGE + 1))
    assert_holds(first.open("chat"), text(PAGE))
    (path,) = (fleet.folder / "first").glob("*.overtaken.safetensors")
    kept = first.import_state("kept", path)
    assert (total(kept), kept.tokens()) == ((2 * PAGE + 1,) * 2, text(2 * PAGE + 1))


def test_a_bucket_of_format_1_opens_whole_and_can_be_erased(fleet):
    bucket = ROOT / "tests/data/format-1/bucket"
    for path in filter(lambda path: path.is_file(), bucket.rglob("*")):
        fleet.server.request("PUT", f"{fleet.prefix}/{path.relative_to(bucket)}", path.read_bytes())
    model = fleet.model()
    found = model.lookup("found", text(30), salt="s")
    assert (found.found_in, found.position) == ("store", 20)
    assert model.match(text(12), salt="s", context=[(0, None, "adapter")]) == 0
    sequence = model.open("chat", mode="existing")
    assert (sequence.tokens(), sequence.attachments()) == (text(20), {"kv": b"old"})
    chats.assert_alike(sequence, chats.fed(model, "again", text(20)))
    sequence.save(durability="store", attachments={"kv": b"new"})
    assert fleet.model().open("chat").attachments() == {"kv": b"new"}
    assert model.client.erase(salt="s").published_prefixes == 2
    assert fleet.objects("prefixes/") == []
