"""Private daemons, and what becomes of handles on exit, fork and Ctrl-C."""

import gc
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import (
    LAYER,
    finish,
    frozen,
    make_inputs,
    process_state,
    python,
    read_line,
    wait_until,
)

import recurd

SERVE = """
        client = recurd.serve(device="cpu", device_memory="64M")
        print(client.daemon.pid, client.url)
"""


@pytest.fixture
def no_collector() -> Iterator[None]:
    """Dropping the last reference must be enough."""
    gc.disable()
    yield
    gc.enable()


def folder_of(url: str) -> Path:
    return Path(url.removeprefix("ipc://")).parent


def test_closing_stops_the_daemon() -> None:
    with recurd.serve(device="cpu", device_memory="64 MiB", max_sequences=7) as client:
        info = client.info()
        assert (info.device, info.budget_bytes, info.max_sequences) == ("cpu", 64 << 20, 7)
        assert info.version == recurd.__version__
        sequence = client.define("m", [LAYER]).open("s")
    assert client.daemon
    assert process_state(client.daemon.pid) == "Z"
    assert not folder_of(client.url).exists()
    client.close()
    with pytest.raises(recurd.Error, match="closed"):
        client.ping()
    with pytest.raises(recurd.Error, match=client.url):
        sequence.advance(0, **make_inputs(1))


@pytest.mark.usefixtures("no_collector")
def test_the_last_handle_keeps_the_daemon() -> None:
    client = recurd.serve(device="cpu", device_memory="64M")
    assert client.daemon
    pid, sequence = client.daemon.pid, client.define("m", [LAYER]).open("s")
    del client
    sequence.advance(0, **make_inputs(2))
    assert sequence.position == 2
    del sequence
    assert process_state(pid) == "Z"


def test_the_daemon_outlives_the_thread_that_started_it() -> None:
    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(recurd.serve, device="cpu", device_memory="64M").result()
    with client:
        client.define("m", [LAYER]).open("s").advance(0, **make_inputs(1))


@pytest.mark.parametrize(
    "ending", ["pass", "raise ValueError", "os._exit(0)", "os.killpg(0, 9)", "os.kill(0, 15)"]
)
def test_the_daemon_ends_with_its_owner(ending: str) -> None:
    with python(f"{SERVE}        import os; {ending}") as process:
        pid, url = read_line(process).split()
        process.wait()
    wait_until(lambda: process_state(int(pid)) == "Z", "the daemon to stop")
    wait_until(lambda: not folder_of(url).exists(), "its folder to go")


def test_a_frozen_daemon_is_stopped_too(own_client: recurd.Client) -> None:
    assert own_client.daemon
    os.kill(own_client.daemon.pid, signal.SIGSTOP)
    own_client.close()
    assert process_state(own_client.daemon.pid) == "Z"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory": "1G"}, "--memory"),
        ({"device_memory": "lots"}, "lots"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_a_daemon_that_cannot_start_says_why(
    options: dict[str, str], cause: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(recurd.Error, match=cause):
        recurd.serve(timeout=30, **options)
    assert not list(tmp_path.iterdir())


def test_a_killed_daemon_is_an_error(own_client: recurd.Client) -> None:
    assert own_client.daemon
    sequence = own_client.define("m", [LAYER]).open("s")
    with frozen(own_client):
        call = sequence.submit(0, **make_inputs(1))
        os.kill(own_client.daemon.pid, signal.SIGKILL)
    with pytest.raises(recurd.OutcomeUnknownError):
        call.result()
    with pytest.raises(recurd.UnavailableError):
        own_client.ping()


def test_ctrl_c_ends_a_wait_and_loses_nothing() -> None:
    code = f"""{SERVE}
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client.timeout = None
        sequence = client.define("m", [support.LAYER]).open("s")
        inputs = support.make_inputs(5)
        with support.frozen(client):
            try:
                call = sequence.submit(0, **support.rows(inputs, 0, 3))
                print("waiting")
                call.result()
            except KeyboardInterrupt:
                del call
        sequence.refresh()
        o = sequence.advance(0, **support.rows(inputs, 3, 5))
        support.assert_close(o, support.reference(inputs)[0][3:])
        print(sequence.position)
    """
    with python(code) as process:
        read_line(process)
        assert read_line(process) == "waiting"
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does, to the whole group
        assert finish(process) == "5"


def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone() -> None:
    code = f"""{SERVE}
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        model = client.define("m", [support.LAYER])
        sequence, leased, inputs = model.open("s"), model.open("l"), support.make_inputs(2)
        attachment, buffer = model.attach(), client.buffer(4096)
        lease = attachment.lease(leased)
        if os.fork() == 0:
            for call in (
                client.ping,
                lambda: sequence.advance(0, **inputs),
                lambda: sequence.position,
                lambda: attachment.advance(0, [lease.slot], cu_seqlens=[0, 2], **inputs),
                lambda: recurd.connect(client.url),
            ):
                try:
                    call()
                except recurd.ForkedError:
                    print("forked")
            client.close()
            sys.exit()
        print(os.wait()[1])
        sequence.advance(0, **inputs)
        lease.release()
        print(sequence.position, leased.position)
    """
    with python(code) as process:
        assert finish(process).splitlines()[1:] == ["forked"] * 5 + ["0", "2 0"]


def test_a_child_forked_before_any_use_can_connect(client: recurd.Client) -> None:
    code = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            recurd.connect(sys.argv[1]).ping()
            sys.exit()
        print(os.wait()[1])
    """
    with python(code, client.url) as process:
        assert finish(process) == "0"
