"""Whole checkpoints between an engine's tensors and the daemon: put, find and fetch."""

import ctypes
import mmap
import os
import signal
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import DEVICE, LAYER, assert_same, frozen, make_inputs, make_state, wait_until

import recurd

torch = pytest.importorskip("torch")
from pools import BLOCKS, CONVOLVED, Pools, assert_equal  # noqa: E402

TOKENS = list(range(100, 120))


@pytest.fixture
def model(client: recurd.Client, name: str) -> recurd.Model:
    return client.define(name, [CONVOLVED] * 2)


@pytest.mark.parametrize("state_type", ["float32", "float16", "bfloat16"])
def test_a_checkpoint_comes_back_bit_for_bit_in_other_slots_and_blocks(
    model: recurd.Model, device: str, state_type: str
) -> None:
    source, target, before = (
        Pools(model, device, seed, getattr(torch, state_type)) for seed in (0, 1, 1)
    )
    put = model.put(TOKENS, source.tensors, slots=[1, 3], blocks=[7, 2, 9, 0]).wait()
    assert (put.position, put.pages) == (20, 4)
    assert model.find([*TOKENS, 5]).wait().position == 20

    fetched = model.fetch(TOKENS, target.tensors, slots=2, blocks=[3, 1, 4, 5]).wait()
    assert (fetched.position, fetched.pages, fetched.bytes) == (20, 4, put.bytes)
    assert_equal(target.state_bits([2, 2]), source.state_bits([1, 3]))
    assert_equal(target.row_bits(0, 20, [3, 1, 4, 5]), source.row_bits(0, 20, [7, 2, 9, 0]))
    rest = [5, 0, 2, *range(6, BLOCKS)]
    assert_equal(target.row_bits(2, 99, rest), before.row_bits(2, 99, rest))
    assert_equal(target.state_bits([1, 3]), before.state_bits([1, 3]))


def test_a_sequence_goes_on_from_an_engines_checkpoint(client: recurd.Client, name: str) -> None:
    model, state = client.define(name, [LAYER]), make_state()
    model.put(TOKENS, model.tensors(states=[state[None]])).wait()
    found, twin = model.lookup(f"{name}/found", [*TOKENS, 1]), model.open(f"{name}/twin")
    twin.set_state(0, state)
    assert found.position == 20
    assert_same(found.advance(0, **make_inputs(3)), twin.advance(0, **make_inputs(3)))

    found.checkpoint(tokens=[*TOKENS, 1, 2, 3])
    turned = np.zeros((1, 4, 48, 32), np.float32)
    model.fetch([*TOKENS, 1, 2, 3], model.tensors(states=[turned], state_v_first=True)).wait()
    assert_same(turned[0], twin.get_state(0, state_v_first=True))


def test_windows_and_spare_bytes_are_a_sequences_own(model: recurd.Model) -> None:
    source = Pools(model)
    model.put(TOKENS, source.tensors, slots=1).wait()
    sequence = model.lookup(model.name, TOKENS)
    assert_same(sequence.get_window(1), source.windows[1][1])
    assert sequence.get_spare(1) == source.spares[1][1].numpy().tobytes()


def test_only_missing_pages_move(model: recurd.Model) -> None:
    source, target, before = Pools(model), Pools(model, seed=1), Pools(model, seed=1)
    longer = [*TOKENS, *range(10)]
    assert model.missing_pages(longer, source.tensors) == range(5)
    model.put(TOKENS, source.tensors).wait()
    assert model.missing_pages(longer, source.tensors) == range(3, 5)
    assert model.put(longer, source.tensors).wait().pages == 2
    assert model.put(longer, source.tensors).wait().bytes == 0

    fetch = model.fetch(longer, target.tensors, blocks=[-1, -1, 2, 3, 4], start=14)
    assert fetch.wait().pages == 3
    assert_equal(target.row_bits(14, 30), source.row_bits(14, 30))
    assert_equal(target.row_bits(0, 14), before.row_bits(0, 14))


def test_each_page_tensor_can_have_its_own_blocks(model: recurd.Model) -> None:
    source, target = Pools(model, page_tokens=4), Pools(model, seed=1, page_tokens=4)
    model.put(TOKENS, source.tensors, blocks=torch.tensor([[0, 1, 2, 3], [8, 6, 4, 2]])).wait()
    model.fetch(TOKENS, target.tensors).wait()
    want = [source.row_bits(0, 20)[0], source.row_bits(0, 20, [8, 6, 4, 2])[1]]
    assert_equal(target.row_bits(0, 20), want)


@pytest.mark.parametrize("daemon", ["same device", "cpu", "tcp"])
def test_more_pages_than_the_staging_holds_pass_through_it(device: str, daemon: str) -> None:
    options = {"listen": "tcp://127.0.0.1:0"} if daemon == "tcp" else {}
    where = DEVICE if daemon == "same device" else "cpu"
    with recurd.serve(device=where, device_memory="512M", host_memory="512M", **options) as client:
        model, tokens = client.define("big", [LAYER]), list(range(21 if options else 157))
        words = torch.arange(len(tokens) << 18, dtype=torch.int32, device=device)
        source = [torch.randn(1, 4, 32, 48, device=device), words.view(1, len(tokens), -1)]
        target = [torch.zeros_like(each) for each in source]
        for call, (state, pages) in ((model.put, source), (model.fetch, target)):
            call(tokens, model.tensors(states=[state], pages=[pages], page_tokens=5)).wait()
        assert_equal(target, source)


@pytest.mark.parametrize(
    "other",
    [
        {"tokens": TOKENS[:-1]},
        {"tokens": [*TOKENS, 0]},
        {"salt": "other"},
        {"context": []},
        {"context": [(2, 9, "other image")]},
        {"context": [(2, 8, "image")]},
        {"context": [(2, 9, "image"), (0, None, "adapter")]},
    ],
)
def test_a_fetch_under_another_key_is_a_miss(model: recurd.Model, other: dict[str, Any]) -> None:
    pools, key = Pools(model), {"tokens": TOKENS, "salt": "s", "context": [(2, 9, "image")]}
    model.put(**key, tensors=pools.tensors).wait()
    with pytest.raises(recurd.NotFoundError, match="has no checkpoint of these"):
        model.fetch(**key | other, tensors=pools.tensors).wait()
    later = key | {"context": [(20, 25, b"next image"), (2, 9, b"image")]}
    assert model.fetch(**later, tensors=pools.tensors).wait().position == 20


def test_pages_of_another_layout_are_a_miss(model: recurd.Model) -> None:
    pools = Pools(model)
    model.put(TOKENS, pools.tensors).wait()
    halves = model.tensors(pages=[pools.pages[0].view(torch.float16), pools.pages[1]])
    with pytest.raises(recurd.NotFoundError):
        model.fetch(TOKENS, halves).wait()


def test_ranks_are_found_at_a_position_that_all_have(client: recurd.Client, name: str) -> None:
    first, second = (client.define(f"{name}/{rank}", [CONVOLVED] * 2) for rank in range(2))
    tensors = Pools(first).tensors
    for model, length in ((first, 7), (first, 20), (second, 7), (second, 15)):
        model.put(TOKENS[:length], tensors).wait()
    assert first.find(TOKENS, others=[second]).wait().position == 7


def test_a_prompt_that_is_compared_off_the_loop_finds_its_longest_start(
    client: recurd.Client, name: str
) -> None:
    first, second = (client.define(f"{name}/{rank}", [LAYER]) for rank in range(2))
    prompt = np.arange(100_000, dtype=np.int32)
    for model, length in (first, 90_000), (first, 70_001), (second, 70_001):
        model.put(prompt[:length], model.tensors(states=[make_state()[None]])).wait()
    assert first.match(prompt) == 90_000
    assert first.find(prompt, others=[second]).wait().position == 70_001
    prompt[80_000] = 0
    assert first.lookup(name, prompt).position == 70_001


def test_host_memory_is_lent_only_to_read_and_is_let_go_with_its_daemon() -> None:
    def mappings() -> list[str]:
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if "recurd-host" in line and line not in others]

    others: list[str] = []
    others += mappings()
    with recurd.serve(device="cpu", device_memory="64M", host_memory="8M") as client:
        model, state = client.define("m", [LAYER]), make_state()[None]
        tensors = model.tensors(states=[state])
        model.put(TOKENS, tensors).wait()
        model.fetch(TOKENS, tensors).wait()
        (mapping,) = mappings()
        start = int(mapping.partition("-")[0], 16)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), 4096, mmap.PROT_WRITE) == -1
        assert client.daemon
        client.daemon.stop()
        wait_until(lambda: not mappings(), "the end of the mapping")


def test_a_held_hit_outlasts_eviction_until_it_is_released() -> None:
    with recurd.serve(device="cpu", device_memory="8M", host_memory="0") as client:
        model = client.define("held", [CONVOLVED] * 2)
        pools, salts = Pools(model, head_size=2048), (str(n) for n in range(10**6))

        def crowd() -> None:
            for _ in range(20):
                model.put(TOKENS, pools.tensors, salt=next(salts)).wait()

        model.put(TOKENS, pools.tensors).wait()
        hit = model.find(TOKENS, hold=True)
        assert hit.wait().position == 20
        crowd()
        with recurd.connect(client.url) as other:
            assert other.model("held").fetch(TOKENS, pools.tensors).wait().position == 20
        hit.release()
        wait_until(lambda: crowd() or model.match(TOKENS) == 0, "its eviction")


def test_a_snapshot_frees_the_slots_at_once(own_client: recurd.Client, device: str) -> None:
    model = own_client.define("snapshot", [CONVOLVED] * 2)
    source, target, before = (Pools(model, device, seed) for seed in (0, 1, 0))
    with frozen(own_client):
        put = model.put(TOKENS, source.tensors, slots=[2, 1], snapshot=True)
        for each in source.states + source.windows + source.spares:
            each.zero_()
        assert not put.done(0.01)
        assert not put.source_done()
    put.wait()
    model.fetch(TOKENS, target.tensors).wait()
    assert_equal(target.state_bits([0, 0]), before.state_bits([2, 1]))


def test_a_transfer_follows_the_work_on_its_stream(model: recurd.Model, gpu: str) -> None:
    source, target, want = (Pools(model, gpu, seed) for seed in (0, 1, 2))
    source.tensors.prepare()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        source.pages[0].copy_(want.pages[0])
        model.put(TOKENS, source.tensors).wait()
        torch.cuda._sleep(10**8)
        target.pages[0].zero_()
        model.fetch(TOKENS, target.tensors).wait()
    assert_equal(target.row_bits(0, 20)[:1], want.row_bits(0, 20)[:1])


def test_cancelling_frees_the_tensors_from_a_hung_daemon(own_client: recurd.Client) -> None:
    model = own_client.define("hung", [CONVOLVED] * 2)
    source, target, before = Pools(model), Pools(model, seed=1), Pools(model, seed=1)
    model.put(TOKENS, source.tensors).wait()
    with frozen(own_client):
        fetches = [model.fetch(TOKENS, target.tensors) for _ in range(2)]
        put = model.put(TOKENS, source.tensors, salt="cancelled")
        model.find(TOKENS, hold=True)  # and dropped
        assert not fetches[0].done(0.05)
        for each in (*fetches, put):
            each.cancel()
            assert each.source_done()
        assert fetches[1].done()
    for each in (*fetches, put):
        with pytest.raises(recurd.CancelledError):
            each.wait()
    assert_equal(target.row_bits(0, 20), before.row_bits(0, 20))
    assert model.match(TOKENS, salt="cancelled") == 0


def test_a_full_queue_refuses_more(own_client: recurd.Client) -> None:
    model, waiting = own_client.define("busy", [LAYER]), []
    with frozen(own_client), pytest.raises(recurd.BusyError, match="1024 transfers"):
        waiting.extend(model.find([1]) for _ in range(1100))


def test_transfers_go_on_after_a_time_out_and_after_a_restart(tmp_path: Path, device: str) -> None:
    options = {"device": "cpu", "device_memory": "64M", "state_dir": tmp_path / "state"}
    options["listen"] = f"ipc://{tmp_path}/s"
    with recurd.serve(**options) as first, recurd.connect(first.url) as client:
        model = client.define("restarted", [CONVOLVED] * 2)
        source, target = Pools(model, device), Pools(model, device, seed=1)
        source.tensors.prepare()
        with frozen(first), pytest.raises(recurd.OutcomeUnknownError):
            client.timeout = 0.05
            model.put(TOKENS, source.tensors).wait()
        client.timeout = 30
        model.put(TOKENS, source.tensors, durability="disk").wait()
        with frozen(first):
            caught = model.fetch(TOKENS, target.tensors)
            os.kill(first.daemon.pid, signal.SIGKILL)
        with pytest.raises((recurd.OutcomeUnknownError, recurd.UnavailableError)):
            caught.wait()
        first.daemon.stop()
        with recurd.serve(**options):
            assert model.fetch(TOKENS, target.tensors).wait().tier == "disk"
            assert model.put(TOKENS[:5], source.tensors).wait().pages == 1
    assert_equal(target.state_bits([0, 0]), source.state_bits([0, 0]))
    assert_equal(target.row_bits(0, 20), source.row_bits(0, 20))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"state_v_first": False}, r"state of layer 0: each slot of it is \[4, 48, 32\], but must"),
        ({"windows": None}, "the window of layer 0: it is missing"),
        ({"spares": [torch.zeros(1, 5)] * 2}, r"spare of layer 0: each slot of it is \[5\]"),
        ({"states": [torch.zeros(1, 4, 48, 32)]}, "states has 1 entries, but the model has 2"),
        ({"states": [torch.zeros(1, 4, 48, 32).int()] * 2}, r"states\[0\] is int32"),
        ({"pages": [torch.zeros(2, 4), torch.zeros(2, 5)]}, "page tensor 1 has 5 tokens in a"),
        ({"pages": [torch.zeros(2, 4), torch.zeros(2, 4, 3).byte()]}, "3 bytes for each token"),
        ({"pages": [torch.zeros(2)]}, "page tensor 0: it has 1 axes"),
        ({"pages": [torch.zeros(2, 4, device="meta")]}, "lie on cpu and meta"),
        ({"states": None, "windows": None, "spares": None}, "needs states, pages or both"),
    ],
)
def test_wrong_tensors_are_refused(model: recurd.Model, change: Any, cause: str) -> None:
    pools = Pools(model)
    right = {name: getattr(pools, name) for name in ("states", "windows", "spares")}
    with pytest.raises(recurd.InvalidError, match=cause):
        model.tensors(**right | {"state_v_first": True} | change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"slots": 4}, "there is no slot 4: the tensors of layer 0 have 4"),
        ({"slots": [0, -1]}, "there is no slot -1"),
        ({"slots": [0, 1, 2]}, "there are 3 slots"),
        ({"slots": []}, "slots is empty"),
        ({"slots": 2**32}, "does not fit 32 bits"),
        ({"blocks": [0, 1, 2]}, "20 tokens take 4 blocks of 6, but 3 are given"),
        ({"blocks": []}, "20 tokens take 4 blocks of 6, but 0 are given"),
        ({"blocks": [0, 1, 12, 3]}, "there is no block 12 for token 12"),
        ({"blocks": [[0, 1, 2, 3]] * 3}, "there are 3 lists of blocks"),
        ({"blocks": [0.5] * 4}, "must list integers"),
        ({"tokens": range(73)}, "there is no block 12 for token 72"),
        ({"tokens": []}, "need their tokens"),
        ({"context": [(3, 3, "x")]}, "from token 3 to 3, which is no range"),
        ({"context": [(0, 3, "")]}, "a value of 0 bytes"),
        ({"context": ["image"]}, "must be a tuple"),
        ({"tensors": [torch.zeros(1)]}, r"must be what Model.tensors\(\) returns"),
    ],
)
def test_a_wrong_selection_is_refused_at_once(model: recurd.Model, change: Any, cause: str) -> None:
    for call in (model.put, model.fetch):
        with pytest.raises(recurd.InvalidError, match=cause):
            call(**{"tokens": TOKENS, "tensors": Pools(model).tensors} | change)


def test_tensors_that_cannot_serve_the_call_are_refused(model: recurd.Model, name: str) -> None:
    pools, fixed = Pools(model), np.broadcast_to(np.zeros(1), (1, 20))
    with pytest.raises(recurd.InvalidError, match="a put needs a tensor set with states"):
        model.put(TOKENS, pools.only_pages)
    with pytest.raises(recurd.InvalidError, match="read-only"):
        model.fetch(TOKENS, model.tensors(pages=[fixed]))
    with pytest.raises(recurd.InvalidError, match="described for other layers"):
        model.client.define(f"{name}/other", [LAYER] * 2).put(TOKENS, pools.tensors)
