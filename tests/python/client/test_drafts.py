"""Drafts and their commits, on every path."""

import itertools

import numpy as np
import pytest
from chats import assert_alike, contents, define, fed, feed, inputs, listed, serve, share, text
from support import assert_close, assert_same

import recurd

PROMPT, GUESS = text(7), text(16, seed=1)


@pytest.fixture(scope="module")
def host_client():
    """On the CPU, NumPy arrays serve every path."""
    with serve(device="cpu") as client:
        yield client


@pytest.fixture
def chat(host_client, name):
    return define(host_client, name)


def draft_and_commit(path, sequences, lengths, counts):
    """Returns each layer's output. The inputs are spoilt before the commit, as an engine's are."""
    chat = sequences[0].model
    ids = [token for length in lengths for token in GUESS[:length]]
    starts = [0, *itertools.accumulate(lengths)]
    buffer = chat.client.buffer(1 << 20, memory="device" if path == "device" else "host")
    outputs = []
    with chat.attach() as attachment:
        slots = [attachment.lease(each).slot for each in sequences if path == "attached"]
        for layer, shape in enumerate(chat.layers):
            given = share(buffer, inputs(layer, ids))
            out = buffer.take((len(ids), shape.value_heads, shape.value_dim), "float32")
            keywords = {"cu_seqlens": starts, "out": out, "draft": True, **given}
            if slots:
                attachment.advance(layer, slots, **keywords)
            else:
                way = "inline" if path == "inline" else "shared"
                chat.advance(layer, sequences, path=way, **keywords)
            outputs.append(out.copy())
            for array in given.values():
                array[...] = np.nan
        if slots:
            attachment.commit(counts)
        else:
            assert [each.drafted for each in sequences] == lengths
            assert {each.position for each in sequences} == {len(PROMPT)}
            chat.commit(sequences, counts)
    return outputs


@pytest.mark.parametrize("path", ["inline", "host", "device", "attached"])
def test_it_is_as_if_only_the_committed_tokens_had_been_sent(chat, name, path):
    lengths, counts = [4, 4, 4, 4, 4, 16, 0, 1], [0, 1, 2, 3, 4, 11, 0, 1]
    sequences = [fed(chat, f"{name}/{i}", PROMPT) for i in range(len(lengths))]
    outputs = draft_and_commit(path, sequences, lengths, counts)

    plain = fed(chat, name, PROMPT)
    for layer, output in enumerate(outputs):
        assert_close(output[20:36], plain.advance(layer, **inputs(layer, GUESS)))
    for i, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
        twin = fed(chat, f"{name}/twin{i}", PROMPT, *([GUESS[:count]] if count else []))
        assert sequence.drafted == 0
        assert contents(sequence) == contents(twin)
        assert_same(feed(sequence, [3]), feed(twin, [3]))


def test_a_draft_keeps_strided_rows_options_and_each_sequences_own_parameter(host_client, name):
    layer = recurd.Layer("rwkv6", key_heads=2, value_heads=2, key_dim=8, value_dim=8)
    model = host_client.define(name, [layer])
    buffer, random = host_client.buffer(1 << 16), np.random.default_rng(0)
    packed = share(buffer, {"all": random.standard_normal((6, 4, 2, 8), np.float32)})["all"]
    packed[:, 3] = -np.abs(packed[:, 3])
    given = dict(zip("rkvw", packed.swapaxes(0, 1), strict=True))
    u = random.standard_normal((2, 2, 8), np.float32)
    drafted = [model.open(f"{name}/{i}") for i in range(2)]
    out = buffer.take((6, 2, 8), "float32")
    model.advance(
        0, drafted, cu_seqlens=[0, 3, 6], path="shared", out=out, draft=True, u=u, scale=2, **given
    )
    model.commit(drafted, [3, 2])
    plain = model.open(name)
    expected = plain.advance(0, u=u[1], scale=2, **{key: rows[3:5] for key, rows in given.items()})
    assert_close(out[3:5], expected)
    assert_close(drafted[1].get_state(0), plain.get_state(0))


def test_a_pending_draft_holds_up_all_but_its_commit(chat, name):
    sequence = fed(chat, name, PROMPT)
    before = contents(sequence)
    feed(sequence, GUESS[:4], draft=True)
    assert contents(sequence) == before
    assert (listed(sequence).whole, listed(sequence).drafted, chat.open(name).drafted) == (
        False,
        4,
        4,
    )
    for call in (
        lambda: feed(sequence, [1]),
        lambda: feed(sequence, [1], draft=True),
        lambda: sequence.fork(f"{name}/branch"),
        sequence.checkpoint,
    ):
        with pytest.raises(recurd.NotWholeError, match="draft"):
            call()
    with chat.attach() as attachment, pytest.raises(recurd.NotWholeError, match="draft"):
        attachment.lease(sequence)
    with pytest.raises(recurd.InvalidError, match="4 drafted"):
        sequence.commit(5)
    sequence.commit(2)
    assert sequence.checkpoint() == len(PROMPT) + 2


def test_wrong_drafts_and_commits_change_nothing(chat, name):
    sequence, other = fed(chat, name, PROMPT), chat.open(f"{name}/other")
    with pytest.raises(recurd.Error, match="at most 16"):
        feed(sequence, text(17), draft=True)
    with pytest.raises(recurd.NotWholeError):
        chat.client.advance_many(
            recurd.Advance(chat, 0, [sequence], draft=draft, **inputs(0, [1])) for draft in (1, 0)
        )
    assert listed(sequence).drafted == 0
    feed(sequence, GUESS[:3], draft=True)
    with pytest.raises(recurd.InvalidError, match="no draft"):
        chat.commit([sequence, other], [1, 1])
    with pytest.raises(recurd.InvalidError, match="twice"):
        chat.commit([sequence, sequence], [1, 1])
    chat.commit([sequence, None, other], [3, 9, 0])
    assert contents(sequence) == contents(fed(chat, f"{name}/twin", PROMPT, GUESS[:3]))


def test_a_guess_that_overflows_harms_nothing_unless_it_is_kept(chat, name):
    sequence = fed(chat, name, PROMPT)
    wild = inputs(1, GUESS[:3])
    wild["k"][2] = wild["v"][2] = 1e30
    sequence.advance(0, draft=True, **inputs(0, GUESS[:3]))
    with pytest.raises(recurd.NonFiniteError):
        sequence.advance(1, draft=True, **wild)
    sequence.commit(2)
    assert contents(sequence) == contents(fed(chat, f"{name}/twin", PROMPT, GUESS[:2]))


def test_statistics_account_for_every_byte_of_12_drafted_tokens():
    with serve(device="cpu") as client:
        sequence = fed(define(client, heavy=True), "chat", PROMPT)
        before, slot_bytes = client.stats(), client.info().slot_bytes
        rows = sum(each.nbytes for layer in range(3) for each in inputs(layer, GUESS[:12]).values())
        for ending in (lambda: sequence.commit(5), lambda: sequence.rewind(0), sequence.delete):
            feed(sequence, GUESS[:12], draft=True)
            during = client.stats()
            assert rows <= during["draft_bytes"] <= rows + 3 * 256
            assert client.info().slot_bytes == slot_bytes
            assert during["host_used_bytes"] == before["host_used_bytes"]
            ending()
            assert client.stats()["draft_bytes"] == 0


@pytest.mark.parametrize("saved", [False, True])
def test_a_draft_outlasts_a_spill_and_a_clean_stop(tmp_path, saved):
    with serve(tmp_path) as client:
        sequence = fed(define(client), "chat", PROMPT)
        if saved:
            sequence.save()
        feed(sequence, GUESS[:6], draft=True)
        sequence.offload("disk")
    with serve(tmp_path) as client:
        chat = client.model("chat")
        sequence = chat.open("chat", mode="existing")
        assert (sequence.position, sequence.drafted) == (len(PROMPT), 6)
        sequence.commit(4)
        assert contents(sequence) == contents(fed(chat, "twin", PROMPT, GUESS[:4]))


def test_the_only_slot_keeps_nothing_of_huge_values_and_drafts():
    with serve(max_sequences=1) as client:
        chat = define(client)
        sequence = chat.open("first")
        fresh = feed(sequence, [9]), contents(sequence)
        for layer in range(2):
            given = inputs(layer, PROMPT)
            sequence.advance(layer, **given | {"v": given["v"] * 1e20})
        feed(sequence, GUESS, draft=True)
        sequence.delete()
        sequence = chat.open("second")
        assert_same(feed(sequence, [9]), fresh[0])
        assert contents(sequence) == fresh[1]


def test_an_attachments_draft_never_reaches_a_slots_next_holder(chat, name):
    first, second = fed(chat, name, PROMPT), fed(chat, f"{name}/second", PROMPT)
    with chat.attach() as attachment:
        with pytest.raises(recurd.InvalidError, match="no draft"):
            attachment.commit([1])
        with pytest.raises(recurd.InvalidError, match="at most 16"):
            attachment.advance(0, [-1], cu_seqlens=[0, 17], draft=True, **inputs(0, text(17)))
        with attachment.lease(first) as lease:
            attachment.advance(0, [lease.slot], draft=True, **inputs(0, [1]))
            with pytest.raises(recurd.NotWholeError):
                attachment.advance(0, [lease.slot], **inputs(0, [1]))
        with attachment.lease(first):
            attachment.commit([1])
    assert contents(first) == contents(second)


def test_one_graph_drafts_and_commits_with_counts_on_the_gpu(client, name, torch, gpu):
    chat = define(client, name)
    sequence, twin = fed(chat, name, PROMPT), fed(chat, f"{name}/twin", PROMPT)
    given = [
        {key: torch.from_numpy(rows).to(gpu) for key, rows in inputs(layer, GUESS[:4]).items()}
        for layer in range(2)
    ]
    with chat.attach() as attachment, attachment.lease(sequence) as lease:
        slots, starts, counts = (
            torch.tensor(values, dtype=torch.int32, device=gpu)
            for values in ([lease.slot], [0, 4], [0])
        )
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for layer in range(2):
                attachment.advance(layer, slots, cu_seqlens=starts, draft=True, **given[layer])
            attachment.commit(counts)
        for count in (3, 0, 4, 1):
            counts.fill_(count)
            graph.replay()
            if count:
                feed(twin, GUESS[:count])
    assert_alike(sequence, twin)
