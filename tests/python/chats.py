"""A small deterministic model that is fed token ids, with a convolution and spare bytes."""

import os
import signal
import subprocess

import numpy as np
from support import DEVICE, PATIENCE_S, assert_close

import recurd
from _recurd_programs import prefix

VOCABULARY = 64

_random = np.random.RandomState(5)  # its stream is frozen, as tests/data/format-1 needs


def _normal(*shape, scale=1.0):
    return (scale * _random.standard_normal(shape)).astype(np.float32)


LAYERS = [
    recurd.Layer(
        "gated_delta_rule",
        key_heads=1,
        value_heads=2,
        key_dim=16,
        value_dim=24,
        conv_width=4,
        parameters={"conv_weight": _normal(2 * 16 + 2 * 24, 4, scale=0.5)},
    ),
    recurd.Layer("gla", key_heads=2, value_heads=2, key_dim=16, value_dim=16, spare_bytes=8),
]
BALLAST = recurd.Layer("gated_delta_rule", key_heads=1, value_heads=16, key_dim=128, value_dim=128)
"""1 MiB of state."""


def _embeddings(layer):
    channel_gates = (layer.key_dim,) if layer.op == "gla" else ()
    table = {
        "q": _normal(VOCABULARY, layer.key_heads, layer.key_dim, scale=layer.key_dim**-0.5),
        "k": _normal(VOCABULARY, layer.key_heads, layer.key_dim, scale=layer.key_dim**-0.5 / 2),
        "v": _normal(VOCABULARY, layer.value_heads, layer.value_dim),
        "g": -np.abs(_normal(VOCABULARY, layer.value_heads, *channel_gates, scale=0.02)),
    }
    return table | ({"spare": _normal(VOCABULARY, 2)} if layer.spare_bytes else {})


_TABLES = [_embeddings(layer) for layer in (*LAYERS, BALLAST)]


def define(client, name="chat", *, heavy=False, revision="r1"):
    layers = [*LAYERS, BALLAST] if heavy else LAYERS
    return client.define(name, layers, revision=revision, deterministic=True)


def text(length, seed=0):
    """Token ids. A longer text of the same seed begins with the shorter one."""
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def inputs(layer, ids):
    return {name: rows[np.array(ids, int)] for name, rows in _TABLES[layer].items()}


def feed(sequence, ids, **keywords):
    """Every layer, in one request. Returns the outputs, side by side."""
    model = sequence.model
    outputs = model.client.advance_many(
        recurd.Advance(model, layer, [sequence], **inputs(layer, ids), **keywords)
        for layer in range(len(model.layers))
    )
    return np.concatenate([output.reshape(len(ids), -1) for output in outputs], axis=1)


def fed(model, id, *chunks):
    sequence = model.open(id, mode="new")
    for ids in chunks:
        feed(sequence, ids)
    return sequence


def share(buffer, arrays):
    shared = {name: buffer.take(array.shape, "float32") for name, array in arrays.items()}
    for name, array in arrays.items():
        shared[name][...] = array
    return shared


def _parts(sequence):
    states = [sequence.get_state(layer) for layer in range(len(sequence.model.layers))]
    return [*states, sequence.get_window(0), np.frombuffer(sequence.get_spare(1), np.float32)]


def contents(sequence):
    """All that a sequence holds, bit for bit."""
    return b"".join(part.tobytes() for part in _parts(sequence)), sequence.positions


def assert_alike(got, want):
    """For sequences that took the same tokens in other chunks."""
    assert got.positions == want.positions
    for ours, theirs in zip(_parts(got), _parts(want), strict=True):
        assert_close(ours, theirs)


def listed(sequence):
    client = sequence.model.client
    return next(entry for entry in client.sequences(sequence.model) if entry.id == sequence.id)


def serve(folder=None, **options):
    options = {"device": DEVICE, "device_memory": "64M", **options}
    return recurd.serve(timeout=PATIENCE_S, state_dir=folder, **options)


def kill(client):
    os.kill(client.daemon.pid, signal.SIGKILL)
    client.close()


def cli(*words, client=None):
    url = client.url if client else "ipc:///nonexistent/recurd.sock"
    command = [prefix() / "bin/recurd-cli", "--url", url, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
