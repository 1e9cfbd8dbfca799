"""The shared path: tensors in buffers that the daemon allocates."""

import gc
from typing import Any

import numpy as np
import pytest
from support import WIDE, Tensors, assert_close, make_inputs, reference, rows, to_torch

import recurd


def copy_into(buffer: recurd.Buffer, inputs: Tensors) -> Tensors:
    shared = {name: buffer.take(array.shape, array.dtype) for name, array in inputs.items()}
    for name, array in shared.items():
        array[...] = inputs[name]
    return shared | {"out": buffer.take(inputs["v"].shape, inputs["v"].dtype)}


def test_numpy_arrays_in_a_host_buffer(client: recurd.Client, sequence: recurd.Sequence) -> None:
    inputs = make_inputs(100)
    shared = copy_into(client.buffer(1 << 20), inputs)
    first = sequence.submit(0, path="shared", **rows(shared, 0, 70))
    last = sequence.advance(0, path="shared", **rows(shared, 70, 100))
    assert np.shares_memory(first.result(), shared["out"])
    assert np.shares_memory(last, shared["out"])
    assert_close(shared["out"], reference(inputs)[0])


@pytest.mark.usefixtures("torch")
def test_all_layers_in_one_request_on_views_of_a_packed_projection(
    client: recurd.Client, name: str, torch: Any
) -> None:
    model = client.define(name, [WIDE] * 3)
    sequence, buffer = model.open(name), client.buffer(8 << 20, memory="device")
    inputs = to_torch(make_inputs(130, WIDE), "bfloat16", buffer.device)
    packed = buffer.take((130, 8, 128), torch.bfloat16)
    packed.copy_(torch.cat([inputs[name] for name in "qkv"], dim=1))
    shared = copy_into(buffer, inputs) | dict(zip("qkv", packed.split([2, 2, 4], 1), strict=True))
    outs = buffer.take((3, 130, 4, 128), torch.bfloat16)

    client.advance_many(
        recurd.Advance(model, layer, [sequence], path="shared", **shared | {"out": outs[layer]})
        for layer in range(3)
    )
    assert_close(outs, np.stack([reference(inputs)[0]] * 3), "bfloat16")
    assert sequence.position == 130


@pytest.mark.parametrize("side_stream", [False, True])
def test_the_daemon_waits_for_the_current_stream(
    client: recurd.Client, sequence: recurd.Sequence, torch: Any, gpu: str, side_stream: bool
) -> None:
    inputs = to_torch(make_inputs(70, WIDE), "bfloat16", gpu)
    shared = copy_into(client.buffer(4 << 20, memory="device"), inputs)
    shared["v"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        torch.cuda._sleep(100_000_000)
        shared["v"].copy_(inputs["v"])
        o = sequence.advance(2, path="shared", **shared)
    assert_close(o, reference(inputs)[0], "bfloat16")


def test_an_array_keeps_its_buffer(own_client: recurd.Client) -> None:
    array = own_client.buffer(4096).take(1024, np.float32)[512:]
    gc.collect()
    assert own_client.info().buffers == 1
    assert not array.any()
    del array
    assert own_client.info().buffers == 0


def test_a_tensor_keeps_its_buffer(client: recurd.Client, torch: Any) -> None:
    gc.collect()
    before = client.info().buffers
    tensor = client.buffer(4096, memory="device").take((2, 512), torch.float32)[1]
    gc.collect()
    assert client.info().buffers == before + 1
    assert tensor.add_(1).sum() == 512
    del tensor
    assert client.info().buffers == before


def test_a_buffer_can_be_read_after_the_daemon_has_gone(own_client: recurd.Client) -> None:
    array = own_client.buffer(4096).take(4, np.int32)
    array[:] = 7
    own_client.close()
    assert array.tolist() == [7] * 4


def test_arrays_are_placed_in_turn_or_where_asked(client: recurd.Client) -> None:
    buffer = client.buffer(1024)
    first, second = buffer.take(3, "f2"), buffer.take((2, 2), "f4")
    assert second.ctypes.data - first.ctypes.data == 256
    assert buffer.take(4, "f4", offset=256).ctypes.data == second.ctypes.data
    with pytest.raises(recurd.InvalidError, match="516 bytes from offset 512 do not fit"):
        buffer.take(129, "f4")
    with pytest.raises(recurd.InvalidError, match="multiple of 4"):
        buffer.take(1, "f4", offset=2)
    with pytest.raises(recurd.InvalidError, match="object"):
        buffer.take(1, object)
