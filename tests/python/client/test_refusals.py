"""On every path, a wrong argument raises recurd.Error with the cause and changes nothing."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import LAYER, Tensors, assert_close, assert_same, make_inputs, make_state, reference

import recurd

Change = Callable[[Tensors], Tensors]

# What to change in a good advance, and what the message must then say.
MISTAKES: dict[str, tuple[Change, str]] = {
    "heads": (lambda x: {"k": x["k"][:, :1]}, "k has 1 key heads, but the layer has 2"),
    "tokens": (lambda x: {"v": x["v"][:2]}, "v has 2 tokens, but q has 3"),
    "batch_axis": (lambda x: {"q": x["q"][None]}, "q has the shape|out is"),
    "no_axes": (lambda x: {"q": x["q"][0, 0, 0, ...]}, "q has 0 axes"),
    "five_axes": (lambda x: {"v": x["v"][None, None]}, "v has 5 axes"),
    "integers": (lambda x: {"v": np.ones((3, 4, 48), "i4")}, "v is int32"),
    "float64": (lambda x: {"g": np.zeros((3, 4))}, "g is float64"),
    "big_endian": (lambda x: {"g": np.zeros((3, 4), ">f4")}, "g is byte-swapped float32"),
    "mixed_types": (lambda x: {"k": x["k"].view("f2")[..., :32]}, "k is fp16|k has gaps"),
    "list": (lambda x: {"beta": [[1.0] * 4] * 3}, "beta is of type list"),
    "number": (lambda x: {"beta": 0.5}, "beta must be a tensor"),
    "no_q": (lambda x: {"q": None}, "needs q"),
    "no_v": (lambda x: {"v": None}, "v is None"),
    "layer_past_end": (lambda x: {"layer": 3}, "no layer 3"),
    "layer_negative": (lambda x: {"layer": -1}, "no layer -1"),
    "layer_wraps": (lambda x: {"layer": 2**64}, "layer is 18446744073709551616"),
    "layer_text": (lambda x: {"layer": "0"}, "layer is of type str"),
    "unknown_tensor": (lambda x: {"gate": x["g"]}, "gate"),
    "unknown_option": (lambda x: {"use_l2norm": True}, "use_l2norm"),
    "unknown_false": (lambda x: {"sketch": False}, "sketch"),
    "unknown_none": (lambda x: {"betta": None}, "betta"),
    "unknown_text": (lambda x: {"mode": "fast"}, "mode"),
    "flag_value": (lambda x: {"use_qk_l2norm_in_kernel": 2}, "true or false"),
    "scale": (lambda x: {"scale": float("nan")}, "scale is"),
    "gate_without_a_log": (lambda x: {"use_gate_in_kernel": True}, "A_log"),
    "kernel": (lambda x: {"kernel": "quick"}, "quick"),
    "lengths_count": (lambda x: {"cu_seqlens": [0, 1, 3]}, "cu_seqlens has 3 entries"),
    "lengths_past_end": (lambda x: {"cu_seqlens": [0, 4]}, "cu_seqlens"),
    "lengths_wrap": (lambda x: {"cu_seqlens": [0, 2**32 + 3]}, "cu_seqlens"),
    "lengths_type": (lambda x: {"cu_seqlens": np.array([0.0, 3.0])}, "cu_seqlens"),
    "out_shape": (lambda x: {"out": np.empty((2, 4, 48), "f4")}, "out is float32"),
    "out_strides": (lambda x: {"out": np.empty((3, 4, 48), "f4", "F")}, "contiguous"),
}


@pytest.fixture(scope="module")
def client() -> Iterator[recurd.Client]:
    """On the CPU, where NumPy arrays can take every path."""
    with recurd.serve(device="cpu", device_memory="256M") as client:
        yield client


@contextlib.contextmanager
def way(path: str, sequence: recurd.Sequence) -> Iterator[tuple[Callable[..., Any], Tensors]]:
    """A function that advances the sequence on a path, and good arguments for it."""
    inputs = make_inputs(3)
    if path == "inline":
        yield sequence.advance, {**inputs, "layer": 0}
    elif path == "shared":
        buffer = sequence.model.client.buffer(1 << 16)
        shared = {name: buffer.take(array.shape, "f4") for name, array in inputs.items()}
        for name, array in shared.items():
            array[:] = inputs[name]
        out = buffer.take((3, 4, 48), "f4")
        yield sequence.advance, {**shared, "layer": 0, "path": "shared", "out": out}
    else:
        with sequence.model.attach() as attachment, attachment.lease(sequence) as lease:
            steering = {"layer": 0, "slots": [lease.slot], "cu_seqlens": [0, 3]}
            yield attachment.advance, {**inputs, **steering}


def check_refusal(path: str, sequence: recurd.Sequence, change: Change, cause: str) -> None:
    state = make_state()
    sequence.set_state(0, state, position=7)
    with way(path, sequence) as (advance, good), pytest.raises(recurd.Error, match=cause):
        advance(**good | change(good))
    sequence.refresh()
    assert sequence.positions == (7, 0, 0)
    assert_same(sequence.get_state(0), state)
    with way(path, sequence) as (advance, good):
        assert_close(advance(**good), reference(make_inputs(3), state)[0])


PATHS = pytest.mark.parametrize("path", ["inline", "shared", "attached"])


@PATHS
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_advance(sequence: recurd.Sequence, path: str, mistake: str) -> None:
    check_refusal(path, sequence, *MISTAKES[mistake])


@PATHS
def test_a_tensor_on_another_device(sequence: recurd.Sequence, path: str, torch: Any) -> None:
    device = "cuda:0" if torch.cuda.is_available() else "meta"
    elsewhere = torch.zeros(3, 4, 48, device=device)
    check_refusal(path, sequence, lambda _: {"v": elsewhere}, f"v is on {device}, but q is on cpu")


@PATHS
def test_tensors_with_no_memory(sequence: recurd.Sequence, path: str, torch: Any) -> None:
    def to_meta(good: Tensors) -> Tensors:
        return {name: torch.empty(good[name].shape, device="meta") for name in make_inputs(3)}

    check_refusal(path, sequence, to_meta, "is on meta")


@PATHS
def test_a_tensor_that_needs_a_gradient(sequence: recurd.Sequence, path: str, torch: Any) -> None:
    g = torch.zeros(3, 4, requires_grad=True)
    check_refusal(path, sequence, lambda _: {"g": g}, "g requires a gradient")


def test_an_input_that_is_not_finite(sequence: recurd.Sequence) -> None:
    check_refusal("inline", sequence, lambda _: {"g": np.full((3, 4), np.inf, "f4")}, "g")


def test_private_memory_on_the_shared_path(sequence: recurd.Sequence) -> None:
    check_refusal("shared", sequence, lambda x: {"v": x["v"].copy()}, "v .*buffer")
    check_refusal("shared", sequence, lambda _: {"out": None}, "needs out")


Misuse = Callable[[Any, Any, Any], object]

# Each takes the client, the model and the sequence.
MISUSES: dict[str, tuple[Misuse, str]] = {
    "state_shape": (lambda c, m, s: s.set_state(0, make_state()[:, :, :32]), "48"),
    "state_type": (lambda c, m, s: s.set_state(0, make_state().astype("f8")), "state is float64"),
    "state_layer": (lambda c, m, s: s.get_state(3), "no layer 3"),
    "state_keyword": (lambda c, m, s: s.get_state(0, v_first=True), "v_first"),
    "state_flag": (lambda c, m, s: s.get_state(0, state_v_first="no"), "True or False"),
    "position": (lambda c, m, s: s.set_state(0, make_state(), position=-2), "position is -2"),
    "missing_q": (lambda c, m, s: s.advance(0), "needs q"),
    "path": (lambda c, m, s: s.advance(0, path="fast", **make_inputs(1)), "path is 'fast'"),
    "id_for_sequence": (lambda c, m, s: m.advance(0, [s.id], **make_inputs(1)), "Model.open"),
    "bare_sequence": (lambda c, m, s: m.advance(0, s, **make_inputs(1)), "list of sequences"),
    "no_sequences": (lambda c, m, s: m.advance(0, [], **make_inputs(1)), "at least one"),
    "no_lengths": (
        lambda c, m, s: m.advance(0, [s, None], **make_inputs(2)),
        "2 sequences need cu_seqlens",
    ),
    "pickle": (lambda c, m, s: pickle.dumps(s), "cannot be pickled"),
    "deep_copy": (lambda c, m, s: copy.deepcopy(m), "deep-copied"),
    "twice": (
        lambda c, m, s: m.advance(0, [s, s], cu_seqlens=[0, 1, 2], **make_inputs(2)),
        "twice",
    ),
    "other_model": (
        lambda c, m, s: c.define("other", [LAYER]).advance(0, [s], **make_inputs(1)),
        'not "other"',
    ),
    "id_with_nul": (lambda c, m, s: c.delete(s.id + "\0more"), "NUL"),
    "id_not_unicode": (lambda c, m, s: m.open("\udc80"), "Unicode"),
    "id_number": (lambda c, m, s: m.open(17), "id is of type int"),
    "id_taken": (lambda c, m, s: m.open(s.id, mode="new"), "exists"),
    "redefinition": (lambda c, m, s: c.define(m.name, [LAYER]), "test-"),
    "operator": (lambda c, m, s: c.define("x", [replace(LAYER, op="lstm")]), "lstm"),
    "heads_wrap": (lambda c, m, s: c.define("x", [replace(LAYER, key_heads=2**32 + 2)]), "heads"),
    "layer_keyword": (lambda c, m, s: recurd.Layer("gated_delta_rule", heads=2), "heads"),  # type: ignore[call-arg]
    "timeout": (lambda c, m, s: recurd.connect(c.url, timeout=-1), "timeout is -1"),
    "url": (lambda c, m, s: recurd.connect("http:///x"), "neither ipc"),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_another_wrong_call(sequence: recurd.Sequence, misuse: str) -> None:
    call, cause = MISUSES[misuse]
    state = make_state(seed=1)
    sequence.set_state(0, state)
    with pytest.raises(recurd.Error, match=cause):
        call(sequence.model.client, sequence.model, sequence)
    sequence.refresh()
    assert sequence.positions == (0, 0, 0)
    assert_same(sequence.get_state(0), state)


def test_no_daemon(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    with pytest.raises(recurd.UnavailableError, match=r"none\.sock"):
        recurd.connect(Path("none.sock"))
