"""Checkpoints, forks and rewinds, and what a checkpoint carries."""

import asyncio
import contextlib
import dataclasses

import numpy as np
import pytest
from chats import (
    LAYERS,
    assert_alike,
    contents,
    define,
    fed,
    feed,
    inputs,
    listed,
    serve,
    share,
    text,
)
from support import assert_close, assert_same

import recurd


@pytest.fixture
def chat(client, name):
    return define(client, name)


def test_a_branch_and_its_trunk_go_their_own_ways(chat, name):
    start, left, right = text(9), text(5, seed=1), text(7, seed=2)
    trunk = fed(chat, name, start)
    branch = trunk.fork(f"{name}/branch")
    assert contents(branch) == contents(trunk)
    feed(trunk, left)
    feed(branch, right)
    assert contents(trunk) == contents(fed(chat, f"{name}/left", start, left))
    trunk.delete()
    assert contents(branch) == contents(fed(chat, f"{name}/right", start, right))
    with pytest.raises(recurd.ConflictError, match="left"):
        branch.fork(f"{name}/left")


def test_200_forks_of_a_checkpoint_at_479_compute_nothing(client, chat, name):
    ids = text(500)
    trunk = fed(chat, name, ids[:479])
    then = contents(trunk)
    assert trunk.checkpoint() == 479
    expected = feed(trunk, ids[479:])
    before = client.info()
    branches = [trunk.fork(f"{name}/{i}", at=479) for i in range(200)]
    after = client.info()
    assert (after.tokens, after.launches) == (before.tokens, before.launches)
    assert after.slot_bytes == before.slot_bytes
    assert all(contents(branch) == then for branch in branches)
    assert_same(feed(branches[-1], ids[479:]), expected)
    with pytest.raises(recurd.NotFoundError, match="478"):
        trunk.fork(f"{name}/between", at=478)


def test_a_rewind_names_the_position_that_it_reached(chat, name):
    sequence, seen = chat.open(name), {}
    for seed in range(4):
        seen[sequence.position] = contents(sequence)
        feed(sequence, text(10, seed))
        sequence.checkpoint()
    other = chat.open(name)
    for asked, reached in [(35, 30), (30, 30), (29, 20), (10, 10), (9, 0)]:
        assert sequence.rewind(asked) == reached
        assert contents(sequence) == seen[reached]
        assert all(each.position <= reached for each in sequence.checkpoints())
    with pytest.raises(recurd.StaleError):
        feed(other, text(1))


@pytest.mark.parametrize("path", ["inline", "shared"])
def test_checkpoints_are_declared_inside_a_chunk(client, chat, name, path):
    ids, places = text(200), [1, 64, 77, 199, 200]
    sequence = chat.open(name)
    assert [sequence.checkpoint(at, tokens=ids[:at]) for at in places] == places
    plain = chat.open(f"{name}/plain")
    buffer = client.buffer(1 << 20)
    for layer, shape in enumerate(chat.layers):
        assert all(each.declared for each in sequence.checkpoints())
        given = inputs(layer, ids)
        expected = plain.advance(layer, **given)
        if path == "shared":
            given = share(buffer, given)
            given["out"] = buffer.take((200, shape.value_heads, shape.value_dim), "float32")
        assert_close(sequence.advance(layer, path=path, **given), expected)
    assert [(each.position, each.declared) for each in sequence.checkpoints()] == [
        (at, False) for at in places
    ]
    for at in places:
        assert_alike(sequence.fork(f"{name}/{at}", at=at), fed(chat, f"{name}/own{at}", ids[:at]))
    assert chat.match(ids[:100]) == 77


def test_a_sequence_whose_layers_disagree_is_not_whole(chat, name):
    sequence = chat.open(name)
    sequence.advance(0, **inputs(0, text(3)))
    for call in (sequence.checkpoint, sequence.export, lambda: sequence.fork(f"{name}/branch")):
        with pytest.raises(recurd.NotWholeError):
            call()
    assert [entry.id for entry in chat.client.sequences(chat)] == [name]
    sequence.advance(1, **inputs(1, text(3)))
    assert sequence.checkpoint() == 3
    assert listed(sequence).checkpoints == 1
    with pytest.raises(recurd.StorageError, match="state-dir"):
        sequence.save()


def test_a_rewind_heals_a_poisoned_sequence(chat, name):
    sequence = fed(chat, name, text(4))
    sequence.checkpoint()
    sound = contents(sequence)
    wild = inputs(1, text(2))
    with pytest.raises(recurd.PoisonedError):
        sequence.advance(1, **wild | {"k": wild["k"] * 1e30, "v": wild["v"] * 1e30})
    with pytest.raises(recurd.PoisonedError):
        sequence.checkpoint()
    assert sequence.rewind(100) == 4
    assert contents(sequence) == sound


def test_tokens_and_attachments_travel_with_their_checkpoint(chat, name, torch):
    ids = text(6)
    sequence = fed(chat, name, ids)
    kv = torch.randn(2, 6, 3, 4).bfloat16().transpose(1, 2)
    given = {"note": b"\0odd", "kv": kv, 'ké"y': np.arange(3), "none": np.zeros((0, 2), np.float16)}
    sequence.checkpoint(tokens=torch.tensor([ids]), attachments=given)
    exported = sequence.export()
    feed(sequence, text(2))
    sequence.checkpoint()
    assert (sequence.tokens(), sequence.attachments()) == (None, {})

    found = chat.lookup(f"{name}/found", [*ids, 1])
    moved = chat.import_state(f"{name}/moved", exported)
    assert sequence.export(at=6) == exported
    for heir in (sequence, sequence.fork(f"{name}/branch", at=6), found, moved):
        got = heir.attachments(6)
        assert heir.tokens(6) == ids
        assert got.keys() == given.keys()
        assert got["note"] == b"\0odd"
        assert torch.equal(got["kv"], kv)
        assert got['ké"y'].tolist() == [0, 1, 2]
        assert got["none"].shape == (0, 2)


@pytest.mark.parametrize("address", [None, "tcp://127.0.0.1:0"], ids=["ipc", "tcp"])
def test_an_attachment_may_be_far_larger_than_a_message(address):
    with serve(device="cpu", max_message_size="64K", listen=address) as client:
        sequence = fed(define(client), "chat", text(2))
        sequence.checkpoint()
        feed(sequence, text(1))
        given = {"kv": np.random.default_rng(0).random(600_001), "last": b"123"}
        given["misaligned"] = given["kv"][:5]
        sequence.checkpoint(2, attachments=given)
        got = sequence.attachments(2)
        assert got["misaligned"].flags.aligned
        assert_same(got["misaligned"], given["misaligned"])
        assert_same(got["kv"], given["kv"])
        assert got["last"] == b"123"
        assert sequence.checkpoints()[0].attachment_bytes == given["kv"].nbytes + 43


@pytest.mark.parametrize("memory", ["host", "device"])
@pytest.mark.parametrize("restarted", [False, True], ids=["from memory", "from disk"])
def test_attachments_can_go_straight_into_a_buffer(tmp_path, torch, memory, restarted):
    given = {
        "kv": torch.randn(2, 3_000_001).bfloat16(),
        "odd": torch.arange(3, dtype=torch.uint8),
        "misaligned": torch.randn(5).double(),
        "none": torch.zeros(0, 2),
    }
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(serve(tmp_path, device_memory="256M"))
        sequence = fed(define(client), "chat", text(2))
        (sequence.save if restarted else sequence.checkpoint)(attachments=given)
        if restarted:
            stack.close()
            client = stack.enter_context(serve(tmp_path, device_memory="256M"))
            sequence = define(client).open("chat")
        size = sequence.checkpoints()[0].attachment_bytes
        buffer = client.buffer(size, memory=memory)
        got = sequence.attachments_into(buffer)
        assert got.keys() == given.keys()
        assert all(torch.equal(got[key].cpu(), given[key]) for key in given)
        assert got["kv"].data_ptr() == buffer.take(1, torch.uint8, offset=0).data_ptr()

        for short in (size - 1, 1):
            with pytest.raises(recurd.InvalidError, match=f"the attachments have {size} bytes"):
                sequence.attachments_into(client.buffer(short, memory=memory))
        feed(sequence, text(1))
        sequence.checkpoint()
        assert sequence.attachments_into(buffer) == {}
        del got, buffer
        assert client.info().buffers == 0


def test_attachments_go_only_into_a_buffer_of_their_client(chat, name, own_client, torch):
    sequence = fed(chat, name, text(2))
    sequence.checkpoint(attachments={"note": b"x"})
    with pytest.raises(recurd.InvalidError, match="different clients"):
        sequence.attachments_into(own_client.buffer(64))
    with pytest.raises(recurd.Error, match="buffer is of type Tensor"):
        sequence.attachments_into(torch.zeros(64))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"tokens": [1, 2]}, "2 token ids"),
        ({"tokens": "abc"}, "tokens is of type str"),
        ({"tokens": [1.5, 2, 3]}, "integers"),
        ({"tokens": [1, 2, 2**40]}, "32 bits"),
        ({"at": -1}, "at is -1"),
        ({"at": 1}, "1"),
        ({"attachments": [b""]}, "a dict"),
        ({"attachments": {"": b"x"}}, "name"),
        ({"attachments": {"kv": "text"}}, "'kv' is of type str"),
        ({"attachments": {"kv": np.zeros(2, complex)}}, "complex"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_leaves_none(chat, name, keywords, cause):
    sequence = fed(chat, name, text(3))
    with pytest.raises(recurd.Error, match=cause):
        sequence.checkpoint(**keywords)
    assert sequence.checkpoints() == []


def test_the_window_and_the_spare_bytes_can_be_read_and_set(chat, name):
    ids = text(5)
    source, copy = fed(chat, name, ids), chat.open(f"{name}/copy")
    last = inputs(0, ids[-3:])
    assert_same(source.get_window(0), np.hstack([last[part].reshape(3, -1) for part in "qkv"]))
    assert source.get_spare(1) == inputs(1, ids)["spare"][-1].tobytes()
    for layer in range(2):
        copy.set_state(layer, source.get_state(layer), position=5)
    copy.set_window(0, source.get_window(0))
    copy.set_spare(1, source.get_spare(1))
    assert contents(copy) == contents(source)
    assert_same(feed(copy, [1]), feed(source, [1]))
    copy.set_spare(1, b"\xff" * 8)  # as floats these would be NaNs
    assert copy.get_spare(1) == b"\xff" * 8
    with pytest.raises(recurd.InvalidError, match="no convolution"):
        copy.get_window(1)


def test_a_bf16_state_is_set_read_and_exported_bit_for_bit(client, name):
    layer = dataclasses.replace(LAYERS[0], state_type="bfloat16")
    sequence = client.define(name, [layer]).open(name)
    state = np.arange(2 * 24 * 16, dtype=np.float32).reshape(2, 24, 16) % 255
    sequence.set_state(0, state * 1.001, state_v_first=True)
    assert_same(sequence.get_state(0), state.swapaxes(1, 2))
    moved = sequence.model.import_state(f"{name}/moved", sequence.export())
    assert_same(moved.get_state(0, state_v_first=True), state)
    with pytest.raises(recurd.NonFiniteError, match="bf16"):
        sequence.set_state(0, np.full((2, 16, 24), np.finfo(np.float32).max))
    assert not listed(sequence).poisoned


def test_setting_a_poisoned_layers_state_clears_its_window(chat, name):
    sequence, wild = chat.open(name), inputs(0, text(200))
    with pytest.raises(recurd.PoisonedError):
        sequence.advance(0, **wild | {"k": wild["k"] * 1000})
    sequence.set_window(0, np.ones((3, 80), np.float32))
    assert listed(sequence).poisoned
    sequence.set_state(0, np.zeros((2, 16, 24), np.float32), position=0)
    assert contents(sequence) == contents(chat.open(f"{name}/new"))


def test_a_holder_checkpoints_and_forks_under_its_lease(name):
    with serve(device="cpu") as client:
        chat, ids = define(client), text(2)
        sequence = chat.open(name)
        with chat.attach() as attachment, attachment.lease(sequence) as lease:
            for token in ids:
                for layer in range(2):
                    attachment.advance(layer, [lease.slot], **inputs(layer, [token]))
                assert sequence.checkpoint() == sequence.position > 0
            branch = sequence.fork("branch")
            for call in (chat.open(name).checkpoint, lambda: sequence.rewind(1)):
                with pytest.raises(recurd.LeasedError):
                    call()
        assert contents(branch) == contents(fed(chat, "plain", ids[:1], ids[1:]))
        assert sequence.rewind(1) == 1
        assert contents(sequence) == contents(fed(chat, "first", ids[:1]))


def test_the_same_calls_are_awaited(tmp_path):
    async def step(sequence, ids, **keywords):
        for layer in range(2):
            await sequence.advance(layer, **inputs(layer, ids), **keywords)

    async def run(client):
        chat, ids = await client.model("chat"), text(4)
        sequence = await chat.open("a")
        await step(sequence, ids, draft=True)
        await sequence.commit(3)
        assert await sequence.save(tokens=ids[:3], attachments={"x": b"1"}) == 3
        await step(sequence, ids)
        assert await sequence.checkpoint() == 7
        branch = await sequence.fork("b")
        assert await branch.rewind(5) == await chat.match(ids) == 3
        found = await chat.lookup("c", ids)
        assert (await found.tokens(), await found.attachments()) == (ids[:3], {"x": b"1"})
        await sequence.offload("disk")
        await sequence.prefetch(wait=True)
        moved = await chat.import_state("d", await sequence.export())
        assert contents(moved.sync) == contents(sequence.sync)
        assert [each.saved for each in await sequence.checkpoints()] == [True, False]
        assert (await client.stats())["restores"] > 0

    with serve(tmp_path, device="cpu") as client:
        define(client)
        asyncio.run(run(recurd.aio.Client(client)))
