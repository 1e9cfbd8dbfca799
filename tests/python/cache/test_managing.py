"""Listing what is stored, erasing by a filter, expiry of shared prefixes, and backups."""

import json
import threading

import pytest
from chats import cli, kill, serve
from counting import add, layer, total
from support import wait_until

import recurd


def start(folder=None, **options):
    return serve(folder, device="cpu", device_memory="32M", **options)


def talk(model, id, salt=None, turns=1, **keywords):
    sequence = model.open(id)
    for turn in range(1, turns + 1):
        add(sequence, 2)
        cargo = {"kv": f"secret of {id}".encode()}
        sequence.save(tokens=[len(id)] * 2 * turn, salt=salt, attachments=cargo, **keywords)
    return sequence


def leave_prefix(model, tokens, salt=None):
    sequence = model.open("passing")
    add(sequence, len(tokens))
    sequence.checkpoint(tokens=tokens, salt=salt, share=True)
    sequence.delete()


def ids(entries):
    return [entry.id for entry in entries]


def test_listings_show_models_sequences_and_shared_prefixes(tmp_path):
    with start(tmp_path) as client:
        model = client.define("m", [layer(), layer()], revision="r", deterministic=True)
        client.define("empty", [layer()])
        talk(model, "ann/1", "ann", share=True)
        talk(model, "ann/22")
        talk(model, "bob", "bob").checkpoint(attachments={"kv": bytes(1 << 20)})
        leave_prefix(model, [7, 7, 7])
        state_bytes = client.sequences()[0].bytes

        assert [entry.name for entry in client.models()] == ["empty", "m"]
        assert client.models()[1] == recurd.ModelInfo("m", "r", 2, True, state_bytes, 3)
        assert ids(client.sequences(id_prefix="ann/")) == ["ann/1", "ann/22"]
        assert ids(client.sequences(model, salt="bob")) == ["bob"]
        assert 1 << 20 < client.sequences(salt="bob")[0].held_bytes < (1 << 20) + 4 * state_bytes
        assert [(p.salt, p.position) for p in client.prefixes()] == [("", 3), ("ann", 2)]
        assert (len(client.prefixes(salt="ann")), client.prefixes("empty")) == (1, [])

        wait_until(lambda: client.sequences(salt="bob")[0].idle_ms > 200, "bob to be idle")
        add(model.open("ann/1"))
        rows = json.loads(cli("ls", "--json", client=client).stdout)
        assert rows[0]["idle_ms"] < rows[2]["idle_ms"]
        assert cli("ls", "--id-prefix", "b", client=client).stdout.startswith("bob\tm\t2\t")
        assert cli("prefixes", "--salt", "ann", client=client).stdout.startswith("m\tann\t2\t")
        assert cli("models", client=client).stdout.endswith(f"m\tr\t2\ttrue\t{state_bytes}\t3\n")


def test_a_long_listing_has_each_prefix_once():
    with start() as client:
        model = client.define("m", [layer()])
        for number in range(600):
            leave_prefix(model, [1], f"{number:03}")
        assert [entry.salt for entry in client.prefixes()] == [f"{n:03}" for n in range(600)]


def test_a_filter_that_few_match_finds_them_behind_empty_pages():
    with start(max_sequences=8192) as client:
        model = client.define("m", [layer()])
        for number in range(4200):
            model.open(str(number))
        assert ids(client.sequences(id_prefix="4199")) == ["4199"]


@pytest.mark.parametrize(
    ("conditions", "erased", "left", "salts_left"),
    [
        ({"salt": "ann"}, (2, 4), ["ann/no salt", "bob"], ["bob", "bob"]),
        (
            {"model": "m", "salt": "ann"},
            (1, 3),
            ["ann/no salt", "ann/other", "bob"],
            ["bob", "bob", "ann"],
        ),
        ({"model": "m"}, (3, 5), ["ann/other"], ["ann"]),
        ({"id_prefix": "ann/"}, (3, 0), ["bob"], ["ann"] * 3 + ["bob", "bob", "ann"]),
    ],
)
def test_erasing_removes_what_matches_for_good(tmp_path, conditions, erased, left, salts_left):
    with start(tmp_path) as client:
        model, other = client.define("m", [layer()]), client.define("other", [layer()])
        talk(model, "ann/1", "ann", turns=2, share=True)
        talk(model, "ann/no salt")
        talk(model, "bob", "bob", share=True)
        talk(other, "ann/other", "ann", share=True)
        for salt in "ann", "bob":
            leave_prefix(model, [9], salt)
    client = start(tmp_path)
    assert client.erase(**conditions) == recurd.Erased(*erased, 0)
    kill(client)
    with start(tmp_path) as client:
        assert ids(client.sequences()) == left
        assert [entry.salt for entry in client.prefixes()] == salts_left
        on_disk = any(b"secret of ann/1" in path.read_bytes() for path in tmp_path.iterdir())
        assert on_disk == ("id_prefix" in conditions)


def test_erasing_many_sequences_and_refusals(tmp_path):
    with start(tmp_path) as client:
        model = client.define("m", [layer()])
        sequences = [model.open(f"user/{number}") for number in range(100)]
        for conditions in {}, {"salt": ""}, {"model": "m", "id_prefix": ""}:
            with pytest.raises(recurd.InvalidError, match="none may be empty"):
                client.erase(**conditions)
        with model.attach() as attachment:
            lease = attachment.lease(sequences[50])
            with pytest.raises(recurd.LeasedError, match="user/50"):
                client.erase(model)
            del lease
        assert len(client.sequences()) == 100
        result = cli("erase", "--id-prefix", "user/", "--json", client=client)
        assert (json.loads(result.stdout)["sequences"], client.sequences()) == (100, [])


def test_erasing_reaches_what_only_the_store_has(fleet):
    first, second = (fleet.serve().define("m", [layer()]) for _ in range(2))
    other = first.client.define("other", [layer()])
    for model, id, salt in (first, "a", "ann"), (first, "bb", "bob"), (other, "ccc", "ann"):
        talk(model, id, salt, durability="store", publish=True)
    talk(second, "dddd", "ann", durability="store")
    talk(first, "user/1", durability="store")

    assert second.client.erase(second, salt="ann") == recurd.Erased(2, 0, 1)
    assert second.client.erase(id_prefix="user/") == recurd.Erased(1, 0, 0)
    assert (second.match([1, 1], salt="ann"), second.match([2, 2], salt="bob")) == (0, 2)
    assert (first.open("a").position, len(fleet.objects())) == (0, 4)
    assert second.client.erase("other") == recurd.Erased(1, 0, 1)
    assert second.client.erase("m") == recurd.Erased(1, 1, 1)
    assert fleet.objects() + fleet.objects("prefixes/") == []


def test_a_shared_prefix_expires_unless_it_is_used(tmp_path):
    with start(tmp_path, delete_after=2) as client:
        model = client.define("m", [layer()])
        leave_prefix(model, [1], "used")
        leave_prefix(model, [1], "idle")

        def idle_one_has_gone():
            model.lookup("reader", [1], salt="used").delete()
            return [entry.salt for entry in client.prefixes()] == ["used"]

        wait_until(idle_one_has_gone, "the idle prefix to expire")
        wait_until(lambda: not client.prefixes(), "the other to expire")


def test_a_backup_is_consistent_while_sequences_are_saved_and_deleted(tmp_path):
    with start(tmp_path / "live", keep_saves=1, auto_save="no") as client:
        model = client.define("m", [layer()])
        unsaved = model.open("unsaved")
        add(unsaved, 5)
        unsaved.fork("fork")
        large = bytes(range(256)) * 9000
        model.open("large").save(attachments={"kv": large})
        stop = threading.Event()

        def churn():
            with recurd.connect(client.url) as own:
                busy = own.model("m").open("busy")
                while not stop.is_set():
                    add(busy)
                    busy.save()
                    talk(own.model("m"), "brief").delete()

        thread = threading.Thread(target=churn)
        thread.start()
        try:
            wait_until(lambda: client.stats()["saves"] > 3, "the first saves")
            least = []
            for number in range(5):
                least.append(client.sequences(id_prefix="busy")[0].position)
                assert client.backup(tmp_path / str(number)).bytes > len(large)
        finally:
            stop.set()
            thread.join()
        assert not (tmp_path / "live/backup").exists()
    for number, reached in enumerate(least):
        assert cli("check", tmp_path / str(number)).returncode == 0
        with start(tmp_path / str(number)) as client:
            model = client.model("m")
            position, value = total(model.open("busy"))
            assert position == value >= reached
            assert [total(model.open(id)) for id in ("unsaved", "fork")] == [(5, 5.0)] * 2
            assert model.open("large").attachments() == {"kv": large}


def test_a_backup_that_fails_leaves_nothing_and_overwrites_nothing(tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/file").touch()
    with start() as client, pytest.raises(recurd.StorageError, match="no --state-dir"):
        client.backup(tmp_path / "new")
    with start(tmp_path / "live") as client:
        client.define("m", [layer()])
        assert "not empty" in cli("backup", tmp_path / "used", client=client).stderr
        assert cli("backup", f"{tmp_path}/good/", client=client).returncode == 0
    with (
        start(tmp_path / "live", listen="tcp://127.0.0.1:0") as client,
        pytest.raises(recurd.DeniedError, match="own user or root"),
    ):
        client.backup(tmp_path / "new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good", "live", "used"]
