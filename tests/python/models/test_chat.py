"""python -m recurd.chat, with its lines piped in."""

import io
import shutil
import sys

import pytest
from support import ROOT

pytest.importorskip("transformers")
pytest.importorskip("torch")

from small_models import TEMPLATE, greedy, make_folder, unchanged
from workers import Daemon

from recurd.chat import __main__ as program


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Runs the program, which starts its own daemon. Returns its replies and its notes."""

    def run(*lines, flags=("--state-dir", str(tmp_path / "states"), "--device-memory=64M")):
        settings = ["--device=cpu", "--temperature=0", "--max-new-tokens=12", *flags]
        monkeypatch.setattr(sys, "argv", ["chat", str(tmp_path / "model"), *settings])
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\r\n" for line in lines)))
        capsys.readouterr()
        program.chat(program.parse_arguments())
        captured = capsys.readouterr()
        return captured.out.splitlines(), captured.err

    return run


def test_replies_are_the_model_s_own(chat, tmp_path, client):
    tokenizer = make_folder(tmp_path / "model", "qwen3_5_text", TEMPLATE)
    replies, notes = chat("hello", "again", flags=["--url", client.url])
    history = ""
    for message, reply in zip(("hello", "again"), replies, strict=True):
        history += f"[u]{message}<end>[a]"
        ids = tokenizer(history, return_tensors="pt", add_special_tokens=False).input_ids
        made = greedy(unchanged("qwen3_5_text"), ids, 12, eos_token_id=2)[0, ids.shape[1] :]
        assert reply == tokenizer.decode(made, skip_special_tokens=True)
        history += tokenizer.decode(made).removesuffix("<end>") + "<end>"
    assert "tokens/s" in notes


@pytest.mark.parametrize(("family", "template"), [("qwen3_5_text", TEMPLATE), ("mamba2", None)])
def test_forks_and_undos_survive_a_restart(chat, tmp_path, family, template):
    make_folder(tmp_path / "model", family, template)
    want, _ = chat("/open whole", "one", "two", "three")
    assert len(set(want)) == 3

    replies, _ = chat("one", "/save", "wrong", "/undo", "/fork ../other", "two", "/nonsense")
    assert [replies[0], replies[2]] == want[:2]
    replies, notes = chat("two", "/open ../other", "three", "/undo", "/undo", "two", "/list")
    assert replies[:3] == [want[1], want[2], want[1]]
    assert [line.split("\t")[0] for line in replies[3:]] == ["../other", "default", "whole"]
    assert "default: 1 turns" in notes

    chat("/undo", "/undo", "/undo")
    assert chat("one")[0] == want[:1]


def test_a_reply_can_be_retried_and_a_message_edited(chat, tmp_path):
    make_folder(tmp_path / "model", "qwen3_5_text", TEMPLATE)
    want, _ = chat("/open whole", "one", "two", "three")
    replies, notes = chat("/retry", "first", "/edit one", "wrong", "/edit", "/edit two", "/retry")
    assert [replies[1], *replies[3:]] == [want[0], want[1], want[1]]
    assert "no message yet" in notes
    replies, notes = chat("three")
    assert replies == want[2:]
    assert "default: 2 turns" in notes


def test_every_turn_is_saved_at_once(chat, tmp_path):
    make_folder(tmp_path / "model", "qwen3_5_text", TEMPLATE)
    with Daemon() as daemon:
        chat("one", "two", flags=["--url", daemon.start().url])
        daemon.restart()
        assert "default: 2 turns" in chat(flags=["--url", daemon.url])[1]


def test_a_chat_that_release_0_1_saved_goes_on(chat, tmp_path):
    """Its one message was "one"."""
    make_folder(tmp_path / "model", "qwen3_5_text", TEMPLATE)
    shutil.copytree(ROOT / "tests/data/format-1/conversations", tmp_path / "states")
    replies, notes = chat("two", "/open whole", "one", "two")
    assert "default: 1 turns" in notes
    assert replies[0] == replies[2]
