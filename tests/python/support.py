"""Inputs, a float64 reference, and ways to run other processes."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import recurd

ROOT = Path(__file__).resolve().parents[2]
DEVICE = os.environ.get("RECURD_TEST_DEVICE") or "auto"
PATIENCE_S = 60

LAYER = recurd.Layer("gated_delta_rule", key_heads=2, value_heads=4, key_dim=32, value_dim=48)
WIDE = recurd.Layer("gated_delta_rule", key_heads=2, value_heads=4, key_dim=128, value_dim=128)
BOUNDS = {"float32": 1e-5, "float16": 0.005, "bfloat16": 0.008}

Tensors = dict[str, Any]


def make_inputs(tokens: int, layer: recurd.Layer = LAYER, seed: int = 0) -> Tensors:
    random = np.random.default_rng([seed, tokens])
    q, k = random.standard_normal((2, tokens, layer.key_heads, layer.key_dim))
    inputs = {
        "q": q / np.linalg.norm(q, axis=-1, keepdims=True),
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": random.standard_normal((tokens, layer.value_heads, layer.value_dim)),
        "g": -0.1 * random.random((tokens, layer.value_heads)),
        "beta": random.random((tokens, layer.value_heads)),
    }
    return {name: array.astype(np.float32) for name, array in inputs.items()}


def make_state(layer: recurd.Layer = LAYER, seed: int = 0) -> Any:
    shape = (layer.value_heads, layer.key_dim, layer.value_dim)
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def to_torch(inputs: Tensors, dtype: str, device: str) -> Tensors:
    """q, k and v take `dtype`. The gates stay float32, as models keep them."""
    torch = sys.modules["torch"]
    return {
        name: torch.from_numpy(array).to(device, getattr(torch, dtype) if name in "qkv" else None)
        for name, array in inputs.items()
    }


def rows(inputs: Tensors, start: int, end: int) -> Tensors:
    return {name: array[start:end] for name, array in inputs.items()}


def as_float64(array: Any) -> Any:
    if hasattr(array, "detach"):
        return array.detach().cpu().double().numpy()
    return np.array(array, np.float64)


def reference(inputs: Tensors, state: Any = None, scale: float | None = None) -> tuple[Any, Any]:
    """The gated delta rule, token by token. Returns the output and the final state."""
    q, k, v = (as_float64(inputs[name]) for name in "qkv")
    tokens, heads, value_dim = v.shape
    q, k = (np.repeat(each, heads // each.shape[1], axis=1) for each in (q, k))
    g = as_float64(inputs["g"]) if "g" in inputs else np.zeros((tokens, heads))
    beta = as_float64(inputs["beta"]) if "beta" in inputs else np.ones((tokens, heads))
    h = np.zeros((heads, k.shape[2], value_dim)) if state is None else as_float64(state)
    o = np.empty_like(v)
    for t in range(tokens):
        h *= np.exp(g[t])[:, None, None]
        surprise = beta[t][:, None, None] * (v[t][:, None] - k[t][:, None] @ h)
        h += k[t][:, :, None] * surprise
        o[t] = (q[t][:, None] @ h)[:, 0]
    return o * (k.shape[2] ** -0.5 if scale is None else scale), h


def assert_close(got: Any, want: Any, dtype: str = "float32", what: str = "the result") -> None:
    got, want = as_float64(got), as_float64(want)
    assert got.shape == want.shape, f"{what} has the shape {got.shape}, not {want.shape}"
    error, size = np.linalg.norm(got - want), np.linalg.norm(want)
    assert error <= BOUNDS[dtype] * size, f"{what} is off by {error:.3g} in {size:.3g}"


def assert_same(got: Any, want: Any) -> None:
    np.testing.assert_array_equal(as_float64(got), as_float64(want))


def wait_until(condition: Callable[[], object], what: str) -> None:
    """For what another process does without telling."""
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.005)


def process_state(pid: int) -> str:
    """The kernel's letter for it, with "Z" also for a process that has gone altogether."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


@contextlib.contextmanager
def frozen(client: recurd.Client) -> Iterator[None]:
    """Keeps a private daemon from answering."""
    assert client.daemon
    pid = client.daemon.pid
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: process_state(pid) == "T", "the daemon to freeze")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):  # killed meanwhile, and already reaped
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def python(code: str, *arguments: str) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `code` in a session of its own, with recurd and this module imported."""
    prelude = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import recurd, support\n"
    )
    with subprocess.Popen(
        [sys.executable, "-u", "-c", prelude + textwrap.dedent(code), *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_line(process: "subprocess.Popen[bytes]") -> str:
    assert process.stdout
    assert select.select([process.stdout], [], [], PATIENCE_S)[0], "the process printed nothing"
    return process.stdout.readline().decode().strip()


def finish(process: "subprocess.Popen[bytes]") -> str:
    output = process.communicate(timeout=PATIENCE_S)[0].decode()
    assert process.returncode == 0, output
    return output.strip()
