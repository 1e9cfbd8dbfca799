"""Metrics, probes, logs, readiness notification, top and doctor."""

import json
import os
import re
import shutil
import socket
import threading
from pathlib import Path

import pytest
from operating import cli, eventually, running
from support import LAYER, PATIENCE_S, ROOT, make_inputs

import recurd


def samples(page: str) -> dict[str, float]:
    lines = (line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    return {name.removeprefix("recurd_"): float(value) for name, value in lines}


def test_the_metrics_count_what_happened() -> None:
    with running() as daemon, recurd.connect(daemon.url) as client:
        sequence = client.define("private-model", [LAYER]).open("private-id")
        sequence.advance(0, **make_inputs(100))
        for _ in range(3):
            sequence.advance(0, **make_inputs(1))
        with pytest.raises(recurd.NotFoundError):
            client.delete("absent")
        status, page = daemon.get("/metrics")
        over_the_socket = client.metrics()

    got = samples(page)
    assert status == 200
    assert "private" not in page
    assert {f"recurd_{name}" for name in got} == set(over_the_socket)
    assert got['requests_total{command="advance"}'] == 4
    assert got['errors_total{status="not_found"}'] == 1
    assert (got["tokens_total"], got["sequences"], got["connections"]) == (103, 1, 1)
    assert got['batch_tokens_sum{lane="prefill"}'] == 100
    assert got['batch_sequences_bucket{lane="step",le="1"}'] == 3
    assert got["device_used_bytes"] >= 4 * 32 * 48 * 4
    times = [
        f'{part}_duration_seconds_%s{{lane="step"}}' for part in ("queue", "kernel", "transfer")
    ]
    assert [got[name % "count"] for name in times] == [3, 3, 3]
    assert all(got[name % "sum"] > 0 for name in times)
    assert (
        sum(got[name % "sum"] for name in times) <= got['request_duration_seconds_sum{lane="step"}']
    )


def test_the_manual_lists_every_metric() -> None:
    with running() as daemon:
        families = re.findall(r"# TYPE recurd_(\w+)", daemon.get("/metrics")[1])
    manual = (ROOT / "docs/guides/monitoring.md").read_text()
    assert len(families) > 40
    assert [name for name in families if f"`{name}`" not in manual] == []


def test_a_stopping_daemon_is_alive_but_not_ready() -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
        name = f"recurd-test-{os.getpid()}"
        supervisor.bind(f"\0{name}")
        supervisor.settimeout(PATIENCE_S)
        with running(NOTIFY_SOCKET=f"@{name}") as daemon:
            assert supervisor.recv(64) == b"READY=1"
            assert supervisor.recv(64) == b"WATCHDOG=1"
            assert daemon.get("/healthz") == daemon.get("/readyz?verbose") == (200, "ok\n")
            assert daemon.get("/other")[0] == 404

            # The daemon lingers while a reply may still be on its way: here, one that is not read.
            client = recurd.connect(daemon.url)
            wide = recurd.Layer(
                "gated_delta_rule", key_heads=8, value_heads=8, key_dim=256, value_dim=256
            )
            client.define("m", [wide]).open("s")
            with socket.socket(socket.AF_UNIX) as stalled:
                stalled.connect(daemon.url.removeprefix("ipc://"))
                request = b"\x80\0\0\1\x83\xa7command\xa9get_state\xa2id\xa1s\xa5layer\0"
                frame = b"\1" + len(request).to_bytes(8, "big") + request
                stalled.sendall(b"\0SP\0\0\x30\0\0" + 3 * frame)
                eventually(
                    lambda: client.metrics()['recurd_requests_total{command="get_state"}'] == 3,
                    "reply",
                )
                daemon.process.terminate()
                while supervisor.recv(64) != b"STOPPING=1":
                    pass
                assert daemon.get("/readyz") == (503, "stopping\n")
                assert daemon.get("/healthz") == (200, "stopping\n")
            assert daemon.process.wait(PATIENCE_S) == 0


def test_a_slow_request_is_one_line_of_json_whatever_its_id() -> None:
    id = 'a"b\\c\n{"level":"error"}\x1b[2J é'
    with running("--log-format=JSON", "--slow-request=1ms") as daemon:
        sequence = recurd.connect(daemon.url).define("m", [LAYER]).open(id)
        sequence.advance(0, **make_inputs(8000))
        lines = [json.loads(line) for line in daemon.log().splitlines()]
    (slow,) = (line for line in lines if line.get("command") == "advance")
    assert slow["id"] == id.replace("\n", "?").replace("\x1b", "?")
    assert (slow["level"], slow["message"], slow["model"]) == ("warning", "slow request", "m")
    assert slow["total_ms"] >= max(1, slow["queue_ms"])
    assert all(re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", line["time"]) for line in lines)


def test_the_log_level_leaves_lesser_lines_out() -> None:
    with running("--log-level=warning", "--listen=tcp://127.0.0.1:0") as daemon:
        assert re.fullmatch(r"\S+Z recurd: warning: every user of this host .*\n", daemon.log())


def test_top_shows_the_steps_of_its_interval() -> None:
    with running() as daemon, recurd.connect(daemon.url) as client:
        sequence = client.define("m", [LAYER]).open("s")
        sequence.advance(0, **make_inputs(100))
        done = threading.Event()

        def decode() -> None:
            while not done.wait(0.002):
                sequence.advance(0, **make_inputs(1))

        thread = threading.Thread(target=decode)
        thread.start()
        try:
            frame = daemon.json("top")
        finally:
            done.set()
            thread.join()
        plain = cli("--url", daemon.url, "top", "--interval=0.01", "--count=2").stdout
    steps, prefills = frame["lanes"]
    assert steps["tokens_per_s"] == steps["requests_per_s"] > 0
    assert 0 < steps["p50_ms"] <= steps["p99_ms"]
    assert steps["batch"] == 1
    assert (prefills["tokens_per_s"], prefills["p99_ms"]) == (0, None)
    assert frame["tiers"][0]["used_bytes"] > 0
    assert plain.count("sequences\t1\n") == 2
    assert "\x1b" not in plain


def warnings_of(findings: list[dict[str, str]]) -> dict[str, str]:
    return {each["check"]: each["remedy"] for each in findings if each["status"] != "ok"}


def test_doctor_finds_nothing_wrong_with_a_sound_daemon(tmp_path: Path) -> None:
    with running("--state-dir", tmp_path, "--disk-space=64M", "--max-connections=100") as daemon:
        findings = daemon.json("doctor")
    assert {"socket", "driver", "mps", "disk", "connections"} <= {
        each["check"] for each in findings
    }
    assert warnings_of(findings) == {}


def test_doctor_warns_and_names_remedies_but_succeeds() -> None:
    few_files = ("sh", "-c", 'ulimit -n 300 && exec "$@"', "sh")
    with running("--max-sequences=1", before=few_files) as daemon:
        recurd.connect(daemon.url).define("m", [LAYER]).open("only")
        assert "--max-connections is lowered to 172" in daemon.log()
        remedies = warnings_of(daemon.json("doctor"))
    assert set(remedies) == {"disk", "descriptors", "sequences"}
    assert "--state-dir" in remedies["disk"]
    assert "ulimit" in remedies["descriptors"]


def test_doctor_fails_without_a_daemon() -> None:
    done = cli("--url", "/tmp/recurd-test-absent/socket", "--json", "doctor")
    assert done.returncode == 1
    assert "start recurd" in warnings_of(json.loads(done.stdout))["daemon"]


@pytest.mark.parametrize("mishap", ["removed", "replaced", "read-only"])
def test_a_daemon_that_cannot_save_is_alive_but_not_ready(tmp_path, mishap):
    folder = tmp_path / "state"
    # Without this capability, root is held to a folder's mode like any other user.
    as_user = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
    with running(f"--state-dir={folder}", before=as_user) as daemon:
        assert daemon.get("/readyz") == (200, "ok\n")
        if mishap == "read-only":
            folder.chmod(0o500)
        else:
            shutil.rmtree(folder)
        if mishap == "replaced":
            folder.mkdir()
        code, text = daemon.get("/readyz")
        assert (code, text.startswith("the state directory")) == (503, True)
        assert daemon.get("/healthz")[0] == 200
        if mishap == "read-only":
            folder.chmod(0o700)
            assert daemon.get("/readyz")[0] == 200
