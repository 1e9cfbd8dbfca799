"""What is promised has room, whatever the sizes; a refusal costs nothing; a stop loses nothing."""

import contextlib
import itertools
import shutil
import threading

import pytest
from chats import cli, kill, listed, serve
from counting import add, layer, outcome, outcomes, submit, total
from disks import fill_up
from operating import running, tool
from support import wait_until

import recurd

MIB = 1 << 20
QUARTER = layer(4, 128)  # of a MiB


def tiny(folder, **options):
    return serve(folder, **{"device": "cpu", "device_memory": "4M", **options})


def positions(client):
    return {entry.id: entry.position for entry in client.sequences()}


def leave_prefixes(model, count):
    for number in range(count):
        prompt = model.open("prompt")
        add(prompt)
        prompt.save(tokens=[number], share=True)
        prompt.delete()


def open_until_full(model):
    opened = []
    with pytest.raises(recurd.FullError):
        for number in itertools.count():
            opened.append(model.open(f"{model.name}{number}"))
            add(opened[-1])
    return opened


@pytest.mark.parametrize("way", ["fork", "import", "lookup"])
def test_sequences_that_stand_on_attachments_take_no_room_of_others(tmp_path, way):
    with tiny(tmp_path, disk_space="12M") as client:
        model = client.define("m", [QUARTER])
        live = [model.open(f"live{number}") for number in range(20)]
        with pytest.raises(recurd.FullError):
            for number in range(20):
                parent = model.open("parent")
                add(parent)
                parent.checkpoint(tokens=[number], attachments={"kv": bytes(MIB)})
                if way == "fork":
                    parent.fork(f"branch{number}")
                elif way == "import":
                    model.import_state(f"branch{number}", parent.export())
                else:
                    model.lookup(f"branch{number}", [number])
                parent.delete()
        for sequence in live * 2:
            add(sequence)
        assert {total(sequence) for sequence in live} == {(2, 2.0)}
        assert client.stats()["disk_used_bytes"] <= 12 * MIB


@pytest.mark.parametrize("host", ["0", "1M"])
def test_gaps_and_pins_keep_no_sequence_from_advancing(host):
    with tiny(None, host_memory=host) as client:
        small = open_until_full(client.define("small", [layer(1, 128)]))
        for sequence in small[::2]:
            sequence.delete()
        small[len(small) // 4 * 2 + 1].pin()
        large = open_until_full(client.define("large", [QUARTER]))
        assert large
        for sequence in [*small[1::2], *large]:
            add(sequence)
            assert total(sequence) == (2, 2.0)


def test_a_clean_restart_leaves_the_capacity_as_it_was(tmp_path):
    with tiny(tmp_path, disk_space="10M") as client:
        count = len(open_until_full(client.define("m", [QUARTER])))
    with tiny(tmp_path, disk_space="10M") as client:
        model = client.model("m")
        client.delete("m0")
        add(model.open("new"))
        for number in range(1, count):
            add(model.open(f"m{number}", mode="existing"))
    with tiny(tmp_path, disk_space="10M") as client:
        assert sorted(positions(client).values()) == [1] + [2] * (count - 1)


@pytest.mark.parametrize("call", ["save", "checkpoint"])
def test_what_can_never_fit_is_refused_before_anything_is_evicted(tmp_path, call):
    with tiny(tmp_path, disk_space="8M", auto_save="no") as client:
        model = client.define("m", [QUARTER])
        leave_prefixes(model, 20)
        sequence = model.open("chat")
        add(sequence)
        with pytest.raises(recurd.FullError):
            getattr(sequence, call)(tokens=[99], attachments={"kv": bytes(9 * MIB)})
        assert (client.stats()["prefixes"], sequence.checkpoints()) == (20, [])


def test_saves_that_do_not_fit_hold_up_nobody_while_sequences_swap(tmp_path):
    with tiny(tmp_path, disk_space="8M") as client, recurd.connect(client.url) as other:
        model = client.define("m", [QUARTER])
        live = [model.open(f"live{number}") for number in range(20)]
        greedy, results = other.model("m").open("greedy"), []

        def save_too_much():
            results.extend(
                outcome(greedy.save, attachments={"kv": bytes(9 * MIB)}) for _ in range(10)
            )

        saver = threading.Thread(target=save_too_much)
        saver.start()
        while saver.is_alive():
            assert set(outcomes([submit(sequence) for sequence in live])) == {"ok"}
        assert results == ["full"] * 10


def test_the_latest_checkpoint_stays_when_the_save_that_it_shared_has_gone(tmp_path):
    with tiny(tmp_path, max_sequences=4, disk_space="200K") as client:
        model = client.define("m", [layer(1, 64)])
        parent, other = model.open("parent"), model.open("other")
        add(parent, 10)
        parent.save()
        branch = parent.fork("branch")
        branch.checkpoint()
        add(branch, 5)
        parent.delete()
        for _ in range(30):
            add(other, 100)
            other.checkpoint()
        assert client.stats()["evictions"] > 0
        assert (branch.rewind(12), total(branch)) == (10, (10, 10.0))


def test_token_ids_stay_within_their_budget():
    with tiny(None, host_buffer_memory="1M") as client:
        sequence = client.define("m", [layer()]).open("chat")
        state = sequence.get_state(0)
        for position in range(10_000, 110_000, 5_000):
            sequence.set_state(0, state, position=position)
            sequence.checkpoint(tokens=[position, *range(1, position)])
        wait_until(lambda: client.stats()["token_bytes"] <= MIB, "old token ids to go")
        assert len(sequence.tokens()) == 105_000


def test_a_conversations_token_ids_are_held_once_also_after_a_restart(tmp_path):
    with tiny(tmp_path) as client:
        sequence = client.define("m", [layer()]).open("chat")
        state = sequence.get_state(0)
        for position in range(1000, 61_000, 1000):
            sequence.set_state(0, state, position=position)
            sequence.checkpoint(tokens=range(position))
        assert client.stats()["token_bytes"] < 5 * 60_000 * 4
    with tiny(tmp_path) as client:
        assert client.stats()["prefixes"] == 60
        assert client.stats()["token_bytes"] < 5 * 60_000 * 4
        assert client.model("m").open("chat").tokens(7000) == [*range(7000)]


def test_a_stop_writes_shared_attachments_once_and_every_branch_gets_them_back(small_disk):
    attachments = {"kv": bytes(range(256)) * (MIB // 128)}
    with tiny(small_disk) as client:
        model = client.define("m", [layer()])
        prompt = model.open("prompt")
        add(prompt, 5)
        prompt.checkpoint(tokens=range(5), attachments=attachments)
        for number in range(10):
            model.lookup(f"found{number}", range(5))
            add(prompt.fork(f"drafted{number}"), 2, draft=True)
        prompt.delete()
    assert cli("check", small_disk).returncode == 0
    with tiny(small_disk) as client:
        assert list(positions(client).values()) == [5] * 20
        for id in "found7", "drafted3":
            sequence = client.model("m").open(id)
            assert (sequence.tokens(), sequence.attachments()) == ([*range(5)], attachments)
        assert (sequence.commit(2), total(sequence)) == (None, (7, 7.0))


def test_no_sequence_is_accepted_that_a_stop_could_not_write(small_disk):
    with tiny(small_disk, device_memory="64M", auto_save="no") as client:
        opened = open_until_full(client.define("m", [QUARTER]))
        with contextlib.suppress(recurd.FullError):
            for sequence in opened:
                sequence.save()
        for sequence in opened:
            add(sequence)
    with tiny(small_disk) as client:
        assert list(positions(client).values()) == [2] * len(opened)


def test_prefixes_give_way_when_others_fill_the_disk(small_disk):
    with tiny(small_disk, max_sequences=2) as client:
        model = client.define("m", [QUARTER])
        leave_prefixes(model, 16)
        live = [model.open(f"live{number}") for number in range(6)]
        fill_up(small_disk)
        for sequence in live * 3:
            add(sequence)
        assert live[0].save() == 3
    with tiny(small_disk) as client:
        assert list(positions(client).values()) == [3] * 6


def test_the_disks_budget_follows_its_free_space(small_disk):
    with tiny(small_disk) as client:
        add(client.define("m", [QUARTER]).open("old"))
    fill_up(small_disk)
    with tiny(small_disk) as client:
        (small_disk / "ballast").unlink()
        assert len(open_until_full(client.model("m"))) > 20


@pytest.mark.parametrize("limit", ["the file system", "the budget"])
def test_a_save_that_retires_an_older_one_succeeds_on_a_full_disk(small_disk, limit):
    keep, space = (2, "100%") if limit == "the file system" else (1, "300K")
    with tiny(small_disk, keep_saves=keep, disk_space=space) as client:
        sequence = client.define("m", [layer(1, 50)] * 24).open("chat")
        for turn in range(1, 6):
            add(sequence)
            assert sequence.save(tokens=range(turn), attachments={"kv": b"keys"}) == turn
            if turn == keep == 2:
                fill_up(small_disk)
        kill(client)
    with tiny(small_disk) as client:
        assert total(client.model("m").open("chat")) == (5, 5.0)


def test_callers_cannot_take_the_descriptors_that_saves_need(tmp_path):
    limited = (tool("prlimit"), "--nofile=300:300")
    with (
        contextlib.ExitStack() as callers,
        running("--state-dir", tmp_path, before=limited) as daemon,
    ):
        client = callers.enter_context(recurd.connect(daemon.url))
        saved, stopped = (client.define("m", [layer()]).open(id) for id in ("saved", "stopped"))
        add(saved, 7)
        add(stopped, 8)
        buffers = []
        with contextlib.suppress(recurd.Error):
            while True:
                caller = callers.enter_context(recurd.connect(daemon.url, timeout=2))
                buffers.append(caller.buffer(4096))
        assert saved.save() == 7
    with tiny(tmp_path) as client:
        assert positions(client) == {"saved": 7, "stopped": 8}


@pytest.mark.parametrize("pattern", ["*.model", "*.safetensors"])
def test_a_save_writes_again_what_was_removed_from_the_directory(tmp_path, pattern):
    with tiny(tmp_path) as client:
        sequence = client.define("m", [layer()]).open("chat")
        add(sequence, 3)
        sequence.save()
        for path in tmp_path.glob(pattern):
            path.unlink()
        assert sequence.save() == 3
        kill(client)
    with tiny(tmp_path) as client:
        assert total(client.model("m").open("chat")) == (3, 3.0)


@pytest.mark.parametrize("fate", ["removed", "moved"])
def test_no_save_is_acknowledged_once_the_directory_has_gone(tmp_path, fate):
    with tiny(tmp_path / "states") as client:
        sequence = client.define("m", [layer()]).open("chat")
        sequence.save()
        (tmp_path / "states").rename(tmp_path / "moved")
        if fate == "removed":
            shutil.rmtree(tmp_path / "moved")
        add(sequence)
        with pytest.raises(recurd.StorageError):
            sequence.save()
        assert listed(sequence).position == 1
        kill(client)
