"""A caller that dies, hangs up or asks for too much, or an unread log, harms no one else."""

import contextlib
import fcntl
import os
import select
import socket
import subprocess
import tempfile
import threading

import numpy as np
import pytest
from counting import add, layer, outcome, total
from operating import BIN
from support import PATIENCE_S, python, read_line, wait_until

import recurd


def ids(client):
    return sorted(each.id for each in client.sequences())


def test_a_killed_callers_temporary_sequences_go_and_its_others_stay(own_client):
    model = own_client.define("m", [layer()])
    model.open("ours", temporary=True)
    model.open("existing")
    worker = """
        model = recurd.connect(sys.argv[1]).model("m")
        held = [model.open(id, temporary=True) for id in ("opened", "leased", "existing")]
        held += [held[0].fork("forked", temporary=True), held[0].fork("kept")]
        held.append(model.lookup("looked up", [1, 2], temporary=True))
        attachment = model.attach()
        lease = attachment.lease(held[1]).__enter__()
        print("ready")
        input()
    """
    with python(worker, own_client.url) as process:
        assert read_line(process) == "ready"
        assert len(ids(own_client)) == 7
    wait_until(lambda: len(ids(own_client)) == 3, "the temporary sequences to go")
    assert ids(own_client) == ["existing", "kept", "ours"]


@contextlib.contextmanager
def cut_once(url, *, sent=None, received=None):
    """A relay that hangs up its first connection once so many bytes have passed, either way."""

    def relay(limits):
        with listener.accept()[0] as near, socket.socket(socket.AF_UNIX) as far:
            far.connect(url.removeprefix("ipc://"))
            left = dict(zip((near, far), limits, strict=True))
            while True:
                for source in select.select([near, far], [], [])[0]:
                    data = source.recv(1 << 16)
                    left[source] -= len(data)
                    if not data or left[source] < 0:
                        return
                    (far if source is near else near).sendall(data)

    def serve():
        for limits in ((sent or np.inf, received or np.inf), (np.inf, np.inf)):
            with contextlib.suppress(OSError):
                relay(limits)

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        with recurd.connect(f"{folder}/socket") as client:
            yield client


@pytest.mark.parametrize(("count", "answer"), [(100, "ok"), (2000, "already_applied")])
def test_an_advance_whose_reply_was_cut_off_is_not_applied_again(own_client, count, answer):
    own_client.define("m", [layer()])
    with cut_once(own_client.url, received=2000) as client:
        sequence = client.model("m").open("s")
        assert outcome(add, sequence, count) == "disconnected"
        assert outcome(add, sequence, count) == answer
        add(sequence)
        assert total(sequence) == (count + 1, count + 1)


@pytest.mark.parametrize("way", ["sent", "received"])
def test_a_transfer_that_was_cut_off_leaves_room_for_the_same_again(way):
    blob = {"kv": np.arange(3 << 18, dtype=np.int32)}
    with recurd.serve(device="cpu", device_memory="64M", host_buffer_memory="4M") as daemon:
        daemon.define("m", [layer()]).open("s").checkpoint(attachments=blob)
        with cut_once(daemon.url, **{way: 1 << 20}) as client:
            sequence = client.model("m").open("s")
            move = {
                "sent": lambda: sequence.checkpoint(attachments=blob),
                "received": sequence.attachments,
            }[way]
            assert outcome(move) in ("disconnected", "unavailable")
            wait_until(lambda: daemon.info().connections == 1, "the daemon to notice")
            move()
            np.testing.assert_array_equal(sequence.attachments()["kv"], blob["kv"])


def test_a_dead_callers_queued_requests_are_dropped(own_client):
    own_client.define("m", [layer(8, 128)])
    worker = """
        import os
        sequence = recurd.connect(sys.argv[1]).model("m").open("s")
        buffer = sequence.model.client.buffer(1 << 26)
        q, out = (buffer.take((1024, 8, 128), "float32") for _ in range(2))
        calls = [sequence.submit(0, q=q, k=q, v=q, out=out, path="shared") for _ in range(40)]
        calls[0].result()
        os._exit(0)
    """
    with python(worker, own_client.url) as process:
        assert process.wait(PATIENCE_S) == 0, process.stdout.read()
    wait_until(lambda: own_client.metrics()["recurd_open_requests"] == 1, "its requests to end")
    # The daemon may see either the connection or the buffer go first.
    metrics, causes = own_client.metrics(), ("disconnected", "not_found")
    assert sum(metrics[f'recurd_errors_total{{status="{cause}"}}'] for cause in causes) > 0
    sequence = own_client.model("m").open("s")
    assert 1024 <= sequence.position < 40 * 1024


def test_models_share_a_budget_of_host_memory():
    u = np.ones((1024, 256), np.float16)
    heavy = recurd.Layer(
        "rwkv6", key_heads=1024, value_heads=1024, key_dim=256, value_dim=1, parameters={"u": u}
    )
    with recurd.serve(device="cpu", device_memory="8M", host_buffer_memory="40M") as client:
        for name in ("a", "b", "b"):  # 15 MiB each, and the same one again takes nothing
            client.define(name, [heavy] * 10)
        with pytest.raises(
            recurd.FullError, match=r'"c" needs at least 15.* raise --host-buffer-memory'
        ):
            client.define("c", [heavy] * 10)
        client.undefine("a")
        client.define("c", [heavy] * 10)


def test_models_without_parameters_count_too():
    with recurd.serve(device="cpu", device_memory="8M", host_buffer_memory="1M") as client:
        answers = (outcome(client.define, f"m{number}", [layer()] * 1024) for number in range(100))
        assert next(answers) == "ok"
        assert "full" in answers


def test_a_log_that_nobody_reads_stops_nothing_and_says_what_it_dropped():
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, os.fdopen(reader, "rb", 0) as log:
        command = [BIN / "recurd", "--device=cpu", "--device-memory=8M", f"--listen={folder}/s"]
        with subprocess.Popen(command, stdout=writer, stderr=writer) as daemon:
            os.close(writer)
            try:
                wait_until(lambda: outcome(recurd.connect, f"{folder}/s") == "ok", "the daemon")
                with recurd.connect(f"{folder}/s") as client:
                    add(client.define("m", [layer()]).open("s"))
                assert not log.read(1 << 20).strip()
            finally:
                daemon.terminate()
            assert b"fell behind lines_dropped=" in log.readall()
        assert daemon.returncode == 0


def test_a_temporary_sequence_does_not_outlive_a_clean_stop(tmp_path):
    with recurd.serve(state_dir=tmp_path, device="cpu", device_memory="8M") as daemon:
        model = recurd.connect(daemon.url).define("m", [layer()])
        add(model.open("kept"))
        add(model.open("scratch", temporary=True))
    with recurd.serve(state_dir=tmp_path, device="cpu", device_memory="8M") as daemon:
        assert ids(daemon) == ["kept"]
