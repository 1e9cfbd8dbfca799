"""The attached path: leases, and kernels that run in this process."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
from support import (
    LAYER,
    WIDE,
    assert_close,
    assert_same,
    finish,
    make_inputs,
    python,
    read_line,
    reference,
    rows,
    to_torch,
    wait_until,
)

import recurd

Fresh = Callable[[], recurd.Sequence]


@pytest.fixture
def attachment(model: recurd.Model) -> Iterator[recurd.Attachment]:
    with model.attach() as attachment:
        yield attachment


def test_decoding_continues_a_prefill_and_hands_it_back(own_client: recurd.Client) -> None:
    model = own_client.define("m", [LAYER])
    sequence, inputs = model.open("s"), make_inputs(20)
    outputs = [sequence.advance(0, **rows(inputs, 0, 10))]
    with model.attach() as attachment, attachment.lease(sequence) as lease:
        assert attachment.lease(sequence) is lease
        requests = own_client.info().requests
        for t in range(10, 15):
            outputs.append(attachment.advance(0, [lease.slot], **rows(inputs, t, t + 1)))
        assert own_client.info().requests == requests + 1
        with pytest.raises(recurd.LeasedError):
            sequence.get_state(0)
    assert sequence.position == 15
    outputs.append(sequence.advance(0, **rows(inputs, 15, 20)))
    assert_close(np.concatenate(outputs), reference(inputs)[0])

    lease.release()
    with pytest.raises(recurd.InvalidError, match="closed"):
        attachment.advance(0, [lease.slot], **make_inputs(1))


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_a_batch_of_strided_tensors_with_padding(
    torch: Any, attachment: recurd.Attachment, fresh: Fresh, index_type: str
) -> None:
    device, first, second = attachment.device, fresh(), fresh()
    inputs = to_torch(make_inputs(140, WIDE), "bfloat16", device)
    packed = torch.cat([inputs[name] for name in "qkv"], dim=1)
    inputs |= dict(zip("qkv", packed.split([2, 2, 4], 1), strict=True))
    inputs["g"] = inputs["g"].T.contiguous().T
    with attachment.lease(first) as one, attachment.lease(second) as other:
        slots, cu_seqlens = (
            torch.tensor(values, dtype=getattr(torch, index_type), device=device)
            for values in ([one.slot, -1, other.slot], [0, 1, 4, 140])
        )
        o = attachment.advance(2, slots, cu_seqlens=cu_seqlens, **inputs)
    assert (o.dtype, str(o.device)) == (torch.bfloat16, device)
    assert not o[1:4].any()
    for sequence, start, end in [(first, 0, 1), (second, 4, 140)]:
        want, state = reference(rows(inputs, start, end))
        assert_close(o[start:end], want, "bfloat16")
        assert_close(sequence.get_state(2), state, "bfloat16")
        assert sequence.positions[2] == end - start


def test_a_deterministic_model_is_bit_equal_on_all_paths(
    client: recurd.Client, name: str, torch: Any
) -> None:
    model = client.define(name, [WIDE], deterministic=True)
    assert client.model(name).deterministic
    inline, shared, attached = (model.open(f"{name}/{i}") for i in range(3))
    buffer = client.buffer(4 << 20, memory="device")
    inputs = to_torch(make_inputs(300, WIDE), "bfloat16", buffer.device)
    copies = {key: buffer.take(x.shape, x.dtype).copy_(x) for key, x in inputs.items()}

    want = inline.advance(0, **inputs)
    out = buffer.take(want.shape, want.dtype)
    assert_same(shared.advance(0, path="shared", out=out, **copies), want)
    with model.attach() as attachment:
        slots = [attachment.lease(attached).slot]
        assert_same(attachment.advance(0, slots, cu_seqlens=[0, 300], **inputs), want)
    assert_same(shared.get_state(0), inline.get_state(0))
    assert_same(attached.get_state(0), inline.get_state(0))


def test_host_tensors_are_refused_on_a_gpu(
    gpu: str, attachment: recurd.Attachment, sequence: recurd.Sequence
) -> None:
    with attachment.lease(sequence) as lease:
        with pytest.raises(recurd.InvalidError, match=f"q is on cpu, but the pool is on {gpu}"):
            attachment.advance(0, [lease.slot], **make_inputs(1))
        with pytest.raises(recurd.InvalidError, match="slots is on cpu"):
            attachment.advance(
                0, np.array([lease.slot]), **to_torch(make_inputs(1), "float16", gpu)
            )
    assert sequence.positions == (0, 0, 0)


def test_launches_and_releases_follow_the_current_stream(
    torch: Any, gpu: str, attachment: recurd.Attachment, sequence: recurd.Sequence
) -> None:
    inputs = to_torch(make_inputs(1, WIDE), "bfloat16", gpu)
    v = torch.zeros_like(inputs["v"])
    with torch.cuda.stream(torch.cuda.Stream()), attachment.lease(sequence) as lease:
        slots = torch.tensor([lease.slot], dtype=torch.int32, device=gpu)
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        v.copy_(inputs["v"])
        attachment.advance(2, slots, **inputs | {"v": v})
    assert_close(sequence.get_state(2), reference(inputs)[1], "bfloat16")


def test_a_decode_graph_is_replayed_with_other_slots(
    torch: Any, gpu: str, client: recurd.Client, name: str
) -> None:
    model = client.define(name, [WIDE] * 4)
    sequences = [model.open(f"{name}/{i}") for i in range(3)]
    inputs = to_torch(make_inputs(2, WIDE), "bfloat16", gpu)
    slots, graph = torch.full((2,), -1, device=gpu), torch.cuda.CUDAGraph()
    with model.attach() as attachment:
        gc.collect()
        with torch.cuda.graph(graph):
            outputs = [attachment.advance(layer, slots, **inputs) for layer in range(4)]
        a, b, c = (attachment.lease(each).slot for each in sequences)
        slots.copy_(torch.tensor([a, b]))
        for _ in range(1000):
            graph.replay()
        slots.copy_(torch.tensor([-1, c]))
        graph.replay()
    assert [each.position for each in client.sequences(model)] == [1000, 1000, 1]
    assert not outputs[3][0].any()
    assert_close(outputs[3][1:], reference(rows(inputs, 1, 2))[0], "bfloat16")


def test_a_prefill_graph_is_replayed_with_other_lengths(
    torch: Any, gpu: str, attachment: recurd.Attachment, fresh: Fresh
) -> None:
    inputs = to_torch(make_inputs(300, WIDE), "bfloat16", gpu)
    slots = torch.full((2,), -1, dtype=torch.int32, device=gpu)
    cu_seqlens, graph = torch.tensor([0, 150, 300], device=gpu), torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph):
        o = attachment.advance(2, slots, cu_seqlens=cu_seqlens, **inputs)
    for cut, end in [(1, 300), (200, 270)]:
        with attachment.lease(fresh()) as one, attachment.lease(fresh()) as other:
            slots.copy_(torch.tensor([one.slot, other.slot]))
            cu_seqlens.copy_(torch.tensor([0, cut, end]))
            graph.replay()
        assert_close(o[:cut], reference(rows(inputs, 0, cut))[0], "bfloat16")
        assert_close(o[cut:end], reference(rows(inputs, cut, end))[0], "bfloat16")
        assert other.sequence.positions[2] == end - cut


HOLDER = """
    model = recurd.connect(sys.argv[1]).model("m")
    attachment = model.attach()
    attachment.advance(0, [attachment.lease(model.open("s")).slot], **support.make_inputs(1))
    print("leased")
    sys.stdin.read()
"""


def test_a_program_that_ends_gives_its_leases_back(own_client: recurd.Client) -> None:
    model = own_client.define("m", [LAYER])
    with python(HOLDER, own_client.url) as process:
        assert finish(process) == "leased"
    assert_close(model.open("s").get_state(0), reference(make_inputs(1))[1])


def test_a_killed_holder_loses_its_sequences(own_client: recurd.Client) -> None:
    sequence = own_client.define("m", [LAYER]).open("s")
    with python(HOLDER, own_client.url) as process:
        assert read_line(process) == "leased"
        assert own_client.sequences()[0].leased
    wait_until(lambda: own_client.sequences()[0].lost, "the daemon to notice")
    with pytest.raises(recurd.LostError):
        sequence.model.open("s").advance(0, **make_inputs(1))


def test_a_long_prefill_is_convolved_whole(
    torch: Any, gpu: str, client: recurd.Client, name: str
) -> None:
    shape = {"key_heads": 4, "value_heads": 4, "key_dim": 128, "value_dim": 128}
    weight = torch.randn(3 * 4 * 128, 4)
    layer = recurd.Layer("simple_gla", **shape, conv_width=4, parameters={"conv_weight": weight})
    model = client.define(name, [layer])
    tokens = 32768
    q, k, v = torch.randn(3, tokens, 4, 128, device=gpu, dtype=torch.bfloat16)
    g = torch.full((tokens, 4), -0.1, device=gpu)

    with model.attach() as attachment:

        def run(step: int) -> Any:
            with attachment.lease(model.open(f"{name}/{step}")) as lease:
                inputs = {"q": q, "k": k, "v": v, "g": g}
                parts = [
                    attachment.advance(
                        0,
                        [lease.slot],
                        cu_seqlens=[0, step],
                        **{key: x[first : first + step] for key, x in inputs.items()},
                    )
                    for first in range(0, tokens, step)
                ]
            return torch.cat(parts).float()

        whole, in_pieces = run(tokens), run(4096)
    assert (whole - in_pieces).norm() < 0.008 * in_pieces.norm()
