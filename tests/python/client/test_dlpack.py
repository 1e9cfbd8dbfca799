"""Arrays of other libraries: read-only ones, old producers, and those on another CUDA stream."""

import numpy as np
import pytest
from support import LAYER, assert_close, make_inputs, reference, to_torch

import recurd
from recurd import _arrays


class Foreign:
    """An array that has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class BeforeVersion1(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class OnStream(Foreign):
    """A tensor whose library works on a stream of its own, as CuPy and JAX do."""

    def __init__(self, array, torch, stream):
        self.array, self.torch, self.stream = array, torch, stream

    def __dlpack__(self, **options):
        if options.get("stream") is None:
            options["stream"] = -1  # no ordering, unless the consumer names its stream
        with self.torch.cuda.stream(self.stream):
            return self.array.__dlpack__(**options)


def read_only(array):
    array = array.view()
    array.flags.writeable = False
    return Foreign(array)


@pytest.mark.parametrize("wrap", [read_only, BeforeVersion1])
def test_inputs_may_be_read_only_or_from_an_old_producer(sequence, wrap):
    inputs = make_inputs(5)
    given = inputs | {"g": np.asfortranarray(inputs["g"])}  # which needs a copy
    o = sequence.advance(0, **{name: wrap(array) for name, array in given.items()})
    assert_close(o, reference(inputs)[0])


def test_a_read_only_output_is_refused(sequence):
    out = read_only(np.zeros((5, LAYER.value_heads, LAYER.value_dim), np.float32))
    with pytest.raises(recurd.InvalidError, match="out is read-only"):
        sequence.advance(0, **make_inputs(5), out=out)
    assert sequence.position == 0


@pytest.mark.parametrize(("current", "asked"), [(0, 1), (0x5000, 0x5000)])
def test_a_gpu_array_is_asked_for_on_the_current_stream(monkeypatch, current, asked):
    streams = []

    class OnGpu(Foreign):
        def __dlpack__(self, stream=None, **options):
            streams.append(stream)
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return 2, 0

    monkeypatch.setattr(_arrays, "current_stream", lambda device: current)
    assert _arrays.view("q", OnGpu(np.zeros(3, np.float32))).device == "cuda:0"
    assert streams == [asked]


def test_kernels_wait_for_an_array_s_own_stream(model, sequence, torch, gpu):
    inputs = to_torch(make_inputs(1), "float32", gpu)
    late, stream = torch.zeros_like(inputs["v"]), torch.cuda.Stream()
    with model.attach() as attachment, attachment.lease(sequence) as lease:
        slots = torch.tensor([lease.slot], dtype=torch.int32, device=gpu)
        attachment.advance(1, slots, **inputs)  # loading a kernel may wait for every stream
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
            late.copy_(inputs["v"])
        o = attachment.advance(0, slots, **inputs | {"v": OnStream(late, torch, stream)})
    assert_close(o, reference(inputs)[0])
