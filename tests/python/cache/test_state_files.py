"""Export and import, in Python and through recurd-cli, with files that other tools handle."""

import json

import numpy as np
import pytest
from chats import cli, contents, define, fed, feed, kill, serve, text
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import assert_close, assert_same

import recurd


@pytest.fixture
def chat(client, name):
    return define(client, name)


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_either_layout_and_any_type_comes_back(chat, name, tmp_path, v_first, dtype):
    """Layer 0 has K != V, and layer 1 a square state."""
    sequence, path = fed(chat, name, text(9)), tmp_path / "state.safetensors"
    sequence.export(path, state_v_first=v_first, dtype=dtype)
    assert metadata_of(path)["layout"] == ("HVK" if v_first else "HKV")
    moved = chat.import_state(f"{name}/moved", path)
    for layer in range(2):
        assert_close(moved.get_state(layer), sequence.get_state(layer), dtype)
    if dtype == "float32":
        assert contents(moved) == contents(sequence)
        assert_same(load_file(path)["layers.1.state"], sequence.get_state(1, state_v_first=v_first))


def test_a_sequence_moves_to_a_second_daemon_and_goes_on_bit_for_bit(client, name):
    sequence = fed(define(client, name, heavy=True), name, text(70))
    exported = sequence.export()
    with serve() as second:
        moved = define(second, name, heavy=True).import_state(name, exported)
        assert moved.export() == exported
        assert_same(feed(moved, text(3)), feed(sequence, text(3)))
        assert contents(moved) == contents(sequence)


def test_other_tools_open_a_save_and_it_imports_as_it_is(tmp_path):
    with serve(tmp_path) as client:
        chat, ids = define(client), text(4)
        sequence = fed(chat, "chat", ids)
        sequence.save(tokens=ids, attachments={"kv": np.eye(3)})
        (path,) = tmp_path.glob("*.safetensors")
        tensors, metadata = load_file(path), metadata_of(path)
        assert_same(tensors["layers.0.state"], sequence.get_state(0))
        assert_same(tensors["layers.0.conv_window"], sequence.get_window(0))
        assert_same(tensors["attachments.kv"], np.eye(3))
        assert tensors["token_ids"].tolist() == ids
        wanted = {"format_version": "1", "model": "chat", "revision": "r1", "positions": "[4,4]"}
        assert metadata.items() >= wanted.items()
        assert contents(chat.import_state("copy", path)) == contents(sequence)
        kill(client)


def test_a_file_that_another_tool_wrote_again_or_edited_imports(chat, name, tmp_path):
    sequence, path = fed(chat, name, text(4)), tmp_path / "state"
    sequence.export(path)
    tensors, metadata = load_file(path), metadata_of(path)
    save_file(tensors, path, metadata)
    assert contents(chat.import_state(f"{name}/rewritten", path)) == contents(sequence)

    def edited(changes, **notes):
        save_file(tensors | changes, path, metadata | notes)
        return chat.import_state(f"{name}/edited", path, replace=True)

    doubled = {"layers.0.state": 2 * tensors["layers.0.state"]}
    with pytest.raises(recurd.DamagedError, match=r'layers.0.state .* remove "checksums"'):
        edited(doubled)
    del metadata["checksums"]
    assert_same(edited(doubled).get_state(0), 2 * sequence.get_state(0))
    with pytest.raises(recurd.NonFiniteError, match=r"layers\.0\.state"):
        edited({"layers.0.state": np.nan * tensors["layers.0.state"]})
    with pytest.raises(recurd.UnsupportedError, match="format version 3"):
        edited({}, format_version="3")
    assert_same(chat.open(f"{name}/edited").get_state(0), 2 * sequence.get_state(0))


def test_what_is_not_this_models_state_is_refused_by_name(client, chat, name, tmp_path):
    sequence = fed(chat, name, text(4))
    exported, held = sequence.export(), contents(sequence)
    with pytest.raises(recurd.ConflictError, match=f'model "{name}", not "{name}-other"'):
        define(client, f"{name}-other").import_state(f"{name}/new", exported)
    with serve(device="cpu") as second, pytest.raises(recurd.ConflictError, match=r'"r1".*"r2"'):
        define(second, name, revision="r2").import_state(name, exported)
    with pytest.raises(recurd.ConflictError, match="exists"):
        chat.import_state(name, exported)
    for data, cause in [(b"", "empty"), (exported[:-1], "truncated"), (b"PK\3\4" * 9, "zip")]:
        with pytest.raises(recurd.DamagedError, match=cause):
            chat.import_state(name, data, replace=True)
    with pytest.raises(recurd.NotFoundError, match="absent"):
        chat.import_state(name, tmp_path / "absent")
    with pytest.raises(recurd.StorageError, match="cannot write"):
        sequence.export(tmp_path / "absent" / "file")
    assert contents(sequence) == held


def test_the_command_line_saves_forks_rewinds_exports_and_imports(tmp_path):
    path = tmp_path / "my state.safetensors"
    with serve(tmp_path / "states", device="cpu") as client:

        def run(*words):
            result = cli("--json", *words, client=client)
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout)

        chat = define(client)
        sequence = fed(chat, "a", text(4))
        early = contents(sequence)
        assert run("save", "a") == [{"id": "a", "position": 4}]
        feed(sequence, text(2))
        assert run("fork", "a", "b") == {"id": "b", "position": 6}
        assert (
            run("fork", "a", "c", "--at", 4) == run("rewind", "c", 5) == {"id": "c", "position": 4}
        )
        assert run("history", "a")[0].items() >= {"position": 4, "saved": True}.items()
        assert run("export", "b", path, "--state-v-first")["bytes"] == path.stat().st_size
        assert run("check", path)[0].items() >= {"id": "b", "layout": "HVK", "position": 6}.items()
        assert run("import", path, "d")["position"] == run("import", path, "--replace")["position"]
        assert [contents(chat.open(id)) for id in "bcd"] == [
            contents(sequence),
            early,
            contents(sequence),
        ]
        assert run("stats")["saves"] >= 1

        define(client, "other")
        before = path.read_bytes()
        for words, status, cause in [
            (["import", path], 1, "exists"),
            (["import", path, "e", "--model", "other"], 1, 'model "chat", not "other"'),
            (["export", "absent", path], 1, 'no sequence "absent"'),
            (["export", "a", path, "--dtype", "int8"], 1, "int8"),
            (["rewind", "a", 3], 1, "no checkpoint at or before 3"),
            (["rewind", "a", "soon"], 1, '"soon"'),
            (["save", "absent", "b"], 1, "absent"),
            (["check", tmp_path / "absent"], 1, "No such file"),
            (["fork", "a"], 2, "needs ID NEW_ID"),
            (["fork", "a", "b", "c"], 2, '"c" too'),
        ]:
            result = cli(*words, client=client)
            assert (result.returncode, cause in result.stderr) == (status, True), result.stderr
        assert path.read_bytes() == before
        assert {entry["id"]: entry["saved"] for entry in run("ls")}["b"] == 6
