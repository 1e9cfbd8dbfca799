"""More sequences than the device holds, and prefixes among many prompts."""

import random

import pytest
from chats import contents, define, fed, feed, kill, listed, serve, text
from support import assert_same

import recurd

SMALL = {"device_memory": "8M"}  # a handful of heavy sequences


def converse(client, count):
    """Three rounds of a few tokens for each sequence, in a random order."""
    chat = define(client, heavy=True)
    sequences = [chat.open(f"chat-{i}") for i in range(count)]
    turns = [*range(count)] * 3
    random.Random(0).shuffle(turns)
    outputs = [feed(sequences[i], text(1 + n % 3, seed=n)) for n, i in enumerate(turns)]
    resident = sum(entry.tier == "device" for entry in client.sequences())
    return outputs, [hash(contents(each)) for each in sequences], resident


@pytest.fixture(scope="module")
def with_enough_slots():
    with serve(device_memory="256M") as client:
        outputs, states, resident = converse(client, 70)
        assert (resident, client.stats()["spills"]) == (70, 0)
        return outputs, states


@pytest.mark.parametrize(("host", "disk"), [("128M", False), ("16M", True), ("0", True)])
def test_ten_times_more_sequences_than_slots_give_the_same_bits(
    with_enough_slots, tmp_path, host, disk
):
    with serve(tmp_path if disk else None, host_memory=host, **SMALL) as client:
        outputs, states, resident = converse(client, 70)
        stats = client.stats()
        kill(client)
    assert 0 < resident <= 7
    assert states == with_enough_slots[1]
    for ours, theirs in zip(outputs, with_enough_slots[0], strict=True):
        assert_same(ours, theirs)
    for tier in ("device", "host", "disk"):
        assert stats[f"{tier}_used_bytes"] <= stats[f"{tier}_budget_bytes"]


def test_a_sequence_is_moved_down_prefetched_and_pinned(tmp_path):
    with serve(tmp_path, host_memory="16M", **SMALL) as client:
        chat = define(client, heavy=True)
        sequence = fed(chat, "moved", text(3))
        before = contents(sequence)
        for tier in ("host", "disk"):
            sequence.offload(tier)
            assert listed(sequence).tier == chat.open("moved").found_in == tier
            sequence.prefetch(wait=True)
            assert listed(sequence).tier == "device"
            assert contents(sequence) == before

        sequence.pin()
        others = [fed(chat, f"other-{i}", [i]) for i in range(12)]
        assert (listed(sequence).tier, listed(sequence).pinned) == ("device", True)
        sequence.unpin()
        for other in others:
            feed(other, [1])
        assert listed(sequence).tier != "device"
        with pytest.raises(recurd.NotFoundError, match="absent"):
            client.prefetch(["absent"])
        with pytest.raises(recurd.InvalidError, match="tape"):
            sequence.offload("tape")


def fill(chat):
    sequences = []
    with pytest.raises(recurd.FullError):
        for i in range(100):
            sequences.append(chat.open(f"chat-{i}"))
            feed(sequences[-1], text(2, seed=i))
    return sequences


def test_with_every_slot_leased_and_no_lower_tier_all_else_is_full():
    with serve(host_memory="0", **SMALL) as client:
        chat = define(client, heavy=True)
        sequences = fill(chat)
        before = [contents(each) for each in sequences]
        with chat.attach() as attachment:
            leases = [attachment.lease(each) for each in sequences]
            first = sequences[0]
            for call in (lambda: chat.open("more"), lambda: first.fork("more"), first.checkpoint):
                with pytest.raises(recurd.FullError):
                    call()
            leases[-1].release()
            feed(sequences[-1], [1])
        assert [contents(each) for each in sequences[:-1]] == before[:-1]
        for sequence in sequences:
            sequence.delete()
        assert (client.info().slot_bytes, client.sequences()) == (0, [])
        assert len(fill(chat)) == len(sequences)


def branching_prompts(count):
    """Each continues a part of an earlier one, from a tiny vocabulary, so near misses abound."""
    chance, prompts = random.Random(1), [()]
    while len(prompts) <= count:
        stem = chance.choice(prompts)
        stem = stem[: chance.randint(len(stem) // 2, len(stem))]
        prompt = stem + tuple(chance.choices(range(3), k=chance.randint(1, 6)))
        if prompt not in prompts:
            prompts.append(prompt)
    return prompts[1:]


def test_a_lookup_finds_the_longest_of_1000_branching_prompts_also_after_a_restart(tmp_path):
    prompts, chance, states = branching_prompts(1000), random.Random(2), {}
    questions = [
        prompt[: chance.randint(0, len(prompt) + 3)] + tuple(chance.choices(range(4), k=n % 4))
        for n, prompt in enumerate(prompts)
    ]

    def check(chat):
        for n, question in enumerate(questions):
            longest = max(at for at in range(len(question) + 1) if question[:at] in states)
            assert chat.match(question) == longest
            if n % 10 == 0:
                found = chat.lookup("found", question, replace=True)
                assert contents(found) == states[question[:longest]]

    with serve(tmp_path) as client:
        chat = define(client)
        states[()] = contents(chat.open("found"))
        for n, prompt in enumerate(prompts):
            sequence = fed(chat, f"prompt-{n}", prompt)
            sequence.checkpoint(tokens=prompt, share=True)
            states[prompt] = contents(sequence)
            if n % 2:
                sequence.delete()
        check(chat)
    with serve(tmp_path) as client:
        check(client.model("chat"))


def test_a_prefix_belongs_to_its_model_its_revision_and_its_salt():
    with serve(device="cpu") as client:
        chat, ids = define(client), text(8)
        fed(chat, "open", ids[:3]).checkpoint(tokens=ids[:3])
        fed(chat, "private", ids[:6]).checkpoint(tokens=ids[:6], salt="acme")
        assert [chat.match(ids, salt=salt) for salt in (None, "acme", "other")] == [3, 6, 0]
        assert define(client, "twin").match(ids) == 0
        assert chat.lookup("new", []).position == 0
        with pytest.raises(recurd.ConflictError, match="private"):
            chat.lookup("private", ids)
        for entry in client.sequences():
            client.delete(entry.id)
        client.undefine("chat")
        assert define(client, revision="r2").match(ids) == 0
