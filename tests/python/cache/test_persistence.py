"""Saves, restarts, kills, full disks and damaged files, with a real daemon on a real disk.

RECURD_TEST_KILLS sets how often the daemon is killed under load.
"""

import contextlib
import os
import random
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import chats
import pytest
from chats import cli, contents, define, fed, feed, inputs, kill, listed, text
from disks import fill_up
from support import PATIENCE_S, ROOT, assert_close, python, read_line, wait_until

import recurd

KILLS = int(os.environ.get("RECURD_TEST_KILLS") or 12)
FORMAT_1 = ROOT / "tests/data/format-1"


def serve(folder=None, **options):
    """A kill then finds just the saves that the test made, however slowly it runs."""
    return chats.serve(folder, **{"auto_save": "no", **options})


def save_turns(sequence, turns):
    """Returns what it held at each save, by position."""
    held = {}
    for seed in range(turns):
        feed(sequence, text(5, seed))
        position = sequence.save()
        held[position] = contents(sequence)
    return held


def reopen(client, id="chat"):
    return client.model("chat").open(id, mode="existing")


def test_after_a_kill_a_sequence_is_at_its_last_save_and_can_reach_the_earlier(tmp_path):
    with serve(tmp_path, keep_saves=3) as client:
        sequence = define(client).open("chat")
        held = save_turns(sequence, 5)
        feed(sequence, text(2))
        kill(client)
    with serve(tmp_path, keep_saves=3) as client:
        assert [(entry.tier, entry.saved) for entry in client.sequences()] == [("disk", 25)]
        sequence = reopen(client)
        assert contents(sequence) == held[25]
        assert [each.position for each in sequence.checkpoints() if each.saved] == [15, 20, 25]
        assert sequence.rewind(19) == 15
        assert contents(sequence) == held[15]
        kill(client)
    with serve(tmp_path) as client:
        assert contents(reopen(client)) == held[15]
        client.delete("chat")
        kill(client)
    with serve(tmp_path) as client:
        assert client.sequences() == []


def test_a_clean_stop_keeps_every_sequence_whole_or_not(tmp_path):
    folder = tmp_path / "new folder" / "ünder"
    ids = ["../up", "a/b\n", "é" * 512, "empty"]
    with serve(folder) as client:
        chat = define(client)
        sequences = [fed(chat, id, text(4, seed)) for seed, id in enumerate(ids[:3])]
        sequences[0].advance(0, **inputs(0, text(3)))
        held = [contents(each) for each in (*sequences, chat.open("empty"))]
    with serve(folder) as client:
        assert [contents(reopen(client, id)) for id in ids] == held
        with pytest.raises(recurd.ConflictError):
            define(client, revision="r2")
    assert [path.name for path in tmp_path.iterdir()] == ["new folder"]


def test_saves_are_made_automatically_every_so_many_tokens(tmp_path):
    with serve(tmp_path, save_tokens=10) as client:
        sequence = fed(define(client), "chat", text(12))
        wait_until(lambda: listed(sequence).saved == 12, "the automatic save")
        held = contents(sequence)
        kill(client)
    with serve(tmp_path) as client:
        assert contents(reopen(client)) == held


def test_a_poisoned_sequence_is_never_saved_and_returns_at_its_last_save(tmp_path):
    with serve(tmp_path) as client:
        chat = define(client)
        sequence, neighbour = chat.open("chat"), fed(chat, "neighbour", text(3))
        held = save_turns(sequence, 1)[5], contents(neighbour)
        wild = inputs(0, text(200))
        with pytest.raises(recurd.PoisonedError, match='layer 0 of sequence "chat"'):
            sequence.advance(0, **wild | {"k": wild["k"] * 1000})
        with pytest.raises(recurd.PoisonedError):
            sequence.save()
    assert cli("check", tmp_path).returncode == 0
    with serve(tmp_path) as client:
        assert (contents(reopen(client)), contents(reopen(client, "neighbour"))) == held


def test_a_dead_holders_sequence_falls_back_to_its_last_checkpoint():
    code = """
        import chats
        chat = recurd.connect(sys.argv[1]).model("chat")
        attachment = chat.attach()
        lease = attachment.lease(chat.open("chat"))
        attachment.advance(0, [lease.slot], **chats.inputs(0, [1]))
        print("half way")
        sys.stdin.read()
    """
    with serve(device="cpu") as client:
        sequence = fed(define(client), "chat", text(4))
        sequence.checkpoint()
        held = contents(sequence)
        with python(code, client.url) as holder:
            assert read_line(holder) == "half way"
        wait_until(lambda: not listed(sequence).leased, "the lease to end")
        sequence.refresh()
        assert contents(sequence) == held


class Writer:
    """Steps one sequence through its own text, and notes which saves were acknowledged."""

    def __init__(self, number, oracle):
        self.id, self.chance, self.ids = (
            f"chat-{number}",
            random.Random(number),
            text(10**5, number),
        )
        self.acknowledged, self.sent = [], 0
        self.twin, self.truths = oracle.open(self.id), []

    def run(self, url, saved):
        with contextlib.suppress(recurd.UnavailableError, recurd.OutcomeUnknownError):
            sequence = recurd.connect(url, timeout=PATIENCE_S).model("chat").open(self.id)
            while True:
                self.sent = max(self.sent, sequence.position + 1)
                feed(sequence, [self.ids[sequence.position]])
                action = self.chance.random()
                if action < 0.4:
                    self.acknowledged.append(sequence.save())
                    saved.set()
                elif action < 0.5:
                    sequence.checkpoint(tokens=self.ids[: sequence.position])
                elif action < 0.6:
                    sequence.offload("disk")

    def truth(self, position):
        while len(self.truths) <= position:
            self.truths.append(hash(contents(self.twin)))
            feed(self.twin, [self.ids[self.twin.position]])
        return self.truths[position]

    def check(self, chat):
        sequence = chat.open(self.id)
        assert max(self.acknowledged, default=0) <= sequence.position <= self.sent
        assert hash(contents(sequence)) == self.truth(sequence.position)
        for position in self.acknowledged[-2:]:
            branch = sequence.fork("branch", at=position)
            assert hash(contents(branch)) == self.truth(position)
            branch.delete()
        found = chat.lookup("found", self.ids[: self.sent], replace=True)
        assert hash(contents(found)) == self.truth(found.position)
        found.delete()


@pytest.mark.timeout(60 + 10 * KILLS)
def test_kills_under_load_lose_no_acknowledged_save_and_serve_no_wrong_state(tmp_path):
    options = {"device_memory": "6M", "host_memory": "2M", "save_tokens": 3, "keep_saves": 8}
    chance = random.Random(0)
    with serve() as oracle, ThreadPoolExecutor(6) as threads:
        writers = [Writer(number, define(oracle, heavy=True)) for number in range(6)]
        for kills in range(KILLS + 1):
            with serve(tmp_path, **options) as client:
                chat = define(client, heavy=True)
                for writer in writers:
                    writer.check(chat)
                assert client.stats()["damaged_files"] == 0
                if kills == KILLS:
                    break
                saved = threading.Event()
                runs = [threads.submit(writer.run, client.url, saved) for writer in writers]
                try:
                    assert saved.wait(PATIENCE_S)
                    threading.Event().wait(chance.uniform(0, 0.1))
                finally:
                    kill(client)
                    for run in runs:
                        run.result()
    assert sum(len(writer.acknowledged) for writer in writers) >= KILLS
    assert cli("check", tmp_path).returncode == 0


def test_a_disk_that_takes_no_more_is_a_clear_error_and_earlier_saves_stand(tmp_path):
    with serve(tmp_path) as client:
        sequence = define(client, heavy=True).open("chat")
        held = save_turns(sequence, 2)
        feed(sequence, text(1))
        files = set(tmp_path.iterdir())
        limits = resource.prlimit(client.daemon.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(client.daemon.pid, resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
        with pytest.raises(recurd.FullError, match="the disk is full"):
            sequence.save()
        wait_until(lambda: set(tmp_path.iterdir()) == files, "the partial file to go")
        resource.prlimit(client.daemon.pid, resource.RLIMIT_FSIZE, limits)  # it binds a memfd too
        feed(sequence, text(1))
        kill(client)
    with serve(tmp_path) as client:
        sequence = reopen(client)
        assert contents(sequence) == held[10]
        assert sequence.rewind(5) == 5


@pytest.mark.parametrize("heavy", [False, True], ids=["small files", "large files"])
def test_a_really_full_disk_is_a_clear_error_and_earlier_saves_stand(small_disk, heavy):
    with serve(small_disk) as client:
        sequence = define(client, heavy=heavy).open("chat")
        held = save_turns(sequence, 2)
        feed(sequence, text(1))
        fill_up(small_disk)
        files = set(small_disk.iterdir())
        with pytest.raises(recurd.FullError, match=r"the disk is full.*No space left"):
            sequence.save()
        wait_until(lambda: set(small_disk.iterdir()) == files, "the partial file to go")
        feed(sequence, text(1))
        kill(client)

    with serve(small_disk, disk_space="8M") as client:
        sequence = reopen(client)
        assert contents(sequence) == held[10]
        feed(sequence, text(5))
        with pytest.raises(recurd.FullError, match="the disk is full"):
            sequence.save()
        (small_disk / "ballast").unlink()
        assert sequence.save() == 15
        assert sequence.rewind(5) == 5
        assert contents(sequence) == held[5]
    assert cli("check", small_disk).returncode == 0


def test_the_room_of_a_deleted_save_serves_the_very_next_one(small_disk):
    with serve(small_disk) as client:
        chat = define(client, heavy=True)
        first, second = (fed(chat, f"chat-{i}", text(2, i)) for i in range(2))
        first.save()
        fill_up(small_disk)
        first.delete()
        assert second.save() == 2


def test_a_save_past_the_disks_budget_is_full_until_there_is_room(tmp_path):
    with serve(tmp_path, disk_space="4M") as client:
        chat = define(client, heavy=True)
        sequences = [fed(chat, f"chat-{i}", text(2, i)) for i in range(4)]
        for sequence in sequences[:3]:
            sequence.save()
        with pytest.raises(recurd.FullError, match="disk"):
            sequences[3].save()
        sequences[0].delete()
        sequences[3].save()
        held = [contents(each) for each in sequences[1:]]
        kill(client)
    with serve(tmp_path) as client:
        assert [contents(reopen(client, f"chat-{i}")) for i in (1, 2, 3)] == held


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "lengthened": lambda data: data + b"\0",
    "zeroed": lambda data: bytes(len(data)),
    "a bit of a state": lambda data: flip(data, len(data) - 1000),
    "a bit of the position": lambda data: flip(data, data.index(b"[10,10]") + 2),
    "a bit of the id": lambda data: flip(data, data.index(b'"id":"chat"') + 7),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_set_aside_and_the_save_before_it_serves(tmp_path, damage):
    with serve(tmp_path) as client:
        held = save_turns(define(client).open("chat"), 2)
        kill(client)
    assert cli("check", tmp_path).returncode == 0
    latest = max(tmp_path.glob("*.safetensors"))
    spoilt = DAMAGE[damage](latest.read_bytes())
    latest.write_bytes(spoilt)
    checked = cli("check", tmp_path)
    assert checked.returncode == 1
    assert latest.name in checked.stderr

    with serve(tmp_path) as client:
        assert contents(reopen(client)) == held[5]
        assert client.stats()["damaged_files"] == 1
        assert latest.name.partition(".")[0] in client.daemon.log()
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged")] == [spoilt]
    assert cli("check", tmp_path).returncode == 0


def test_a_damaged_file_of_a_model_is_named_and_costs_no_save(tmp_path):
    with serve(tmp_path) as client:
        held = save_turns(define(client).open("chat"), 1)
    path = min(tmp_path.glob("*.model"))
    path.write_bytes(flip(path.read_bytes(), 200))
    assert path.name in cli("check", tmp_path).stderr
    with serve(tmp_path) as client:
        assert path.stem in client.daemon.log()
        assert contents(reopen(client)) == held[5]


def test_two_daemons_cannot_share_a_directory(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "states")
    with serve(tmp_path / "states", device="cpu") as client:
        sequence = define(client).open("chat")
        with pytest.raises(recurd.Error, match="another daemon"):
            serve(tmp_path / "link", device="cpu")
        held = save_turns(sequence, 1)
        kill(client)
    with serve(tmp_path / "link", device="cpu") as client:
        assert contents(reopen(client)) == held[5]


def test_files_of_format_version_1_are_read_for_good(tmp_path):
    """They hold tokens 1 to 5 of the model in chats.py, and must never be written again."""
    shutil.copytree(FORMAT_1 / "state-dir", tmp_path, dirs_exist_ok=True)
    assert cli("check", tmp_path, FORMAT_1).returncode == 0
    with serve(tmp_path) as client:
        chat, ids = define(client), [1, 2, 3, 4, 5]
        twin = fed(chat, "twin", ids)
        stopped = reopen(client)
        imported = chat.import_state("imported", FORMAT_1 / "export.safetensors")
        assert contents(stopped) == contents(imported)
        assert (imported.tokens(), imported.attachments()) == (ids, {"note": b"kept for good"})
        assert chat.match([*ids, 6], salt="pepper") == 5
        assert stopped.drafted == 3
        stopped.commit(2)
        feed(twin, [6, 7])
        assert_close(feed(stopped, [9]), feed(twin, [9]))
        assert stopped.rewind(7) == 5
