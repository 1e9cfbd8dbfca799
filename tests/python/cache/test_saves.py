"""Which saves and checkpoints stay within reach, and what the daemon saves by itself."""

import itertools

import pytest
from chats import kill, serve
from counting import add, layer, total
from support import wait_until


def start(folder, **options):
    return serve(folder, device="cpu", device_memory="8M", **options)


def saved_at(client):
    return {entry.id: entry.saved for entry in client.sequences()}


def test_what_has_come_to_rest_survives_a_kill(tmp_path):
    wanted = {
        "plain": 7,
        "parent": 5,
        "fork": 5,
        "imported": 5,
        "found": 5,
        "uneven": 0,
        "leased": 2,
    }
    with start(tmp_path) as client:
        model = client.define("m", [layer(), layer()])
        plain, parent, uneven, leased = map(model.open, ["plain", "parent", "uneven", "leased"])
        add(plain, 7)
        add(parent, 5)
        parent.save(tokens=range(5))
        parent.fork("fork")
        model.import_state("imported", parent.export())
        model.lookup("found", range(6))
        uneven.set_state(0, plain.get_state(0), position=7)
        add(leased, 2)
        with model.attach() as attachment, attachment.lease(leased):
            leased.checkpoint()
            wait_until(lambda: saved_at(client) == wanted, "the automatic saves")
        kill(client)
    with start(tmp_path) as client:
        model = client.model("m")
        assert {id: total(model.open(id), 1) for id in wanted} == {
            id: (position, position) for id, position in wanted.items()
        }
        assert total(model.open("uneven"), 0) == (7, 7.0)


def test_an_automatic_save_masks_nothing_and_follows_a_rewind_at_once(tmp_path):
    with start(tmp_path) as client:
        sequence = client.define("m", [layer()]).open("chat")
        add(sequence, 3)
        sequence.checkpoint(attachments={"kv": b"keys"})
        add(sequence, 4)
        wait_until(lambda: saved_at(client) == {"chat": 7}, "the automatic save")
        add(sequence, 2)
        assert [each.position for each in sequence.checkpoints()] == [3]
        assert sequence.attachments() == {"kv": b"keys"}
        assert sequence.rewind(8) == 3
        wait_until(lambda: saved_at(client) == {"chat": 3}, "the save after the rewind")


@pytest.mark.parametrize("at", [10, 20], ids=["a checkpoint", "a save"])
def test_saves_are_pushed_out_in_the_order_in_which_they_were_made(tmp_path, at):
    with start(tmp_path, keep_saves=3) as client:
        sequence = client.define("m", [layer()]).open("chat")
        for call in (sequence.checkpoint, sequence.save, sequence.save, sequence.save):
            add(sequence, 10)
            call()
        assert sequence.save(at) == at
        kill(client)
    with start(tmp_path, keep_saves=3) as client:
        sequence = client.model("m").open("chat")
        for _ in range(2):
            add(sequence, 10)
            sequence.save()
        assert [each.position for each in sequence.checkpoints() if each.saved] == [at, 50, 60]


@pytest.mark.parametrize(
    ("between", "then"),
    [
        *itertools.product(["a rejected draft", "a lease"], ["stop", "fork", "save"]),
        ("the same state", "stop"),
    ],
)
def test_a_save_is_not_masked_by_a_later_copy_at_its_position(tmp_path, between, then):
    with start(tmp_path) as client:
        sequence = client.define("m", [layer()]).open("chat")
        add(sequence, 3)
        cargo = {"tokens": [1, 2, 3], "attachments": {"kv": b"keys"}}
        if between == "a lease":
            with sequence.model.attach() as attachment, attachment.lease(sequence):
                sequence.save(**cargo)
        else:
            sequence.save(**cargo)
        if between == "a rejected draft":
            add(sequence, 2, draft=True)
            sequence.commit(0)
        if between == "the same state":
            sequence.set_state(0, sequence.get_state(0))
        if then == "fork":
            sequence.fork("branch")
        if then == "save":
            sequence.save()
    with start(tmp_path) as client:
        sequence = client.model("m").open("chat")
        assert (sequence.tokens(3), sequence.attachments()) == ([1, 2, 3], {"kv": b"keys"})


def test_a_stop_keeps_the_checkpoints_that_a_branch_inherited(tmp_path):
    with start(tmp_path) as client:
        parent = client.define("m", [layer()]).open("parent")
        add(parent, 10)
        parent.checkpoint()
        add(parent, 10)
        add(parent.fork("branch"), 5)
        parent.delete()
    with start(tmp_path) as client:
        branch = client.model("m").open("branch")
        for position in 20, 10:
            assert (branch.rewind(position), total(branch)) == (position, (position, position))


def test_a_branch_outlives_the_parent_whose_file_it_links_to(tmp_path):
    with start(tmp_path) as client:
        parent = client.define("m", [layer(1, 128)]).open("parent")
        add(parent, 5)
        parent.save()
        parent.fork("branch")
    with start(tmp_path) as client:
        client.delete("parent")
        kill(client)
    with start(tmp_path) as client:
        assert saved_at(client) == {"branch": 5}
        assert total(client.model("m").open("branch")) == (5, 5.0)
        client.delete("branch")
        assert not list(tmp_path.glob("*.safetensors"))
