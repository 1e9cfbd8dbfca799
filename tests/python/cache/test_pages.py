"""What pages and unchanged attachments take in each tier, and that they last as their owners do."""

import shutil

import numpy as np
import pytest
from chats import cli, contents, define, fed, kill, serve
from counting import add, layer
from support import ROOT

import recurd

PAGE_TOKENS, TOKEN_BYTES = 16, 1024
PAGE_BYTES = PAGE_TOKENS * TOKEN_BYTES
HEADER_BYTES = 4096
STATE_FILE_BYTES = HEADER_BYTES + 256 + 16 * 16 * 4
FORMAT_1 = ROOT / "tests/data/format-1"
FORMAT_2 = ROOT / "tests/data/format-2"


def kv(count, seed=0):
    """A longer one of the same seed begins with the shorter one."""
    return np.random.RandomState(seed).randint(256, size=(1, count, TOKEN_BYTES)).astype(np.uint8)


def pages(model, array):
    return model.tensors(pages=[array], page_tokens=PAGE_TOKENS)


def read(sequence, count):
    array = np.zeros((1, count, TOKEN_BYTES), np.uint8)
    sequence.read_pages(pages(sequence.model, array), at=count)
    return array.tobytes()


def start(folder, **options):
    return serve(folder, auto_save="no", **options)


def written(client):
    return client.stats()["written_bytes"]


def page_files(folder):
    return sorted(folder.glob("*.page.safetensors"))


def test_each_of_400_turns_writes_one_state_and_its_new_pages(tmp_path):
    turn_tokens, everything = 11, kv(4400)
    with start(tmp_path) as client:
        model = client.define("m", [layer()])
        sequence, tensors = model.open("chat"), pages(model, everything)
        for count in range(turn_tokens, 4401, turn_tokens):
            before = written(client)
            add(sequence, turn_tokens)
            sequence.save(tokens=range(count), pages=tensors)
            stored_tokens = turn_tokens + (count - turn_tokens) % PAGE_TOKENS
            files = -(-stored_tokens // PAGE_TOKENS)
            page_bytes = stored_tokens * (TOKEN_BYTES + 4) + files * HEADER_BYTES
            assert written(client) - before == STATE_FILE_BYTES + page_bytes
        before = written(client)
        sequence.fork("branch").save()
        assert written(client) - before == STATE_FILE_BYTES
        kill(client)
    with start(tmp_path) as client:
        branch = client.model("m").open("branch", mode="existing")
        assert (branch.tokens(), read(branch, 4400)) == ([*range(4400)], everything.tobytes())


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_100_sequences_hold_their_common_prompt_once(tmp_path, tier):
    count, prompt = 40 * PAGE_TOKENS, kv(40 * PAGE_TOKENS + 1)
    with start(tmp_path, host_memory="16M" if tier == "host" else "0") as client:
        model = client.define("m", [layer()])
        tensors = pages(model, prompt)
        for number in range(100):
            sequence = model.open(str(number))
            add(sequence, count + 1)
            keep = sequence.save if tier == "disk" else sequence.checkpoint
            keep(tokens=[*range(count), number], pages=tensors)
        if tier != "device":
            sequence.offload(tier)
        stats = client.stats()
        assert (stats["pages"], stats["page_bytes"]) == (140, (count + 100) * TOKEN_BYTES)
        assert stats["put_bytes"] == stats["page_bytes"] < stats[f"{tier}_used_bytes"]
        assert stats[f"{tier}_used_bytes"] < 4 << 20, "and not the 64 MiB of a copy for each"
        assert model.find([*range(count), 99]).wait().tier == tier
        assert read(sequence, count + 1) == prompt.tobytes()


def test_deleting_erases_the_pages_that_no_other_sequence_needs(tmp_path):
    with start(tmp_path) as client:
        model = client.define("m", [layer()])
        sequence, tensors = model.open("chat"), pages(model, kv(70))
        add(sequence, 32)
        sequence.save(tokens=range(32), pages=tensors)
        branch = sequence.fork("branch")
        branch.save()
        add(sequence, 38)
        sequence.save(tokens=range(70), pages=tensors)
        assert len(page_files(tmp_path)) == 5
        sequence.delete()
        assert (len(page_files(tmp_path)), read(branch, 32)) == (2, kv(32).tobytes())
        branch.delete()
        assert (page_files(tmp_path), client.stats()["pages"]) == ([], 0)


def test_new_attachments_keep_the_pages_and_other_tokens_drop_them(model, sequence):
    for index, shape in enumerate(model.layers):
        sequence.set_state(
            index, np.ones((shape.value_heads, shape.key_dim, shape.value_dim), "f"), position=20
        )
    sequence.checkpoint(tokens=range(20), attachments={"note": b"first"})
    sequence.checkpoint(tokens=range(20), pages=pages(model, kv(20)))
    assert sequence.attachments() == {"note": b"first"}
    sequence.checkpoint(attachments={"note": b"second"})
    assert read(sequence, 20) == kv(20).tobytes()
    sequence.checkpoint(tokens=range(1, 21))
    assert (sequence.checkpoints()[0].page_bytes, sequence.attachments()) == (
        0,
        {"note": b"second"},
    )


def test_pages_larger_than_memory_go_to_the_disk_and_come_back(tmp_path):
    array = kv(24 << 10)
    with start(tmp_path, device="cpu", device_memory="8M") as client:
        model = client.define("m", [layer()])
        sequence = model.open("long")
        sequence.set_state(0, np.ones((1, 16, 16), "f"), position=array.shape[1])
        for page_tokens in 1 << 10, 12 << 10:
            tensors = model.tensors(pages=[array], page_tokens=page_tokens)
            sequence.checkpoint(tokens=range(array.shape[1]), pages=tensors)
            got = np.zeros_like(array)
            sequence.read_pages(model.tensors(pages=[got], page_tokens=page_tokens))
            assert np.array_equal(got, array)
            add(model.open(f"other-{page_tokens}"))


def test_a_full_disk_keeps_the_latest_puts(tmp_path):
    state = np.ones((1, 1, 16, 16), "f")
    with start(tmp_path, disk_space="1M", host_memory="16M") as client:
        model = client.define("m", [layer()])
        tensors = model.tensors(states=[state], pages=[kv(64)], page_tokens=PAGE_TOKENS)
        for number in range(30):
            model.put([number] * 64, tensors, durability="disk").wait()
            assert client.stats()["disk_used_bytes"] <= 1 << 20
        assert all(model.match([number] * 64) == 64 for number in range(30)), "memory has them all"
        kill(client)
    with start(tmp_path) as client:
        kept = [number for number in range(30) if client.model("m").match([number] * 64)]
        assert kept == [*range(21, 30)]


def test_superseded_turns_make_way_for_the_latest_and_for_a_common_prompt():
    """Memory holds 40 states of 256 KiB, and there are 12 conversations of 10 turns."""
    with serve(device="cpu", device_memory="4M", host_memory="8M") as client:
        model = client.define("m", [layer(4, 128)])
        tensors = model.tensors(states=[np.ones((1, 4, 128, 128), "f")])

        def conversation(number, turns):
            return [0] * 100 + [number + 1] * (500 + 10 * turns)

        model.put([0] * 100, tensors).wait()
        for turns in range(10):
            for number in range(12):
                model.put(conversation(number, turns), tensors).wait()
        assert client.stats()["evictions"] > 60
        assert [model.match(conversation(number, 10)) for number in range(12)] == [690] * 12
        assert model.match(conversation(12, 0)) == 100


def test_a_save_writes_a_page_again_if_its_file_was_removed(tmp_path):
    with start(tmp_path) as client:
        model = client.define("m", [layer()])
        sequence, tensors = model.open("chat"), pages(model, kv(40))
        add(sequence, 16)
        sequence.save(tokens=range(16), pages=tensors)
        page_files(tmp_path)[0].unlink()
        add(sequence, 24)
        sequence.save(tokens=range(40), pages=tensors)
        kill(client)
    with start(tmp_path) as client:
        assert read(client.model("m").open("chat", mode="existing"), 40) == kv(40).tobytes()


def test_a_draft_that_outlasts_a_stop_and_is_rejected_leaves_the_save_its_cargo(tmp_path):
    with start(tmp_path) as client:
        model = client.define("m", [layer()])
        sequence = model.open("chat")
        add(sequence, 7)
        sequence.save(tokens=range(7), pages=pages(model, kv(7)), attachments={"note": b"kept"})
        add(sequence, 2, draft=True)
    with start(tmp_path) as client:
        sequence = client.model("m").open("chat", mode="existing")
        sequence.commit(0)
        sequence.save()
        assert (read(sequence, 7), sequence.attachments()) == (kv(7).tobytes(), {"note": b"kept"})
        assert sequence.tokens() == [*range(7)]


def test_an_unchanged_attachment_is_written_once(tmp_path):
    image = kv(1024).tobytes()
    with start(tmp_path) as client:
        sequence = client.define("m", [layer()]).open("chat")
        for turn in range(1, 6):
            add(sequence)
            sequence.save(attachments={"turn": bytes([turn]), "image": image, "none": b""})
            sequence.fork(f"branch-{turn}").save()
        assert len(image) < written(client) < len(image) + 20 * STATE_FILE_BYTES
        sequence.save(attachments={"image": image[::-1]})
        kill(client)
    with start(tmp_path) as client:
        model = client.model("m")
        assert model.open("chat").attachments() == {"image": image[::-1]}
        got = model.open("branch-3").attachments()
        assert [*got.items()] == [("turn", bytes([3])), ("image", image), ("none", b"")]


def test_format_version_1_is_not_rewritten_and_takes_pages_beside_it(tmp_path):
    """So there is no migration that a power cut could spoil."""
    old = {path.name: path.read_bytes() for path in (FORMAT_1 / "state-dir").iterdir()}
    shutil.copytree(FORMAT_1 / "state-dir", tmp_path, dirs_exist_ok=True)
    with start(tmp_path) as client:
        chat = define(client)
        [entry] = client.sequences(chat)
        branch = chat.open(entry.id).fork("branch", at=5)
        branch.save(tokens=range(5), pages=pages(chat, kv(5)))
        kill(client)
    assert {name: (tmp_path / name).read_bytes() for name in old} == old
    with start(tmp_path) as client:
        assert read(define(client).open("branch", mode="existing"), 5) == kv(5).tobytes()
        assert define(client).open(entry.id, mode="existing").tokens(5) == [1, 2, 3, 4, 5]


CONTEXT = [(0, None, b"adapter"), (3, 18, b"image")]


def write_sample(folder):
    """Made tests/data/format-2, which must never be written again."""
    with serve(folder / "state-dir", auto_save="no") as client:
        chat = define(client)
        sequence = fed(chat, "chat", range(20))
        cargo = {
            "salt": "pepper",
            "context": CONTEXT,
            "attachments": {"large": kv(32, 1).tobytes()},
        }
        sequence.save(tokens=range(20), pages=pages(chat, kv(20)), **cargo)
        sequence.export(folder / "export.safetensors")
        sequence.fork("branch")
    (folder / "state-dir/lock").unlink()


def test_files_of_format_version_2_are_read_for_good(tmp_path):
    shutil.copytree(FORMAT_2 / "state-dir", tmp_path, dirs_exist_ok=True)
    assert cli("check", tmp_path, FORMAT_2).returncode == 0
    with serve(tmp_path) as client:
        chat = define(client)
        key = {"salt": "pepper", "context": CONTEXT}
        assert chat.missing_pages(range(32), pages(chat, kv(32)), **key) == range(1, 2)
        stored = [chat.open(id, mode="existing") for id in ("chat", "branch")]
        imported = chat.import_state("imported", FORMAT_2 / "export.safetensors")
        for sequence in *stored, imported:
            assert contents(sequence) == contents(imported)
            assert (sequence.tokens(), read(sequence, 20)) == ([*range(20)], kv(20).tobytes())
            assert sequence.attachments() == {"large": kv(32, 1).tobytes()}
        assert client.stats()["pages"] == 2 + 2
        assert chat.match(range(30), **key) == 20
        assert chat.match(range(30), salt="pepper") == 0
        with pytest.raises(recurd.InvalidError, match="its pages lie in other files"):
            chat.import_state("bare", next(tmp_path.glob("*.save.safetensors")))
