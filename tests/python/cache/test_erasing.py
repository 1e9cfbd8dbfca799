"""Deleting a sequence erases all that it stored, but for what it shared."""

import pytest
from chats import cli, kill, serve
from counting import add, layer, total

import recurd

SECRET = b"the number is 000-00-0000"


def start(folder):
    return serve(folder, device="cpu", device_memory="8M")


def holders(folder):
    return [path.name for path in folder.iterdir() if SECRET in path.read_bytes()]


def converse(model, id, call, token):
    sequence = model.open(id)
    for turn in range(1, 8):
        add(sequence, 3)
        getattr(sequence, call)(tokens=[token] * 3 * turn, attachments={"kv": SECRET * turn})
    return sequence


@pytest.mark.parametrize("before", ["nothing", "a rewind", "a stop", "a kill"])
@pytest.mark.parametrize("call", ["save", "checkpoint"])
def test_deleting_erases_tokens_and_attachments(tmp_path, call, before):
    client = start(tmp_path)
    sequence = converse(client.define("m", [layer()]), "chat", call, 5)
    if before == "a rewind":
        sequence.rewind(12)
    assert [sequence.model.match([5] * count) for count in (4, 21)] == [3, 21]
    if before == "a kill":
        sequence.save()
        kill(client)
    if before == "a stop":
        client.close()
    if before in ("a stop", "a kill"):
        client = start(tmp_path)
    with client:
        assert client.model("m").match([5] * 21) == 21
        client.delete("chat")
        assert (client.model("m").match([5] * 21), holders(tmp_path)) == (0, [])
        assert client.stats()["token_bytes"] == 0
    assert holders(tmp_path) == []


@pytest.mark.parametrize("way", ["at once", "later", "declared"])
def test_a_shared_prefix_outlives_its_sequence_also_across_restarts(tmp_path, way):
    with start(tmp_path) as client:
        sequence = client.define("m", [layer()]).open("chat")
        if way == "declared":
            sequence.checkpoint(3, tokens=[1, 2, 3], share=True)
        add(sequence, 3)
        sequence.save(tokens=[1, 2, 3], share=way == "at once")
        if way == "later":
            assert cli("save", "chat", "--share", client=client).returncode == 0
        add(sequence, 2)
        with pytest.raises(recurd.InvalidError, match="with tokens"):
            sequence.checkpoint(share=True)
        sequence.save(tokens=[1, 2, 3, 4, 5], attachments={"kv": SECRET})
    with start(tmp_path) as client:
        client.delete("chat")
    with start(tmp_path) as client:
        assert total(client.model("m").lookup("next", range(1, 7))) == (3, 3.0)
        assert holders(tmp_path) == []


@pytest.mark.parametrize("deleted", ["first", "second"])
def test_deleting_leaves_another_sequences_prefix_with_the_same_tokens(tmp_path, deleted):
    with start(tmp_path) as client:
        model = client.define("m", [layer()])
        for id in "first", "second":
            converse(model, id, "checkpoint", 5)
        client.delete(deleted)
        assert model.lookup("found", [5] * 22).attachments() == {"kv": SECRET * 7}
