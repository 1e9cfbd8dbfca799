"""Models, sequences and advances on the default path."""

import gc
import pickle
import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import Any

import numpy as np
import pytest
from support import (
    LAYER,
    WIDE,
    assert_close,
    assert_same,
    finish,
    frozen,
    make_inputs,
    make_state,
    python,
    reference,
    rows,
    to_torch,
)

import recurd

Fresh = Callable[[], recurd.Sequence]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_chunks_continue_one_another(sequence: recurd.Sequence, dtype: str) -> None:
    inputs = {name: array.astype(dtype) for name, array in make_inputs(100).items()}
    pieces = [sequence.advance(1, **rows(inputs, *cut)) for cut in [(0, 70), (70, 71), (71, 100)]]
    want, state = reference(inputs)
    assert {(type(piece), piece.dtype.name) for piece in pieces} == {(np.ndarray, dtype)}
    assert_close(np.concatenate(pieces), want, dtype)
    assert_close(sequence.get_state(1), state, dtype)
    assert (sequence.positions, sequence.position) == ((0, 100, 0), 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_come_back_as_tensors(
    sequence: recurd.Sequence, torch: Any, device: str, dtype: str
) -> None:
    inputs = to_torch(make_inputs(70, WIDE), dtype, device)
    inputs["v"] = inputs["v"].transpose(0, 2).contiguous().transpose(0, 2)
    o = sequence.advance(2, **inputs)
    state = sequence.get_state(2, like=o)
    want_o, want_state = reference(inputs)
    assert (o.dtype, str(o.device)) == (getattr(torch, dtype), device)
    assert (state.dtype, str(state.device)) == (torch.float32, device)
    assert_close(o, want_o, dtype)
    assert_close(state, want_state, dtype)


def test_any_strides_will_do(sequence: recurd.Sequence) -> None:
    inputs = make_inputs(9)
    inputs["q"] = np.asfortranarray(inputs["q"])
    inputs["k"] = inputs["k"][::-1]
    inputs["v"] = np.concatenate([inputs["v"]] * 2, axis=1)[:, :4]
    inputs["g"] = np.broadcast_to(np.float32(-0.1), (9, 4))
    inputs["beta"] = np.frombuffer(b"\0" + inputs["beta"].tobytes(), "f4", offset=1).reshape(9, 4)
    assert_close(sequence.advance(0, **inputs), reference(inputs)[0])


class Foreign:
    """An array of some other library, which has nothing but DLPack."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __array_namespace__(self) -> Any:
        return Foreign

    @staticmethod
    def from_dlpack(array: Any) -> "Foreign":
        return Foreign(array)


def test_other_libraries_go_through_dlpack(sequence: recurd.Sequence) -> None:
    inputs = make_inputs(9)
    inputs["v"] = np.asfortranarray(inputs["v"])
    foreign: dict[str, Any] = {name: Foreign(array) for name, array in inputs.items()}
    o = sequence.advance(0, cu_seqlens=Foreign(np.array([0, 9])), **foreign)
    assert isinstance(o, Foreign)
    assert_close(o.array, reference(inputs)[0])


def test_dlpack_carries_bfloat16(sequence: recurd.Sequence, device: str) -> None:
    inputs = to_torch(make_inputs(9), "bfloat16", device)
    foreign: dict[str, Any] = {name: Foreign(array) for name, array in inputs.items()}
    assert_close(sequence.advance(0, **foreign).array, reference(inputs)[0], "bfloat16")


@pytest.mark.parametrize("lengths", [list, tuple, np.array, lambda x: np.array(x, np.int32)])
def test_a_batch_is_packed(model: recurd.Model, fresh: Fresh, lengths: Any) -> None:
    first, empty, last = fresh(), fresh(), fresh()
    inputs = make_inputs(80)
    cu_seqlens = lengths([0, 70, 70, 73, 80])
    o = model.advance(0, [first, empty, None, last], cu_seqlens=cu_seqlens, **inputs)
    assert_close(o[:70], reference(rows(inputs, 0, 70))[0])
    assert not o[70:73].any()
    assert_close(o[73:], reference(rows(inputs, 73, 80))[0])
    assert [each.positions[0] for each in (first, empty, last)] == [70, 0, 7]


def test_a_chunk_may_be_empty(sequence: recurd.Sequence) -> None:
    assert sequence.advance(0, **make_inputs(0)).shape == (0, 4, 48)


def test_options_and_parameters_are_keywords(client: recurd.Client, name: str) -> None:
    a_log, bias = np.linspace(-3, -1, 4, dtype="f4"), np.linspace(0, 1, 4, dtype="f4")
    model = client.define(name, [replace(LAYER, parameters={"A_log": a_log})])
    inputs = make_inputs(9)
    o = model.open(name).advance(
        0, **inputs, dt_bias=bias, A_log=None, use_gate_in_kernel=True, scale=np.float32(0.5)
    )
    inputs["g"] = -np.exp(a_log) * np.log1p(np.exp(inputs["g"].astype("f8") + bias))
    assert_close(o, reference(inputs, scale=0.5)[0])


def test_the_output_may_be_given(sequence: recurd.Sequence) -> None:
    inputs, out = make_inputs(5), np.empty((5, 4, 48), "f4")
    assert sequence.advance(0, out=out, **inputs) is out
    assert_close(out, reference(inputs)[0])


def test_states_go_in_and_out_in_either_layout(sequence: recurd.Sequence) -> None:
    state, inputs = make_state(), make_inputs(3)
    sequence.set_state(0, state.transpose(0, 2, 1), state_v_first=True, position=40)
    assert_same(sequence.get_state(0), state)
    assert_same(sequence.get_state(0, state_v_first=True), state.transpose(0, 2, 1))
    assert_close(sequence.advance(0, **inputs), reference(inputs, state)[0])
    assert sequence.positions[0] == 43


def test_another_client_resumes(client: recurd.Client, name: str) -> None:
    inputs, id = make_inputs(8), f"{name}/../naïve 話"
    client.define(name, [LAYER], revision="r1").open(id).advance(0, **rows(inputs, 0, 5))
    gc.collect()

    with recurd.connect(client.url) as other:
        model = other.model(name)
        assert (model.name, model.revision, model.layers) == (name, "r1", (LAYER,))
        assert [(each.id, each.position) for each in other.sequences(model)] == [(id, 5)]
        sequence = model.open(id, mode="existing")
        assert_close(sequence.advance(0, **rows(inputs, 5, 8)), reference(inputs)[0][5:])
        sequence.delete()
        other.undefine(name)
    with pytest.raises(recurd.NotFoundError, match=name):
        client.model(name)


def test_a_second_writer_makes_a_handle_stale(sequence: recurd.Sequence) -> None:
    other = sequence.model.open(sequence.id)
    other.advance(0, **make_inputs(2))
    with pytest.raises(recurd.StaleError):
        sequence.advance(0, **make_inputs(3))
    sequence.refresh()
    sequence.advance(0, **make_inputs(3))
    assert sequence.positions[0] == 5


def test_submitted_calls_run_in_order(sequence: recurd.Sequence) -> None:
    inputs = make_inputs(150)
    calls = [sequence.submit(0, **rows(inputs, t, t + 1)) for t in range(150)]
    outputs = [call.result() for call in reversed(calls)][::-1]
    assert_close(np.concatenate(outputs), reference(inputs)[0])
    assert calls[0].done()
    assert calls[0].result() is outputs[0]
    assert calls[0].kernel in ("cpu", "recurrent")


def test_a_dropped_call_that_fails_is_reported(sequence: recurd.Sequence) -> None:
    sequence.submit(0, **make_inputs(2) | {"g": np.full((2, 4), np.nan, "f4")})
    with pytest.warns(RuntimeWarning, match="nobody waited for"):
        sequence.refresh()
    sequence.advance(0, **make_inputs(3))
    assert sequence.positions[0] == 3


def test_many_advances_are_one_request(model: recurd.Model, sequence: recurd.Sequence) -> None:
    inputs = [make_inputs(6, layer, seed) for seed, layer in enumerate(model.layers)]
    advances = [recurd.Advance(model, i, [sequence], **each) for i, each in enumerate(inputs)]
    gc.collect()  # freeing another test's buffer would be a request too
    before = model.client.info().requests
    outputs = model.client.advance_many(advances)
    assert model.client.info().requests == before + 2
    for o, each in zip(outputs, inputs, strict=True):
        assert_close(o, reference(each)[0])
    with pytest.raises(recurd.InvalidError, match="serves once"):
        model.client.advance_many(advances)
    assert sequence.position == 6


def test_one_poisoned_sequence_spares_the_others(model: recurd.Model, fresh: Fresh) -> None:
    inputs = make_inputs(4)
    inputs["g"][:2] = 200
    with pytest.raises(recurd.PoisonedError) as raised:
        model.advance(0, [fresh(), fresh()], cu_seqlens=[0, 2, 4], **inputs)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.status, error.statuses) == ("poisoned", ("poisoned", "ok"))
    assert_close(error.output[2:], reference(rows(inputs, 2, 4))[0])


def test_threads_share_a_client(fresh: Fresh) -> None:
    def stream(seed: int) -> None:
        sequence, inputs = fresh(), make_inputs(30, seed=seed)
        outputs = [sequence.advance(0, **rows(inputs, t, t + 1)) for t in range(30)]
        assert_close(np.concatenate(outputs), reference(inputs)[0])

    with futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(stream, range(8)))


def test_a_waiting_call_releases_the_gil(own_client: recurd.Client) -> None:
    """Only this thread can thaw the daemon, and so end the other's wait inside librecurd."""
    started = threading.Event()

    def ping() -> None:
        started.set()
        own_client.ping()

    with futures.ThreadPoolExecutor(1) as pool:
        with frozen(own_client):
            pinging = pool.submit(ping)
            started.wait()
            with pytest.raises(futures.TimeoutError):
                pinging.result(timeout=0.1)
        pinging.result()


def test_a_call_that_timed_out_can_be_repeated(own_client: recurd.Client) -> None:
    sequence, inputs = own_client.define("m", [LAYER]).open("s"), make_inputs(3)
    own_client.timeout = 0.05
    with frozen(own_client), pytest.raises(recurd.OutcomeUnknownError, match="50 ms"):
        sequence.advance(0, **inputs)
    own_client.timeout = None
    assert_close(sequence.advance(0, **inputs), reference(inputs)[0])
    assert sequence.position == 3


def test_pytorch_is_not_imported(client: recurd.Client, name: str) -> None:
    code = """
        model = recurd.connect(sys.argv[1]).define(sys.argv[2], [support.LAYER])
        model.open(sys.argv[2]).advance(0, **support.make_inputs(2))
        print("torch" in sys.modules)
    """
    with python(code, client.url, name) as process:
        assert finish(process) == "False"
