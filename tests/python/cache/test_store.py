"""Daemons that share a real S3 server, which these tests start on loopback."""

import contextlib
import itertools
import json
import shutil
import signal
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import chats
import numpy as np
import pytest
import seaweed
from chats import contents, fed, feed, text
from relay import Exchange
from support import PATIENCE_S, wait_until

import recurd
from _recurd_programs import prefix
from recurd._daemon import Daemon

BIG = recurd.Layer("gated_delta_rule", key_heads=1, value_heads=320, key_dim=128, value_dim=128)


def stored(model, id, *chunks):
    sequence = fed(model, id, *chunks)
    sequence.save(durability="store")
    return sequence


def big_sequence(client, id, seed):
    sequence = client.define("big", [BIG]).open(id)
    sequence.set_state(0, np.random.default_rng(seed).random((320, 128, 128), np.float32))
    return sequence


def test_a_sequence_goes_on_bit_for_bit_on_a_daemon_with_an_empty_disk(fleet):
    first = fed(fleet.model(), "../chat 17\n?", text(70))
    first.save(durability="store", tokens=text(70), attachments={"kv": np.arange(5.0)})
    second = fleet.model().open(first.id, mode="existing")
    assert second.found_in == "store"
    assert contents(second) == contents(first)
    assert second.tokens() == text(70)
    assert second.attachments()["kv"].tolist() == [0, 1, 2, 3, 4]
    assert feed(second, text(9, 1)).tobytes() == feed(first, text(9, 1)).tobytes()
    assert second.rewind(70) == 70


def test_a_large_state_goes_in_parts_and_its_object_is_a_state_file(fleet, tmp_path):
    first = big_sequence(fleet.serve(device_memory="128M"), "big", 0)
    first.save(durability="store")
    second = fleet.serve(device_memory="128M").define("big", [BIG]).open("big")
    assert second.get_state(0).tobytes() == first.get_state(0).tobytes()
    (key,) = [key for key in fleet.objects() if key.endswith(".safetensors")]
    (tmp_path / "object").write_bytes(fleet.server.request("GET", key)[1])
    assert chats.cli("check", tmp_path / "object").returncode == 0


def test_the_old_owner_cannot_save_and_opens_at_the_newer_state(fleet):
    here, there = fleet.model(), fleet.model()
    old = stored(here, "chat", text(10))
    new = there.open("chat")
    feed(new, text(5, 1))
    new.save(durability="store")
    feed(old, text(50, 2))
    with pytest.raises(recurd.ConflictError, match="another daemon has taken it over"):
        old.save(durability="store")
    kept = old.fork("kept")

    assert contents(here.open("chat")) == contents(new)
    assert kept.position == 60
    with pytest.raises(recurd.StaleError):
        feed(old, [1])
    assert len(fleet.objects()) == 2


def test_an_upload_that_is_overtaken_never_becomes_the_state(fleet):
    relay, there = fleet.relay(), fleet.model()
    old = stored(fleet.model(through=relay), "chat", text(10))
    newer = []

    def overtake(exchange):
        if exchange.is_commit() and not newer:
            newer.append(there.open("chat"))
            feed(newer[0], text(3, 1))
            newer[0].save(durability="store")
        exchange.pass_on()

    relay.handle = overtake
    feed(old, text(20, 2))
    with pytest.raises(recurd.ConflictError, match="taken it over"):
        old.save(durability="store")
    assert contents(fleet.model().open("chat")) == contents(newer[0])
    assert len(fleet.objects()) == 2


def test_two_daemons_race_200_times_and_no_acknowledged_save_is_lost(fleet):
    """Each save lists the turns of its history. All that were acknowledged must be in the last."""
    models = [fleet.model(), fleet.model()]
    stored(models[0], "prize")
    together = threading.Barrier(2, timeout=PATIENCE_S)

    def race(lane):
        won = []
        for number in range(200):
            together.wait()
            sequence = models[lane].open("prize", mode="existing")
            history = (sequence.tokens() or []) if sequence.position else []
            feed(sequence, [lane])
            if number % 2:
                together.wait()
            with contextlib.suppress(recurd.ConflictError):
                sequence.save(durability="store", tokens=[*history, 2 * number + lane])
                won.append((number, [*history, 2 * number + lane]))
        return won

    with ThreadPoolExecutor(2) as pool:
        acknowledged = [save for lane in pool.map(race, range(2)) for save in lane]
    final = fleet.model().open("prize")
    history = final.tokens()
    assert all(history[: len(tokens)] == tokens for _, tokens in acknowledged)
    assert len(history) == len(acknowledged) < 400
    rounds = [number for number, _ in acknowledged]
    assert all(rounds.count(number) == 1 for number in range(1, 200, 2))
    assert set(rounds) == set(range(200))
    replayed = fed(final.model, "replay", *([turn % 2] for turn in history))
    assert contents(replayed) == contents(final)


def test_a_write_whose_answer_is_lost_is_recognised(fleet):
    relay = fleet.relay()
    commits = itertools.count()
    relay.handle = lambda exchange: (
        exchange.forward()
        if exchange.is_commit() and next(commits) % 2 == 0
        else exchange.pass_on()
    )
    first = stored(fleet.model(through=relay), "chat", text(10))
    assert contents(fleet.model(through=relay).open("chat")) == contents(first)
    assert next(commits) == 4


def test_a_restart_keeps_ownership_and_an_old_copy_of_the_disk_does_not(fleet):
    model = fleet.model("disk")
    stored(model, "chat", text(10))
    model.client.close()
    shutil.copytree(fleet.folder / "disk", fleet.folder / "copy", symlinks=True)
    sequence = fleet.model("disk").open("chat")
    assert sequence.found_in == "disk"
    feed(sequence, text(5, 1))
    sequence.save(durability="store")
    assert contents(fleet.model("copy").open("chat")) == contents(sequence)


def test_ids_in_the_store_are_taken_and_belong_to_their_model(fleet):
    owner = stored(fleet.model(), "chat", text(4))
    other = fleet.model()
    local = fed(other, "local", text(2))
    for create in (
        lambda: other.open("chat", mode="new"),
        lambda: local.fork("chat"),
        lambda: other.lookup("chat", text(3)),
        lambda: other.import_state("chat", local.export()),
    ):
        with pytest.raises(recurd.ConflictError, match="exists already, in the store"):
            create()
    with pytest.raises(recurd.ConflictError, match='revision "r1"'):
        chats.define(fleet.serve(), revision="r2").open("chat")
    with pytest.raises(recurd.NotFoundError):
        other.open("nobody", mode="existing")
    owner.save(durability="store")


def test_tenants_have_their_own_ids_in_the_store(fleet, tmp_path):
    def connect(tenant):
        (tmp_path / tenant).write_text(f"{tenant} = {tenant * 32}\n")
        daemon = Daemon(fleet.options(token_file=tmp_path / tenant))
        fleet.stack.callback(daemon.stop)
        return chats.define(recurd.connect(daemon.url, token=tenant * 32))

    fed(connect("a"), "chat", text(8)).save(durability="store", tokens=text(8), publish=True)
    stranger = connect("b")
    assert (stranger.open("chat").position, stranger.match(text(9))) == (0, 0)
    assert connect("a").open("chat").position == 8


def test_deleting_removes_the_objects_and_nothing_brings_them_back(fleet):
    here, there = fleet.model(store_drain="yes"), fleet.model()
    old, _ = (stored(here, id, text(10)) for id in ("taken", "never opened there"))
    there.open("taken").delete()
    there.client.delete("never opened there")
    assert fleet.objects() == []
    with pytest.raises(recurd.ConflictError, match="deleted it"):
        old.save(durability="store")
    with pytest.raises(recurd.NotFoundError):
        there.client.delete("taken")
    with pytest.raises(recurd.NotFoundError):
        here.open("taken", mode="existing")
    here.client.close()
    assert fleet.objects() == []


def test_an_old_owner_deletes_only_its_own_copy(fleet):
    old = stored(fleet.model(), "chat", text(10))
    fleet.model().open("chat")
    old.delete()
    assert fleet.model().open("chat").position == 10


def test_an_emptied_bucket_is_not_taken_for_a_deletion(fleet):
    sequence = stored(fleet.model(), "chat", text(10))
    for key in fleet.objects(""):
        fleet.server.request("DELETE", key)
    assert sequence.model.open("chat").position == 10
    sequence.save(durability="store")
    assert fleet.model().open("chat").position == 10


def test_a_published_prefix_serves_other_daemons(fleet):
    source = fed(fleet.model(), "system")
    for start, end in (0, 20), (20, 50):
        feed(source, text(50)[start:end])
        source.save(tokens=text(end), salt="s", publish=True)
    wanted = contents(source)
    source.delete()

    other = fleet.model()
    assert (other.match(text(60)), other.match([*text(49), 64], salt="s")) == (0, 20)
    found = other.lookup("chat", text(60), salt="s")
    assert (found.found_in, contents(found)) == ("store", wanted)
    assert other.lookup("next", text(60), salt="s").found_in != "store"


def test_a_stop_drains_even_what_is_not_whole(fleet):
    model = fleet.model(store_drain="yes")
    sequences = [fed(model, f"chat-{number}", text(number + 1)) for number in range(20)]
    sequences[0].advance(0, **chats.inputs(0, [1, 2]))
    feed(sequences[1], [3, 4], draft=True)
    wanted = [(contents(sequence), sequence.drafted) for sequence in sequences]
    model.client.close()
    other = fleet.model()
    opened = [other.open(sequence.id) for sequence in sequences]
    assert [(contents(sequence), sequence.drafted) for sequence in opened] == wanted


def test_a_drain_goes_on_past_failures(fleet):
    relay, refusals = fleet.relay(), itertools.count()
    model = fleet.model(through=relay, store_drain="yes", auto_save="no")
    parent = fed(model, "parent", text(3))
    ids = [parent.id, *(parent.fork(f"branch-{number}").id for number in range(20))]
    relay.handle = lambda exchange: (
        exchange.refuse(403, "AccessDenied")
        if exchange.command == "PUT" and next(refusals) < 12
        else exchange.pass_on()
    )
    model.client.close()
    other = fleet.model()
    assert [other.open(id).position for id in ids] == [3] * 21


def test_saves_reach_the_store_without_being_sent_there(fleet):
    model = fleet.model()
    fed(model, "saved", text(4)).save()
    fed(model, "at rest", text(5)).fork("branch")
    wait_until(lambda: model.client.stats()["store_saves"] == 3, "the uploads")
    chats.kill(model.client)
    other = fleet.model()
    assert [other.open(id).position for id in ("saved", "at rest", "branch")] == [4, 5, 5]


def test_an_overtaken_history_is_set_aside_and_named(fleet):
    here, there = fleet.model("here"), fleet.model()
    old, _ = (stored(here, id, text(10)) for id in ("changed", "unchanged"))
    for id in "changed", "unchanged":
        stored_there = there.open(id)
        feed(stored_there, text(2, 1))
        stored_there.save(durability="store")
    feed(old, text(5, 2))
    wanted = contents(old)
    assert [here.open(id).position for id in ("changed", "unchanged")] == [12, 12]
    (path,) = (fleet.folder / "here").glob("*.overtaken.safetensors")
    assert path.name in here.client.daemon.log()
    assert contents(here.import_state("rescued", path)) == wanted


def test_overtaken_histories_are_counted_and_erased_also_after_a_restart(fleet):
    here, there = fleet.model("here"), fleet.model()
    large = {"kv": bytes(range(256)) * 1024}
    for id in "deleted", "erased", "kept":
        old = stored(here, id, text(10))
        there.open(id)
        feed(old, text(5, 2))
        old.save(attachments=large)
        here.open(id)
    here.client.close()
    here = fleet.model("here")

    def set_aside():
        return sorted((fleet.folder / "here").glob("*.overtaken.safetensors"))

    paths = set_aside()
    assert here.client.stats()["disk_used_bytes"] > 3 * len(large["kv"])
    here.open("deleted").delete()
    assert set_aside() == paths[1:]
    here.client.erase(id_prefix="eras")
    assert set_aside() == paths[2:]
    assert here.import_state("rescued", paths[2]).attachments() == large


def test_a_large_attachment_is_uploaded_once(fleet):
    here, large = fleet.model(), {"image": bytes(range(256)) * 4096}
    sequence = here.open("chat")
    for turn in range(3):
        feed(sequence, text(2, turn))
        sequence.save(durability="store", attachments=large)
    assert 1 << 20 < here.client.stats()["store_sent_bytes"] < 2 << 20
    assert fleet.model().open("chat").attachments() == large


def test_failing_uploads_hide_no_newer_state(fleet):
    relay = fleet.relay()
    here, there = fleet.model(through=relay, store_check_timeout="20s"), fleet.model()
    stored(here, "chat", text(3))
    newer = there.open("chat")
    feed(newer, text(4, 1))
    newer.save(durability="store")
    relay.handle = lambda exchange: (
        exchange.refuse(403, "AccessDenied")
        if exchange.command == "PUT" and not exchange.is_commit()
        else exchange.pass_on()
    )
    with pytest.raises(recurd.StorageError):
        stored(here, "other", text(1))
    assert here.open("chat").position == 7


def test_a_failing_store_yields_no_empty_or_older_sequence_by_default(fleet):
    relay = fleet.relay()
    here = fleet.model(through=relay, store_check_timeout=None)
    stored(here, "outdated", text(3))
    there = fleet.model()
    stored(there, "elsewhere", text(3))
    there.open("outdated")
    relay.handle = lambda exchange: exchange.refuse(403, "AccessDenied")
    for call in (
        lambda: here.open("outdated"),
        lambda: here.open("elsewhere"),
        lambda: here.open("elsewhere", mode="new"),
        lambda: here.lookup("elsewhere", text(3)),
    ):
        with pytest.raises(recurd.StorageError):
            call()
    assert [entry.id for entry in here.client.sequences()] == ["outdated"]


def test_a_sequence_that_expires_leaves_the_store_too(fleet):
    model = fleet.model(delete_after="2s")
    stored(model, "chat", text(10))
    wait_until(lambda: not model.client.sequences(), "it to expire")
    assert fleet.objects() == []


def test_an_idle_sequence_moves_to_the_store_and_back(fleet):
    model = fleet.model(store_after="2s")
    fed(model, "chat", text(10))
    wait_until(lambda: not model.client.sequences(), "it to leave")
    back = model.open("chat")
    assert (back.found_in, back.position) == ("store", 10)


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_a_damaged_object_is_named_and_not_served(fleet, damage):
    stored(fleet.model(), "chat", text(10))
    (key,) = [key for key in fleet.objects() if key.endswith(".safetensors")]
    whole = fleet.server.request("GET", key)[1]
    if damage == "missing":
        fleet.server.request("DELETE", key)
    else:
        middle = len(whole) * 3 // 4
        ending = bytes([whole[middle] ^ 1]) + whole[middle + 1 :] if damage == "flipped" else b""
        fleet.server.request("PUT", key, whole[:middle] + ending)
    other = fleet.model()
    with pytest.raises((recurd.DamagedError, recurd.StorageError), match="from the store"):
        other.open("chat")
    assert other.client.sequences() == []
    fleet.server.request("PUT", key, whole)
    assert other.open("chat").position == 10


def test_abandoned_uploads_and_unnamed_states_are_removed(fleet):
    stored(fleet.model(), "chat", text(10))
    live = fleet.objects()
    folder = live[0].rpartition("/")[0]
    now = int(time.time())
    for key in f"{folder}/{now}-a.safetensors", f"{folder[:-1]}x/{now}-b.safetensors":
        fleet.server.request("PUT", key, b"left behind")
    fleet.server.request("POST", f"{folder}/{now}-c.safetensors", uploads="")
    assert len(fleet.objects()) == 4
    assert len(fleet.objects(uploads=True)) == 1
    fleet.serve(store_abandoned_after="2s")
    wait_until(lambda: fleet.objects() == live and not fleet.objects(uploads=True), "the sweep")


def test_a_newer_format_is_refused(fleet):
    stored(fleet.model(), "chat", text(1))
    (head,) = [key for key in fleet.objects() if key.endswith("/head")]
    fields = json.loads(fleet.server.request("GET", head)[1])
    fleet.server.request("PUT", head, json.dumps(fields | {"format": 3}).encode())
    with pytest.raises(recurd.UnsupportedError, match="newer recurd"):
        fleet.model().open("chat")


def test_an_upload_that_is_damaged_on_its_way_is_sent_again(fleet):
    relay, damaged = fleet.relay(), set()

    def flip_a_bit_once(exchange):
        if exchange.command == "PUT" and exchange.path not in damaged:
            damaged.add(exchange.path)
            exchange.body = exchange.body[:-1] + bytes([exchange.body[-1] ^ 1])
        exchange.pass_on()

    client = fleet.serve(through=relay, device_memory="128M", auto_save="no")
    relay.handle = flip_a_bit_once
    small, big = stored(chats.define(client), "chat", text(10)), big_sequence(client, "big", 0)
    big.save(durability="store")
    assert sum("partNumber" in path for path in damaged) == 3
    other = fleet.serve(device_memory="128M")
    assert contents(chats.define(other).open("chat")) == contents(small)
    assert np.array_equal(other.define("big", [BIG]).open("big").get_state(0), big.get_state(0))


def test_a_refused_upload_does_not_hide_a_newer_state(fleet):
    relay = fleet.relay()
    here = fleet.model(through=relay)
    stored(here, "chat", text(10))
    moved = fleet.model().open("chat")
    feed(moved, text(5, 1))
    moved.save(durability="store")

    def refuse_states(exchange):
        if exchange.command == "PUT" and not exchange.is_commit():
            exchange.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        else:
            exchange.pass_on()

    relay.handle = refuse_states
    with pytest.raises(recurd.StorageError, match="HTTP 403"):
        stored(here, "other", text(3))
    assert here.open("chat").position == 15


def test_a_store_that_cannot_be_trusted_or_reached_is_refused_at_the_start(fleet, monkeypatch):
    relay = fleet.relay()

    def ignore_conditions(exchange):
        key = exchange.path.rpartition("/")[2]
        if exchange.command != "PUT":
            exchange.pass_on()
            return
        fleet.server.request("PUT", f"{fleet.prefix}/probes/{key}", exchange.body)
        exchange.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    relay.handle = ignore_conditions
    with pytest.raises(recurd.Error, match="ignores If-None-Match"):
        fleet.serve(through=relay)
    relay.handle = lambda exchange: None
    with pytest.raises(recurd.Error, match=f"--store: PUT http://127.0.0.1:{relay.server_port}/"):
        fleet.serve(through=relay)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(recurd.Error, match="SignatureDoesNotMatch") as refusal:
        fleet.serve()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_needs_a_certificate_that_is_trusted(fleet, tmp_path, monkeypatch):
    request = (
        "openssl req -x509 -newkey ed25519 -nodes -keyout key -out certificate -subj /CN=store"
    )
    names = f"subjectAltName=IP:{seaweed.HOST}"
    subprocess.run([*request.split(), "-addext", names], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    endpoint = f"https://{seaweed.HOST}:{fleet.relay(tls).server_port}"
    with pytest.raises(recurd.Error, match="certificate"):
        fleet.serve(store_endpoint=endpoint)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "certificate"))
    first = stored(fleet.model(store_endpoint=endpoint), "chat", text(10))
    assert contents(fleet.model(store_endpoint=endpoint).open("chat")) == contents(first)


def test_a_load_test_saves_to_the_store_and_leaves_nothing(fleet):
    client = fleet.serve()
    flags = "--workload=chat --save=store --callers=2 --conversations=2 --turns=2 --requests=3"
    shape = "--heads=1 --key-dim=16 --value-dim=16 --idle=0 --verify"
    command = [prefix() / "bin/recurd-bench", "load", f"--url={client.url}"]
    subprocess.run([*command, *flags.split(), *shape.split()], check=True, timeout=PATIENCE_S)
    assert client.stats()["store_saves"] == 6
    assert fleet.objects() == []


def test_a_frozen_store_holds_up_only_what_needs_it(fleet):
    model = fleet.model(store_timeout="5s", store_check_timeout="100ms", auto_save="no")
    sequence, beside = stored(model, "chat", text(10)), fed(model, "beside")
    feed(sequence, text(5, 1))
    fleet.server.process.send_signal(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(1) as pool, recurd.connect(model.client.url) as other:
            saving = pool.submit(other.model("chat").open("chat").save, durability="store")
            wait_until(lambda: sequence.checkpoints()[-1].position == 15, "the save to begin")
            feed(beside, [1])
            feed(sequence, [1])
            beside.fork("branch").delete()
            assert model.open("chat").position == 16
            assert not saving.done()
            with pytest.raises(recurd.StorageError, match="on the disk, but not in the store"):
                saving.result()
        with pytest.raises(recurd.StorageError):
            model.open("unknown")
        assert model.client.stats()["store_up"] == model.client.metrics()["recurd_store_up"] == 0
    finally:
        fleet.server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: model.client.stats()["store_saves"] == 2, "the upload to catch up")
    assert fleet.model().open("chat").position == 15


def test_a_store_killed_during_an_upload_shows_no_part_of_it_and_catches_up(fleet):
    relay = fleet.relay()
    client = fleet.serve(through=relay, device_memory="128M", store_timeout="5s", auto_save="no")
    big_sequence(client, "big", 0).save(durability="store")
    before = fleet.objects()
    first_part = threading.Event()

    def kill_after_a_part(exchange):
        if "partNumber=1&" in exchange.path and not first_part.is_set():
            exchange.pass_on()
            fleet.server.kill()
            first_part.set()
        elif "partNumber" not in exchange.path and not first_part.is_set():
            exchange.pass_on()
        else:
            first_part.wait(PATIENCE_S)

    relay.handle = kill_after_a_part
    sequence = big_sequence(client, "big", 1)
    try:
        with pytest.raises(recurd.StorageError, match="on the disk, but not in the store"):
            sequence.save(durability="store")
        feed(fed(chats.define(client), "small"), text(3))
    finally:
        fleet.server.kill()
        fleet.server.start()
    assert fleet.objects() == before

    relay.handle = Exchange.pass_on
    wait_until(lambda: client.stats()["store_saves"] == 2, "the upload to catch up")
    moved = fleet.serve(device_memory="128M").define("big", [BIG]).open("big")
    assert moved.get_state(0).tobytes() == sequence.get_state(0).tobytes()
