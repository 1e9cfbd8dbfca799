"""The files under deploy/, each put to the tool that it is for."""

import json
import re
import shutil
import subprocess
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from operating import BIN, eventually, fetch, running, tool
from support import LAYER, ROOT, make_inputs

import recurd

DEPLOY = ROOT / "deploy"
MONITORING = DEPLOY / "monitoring"


def run(*command: object, **keywords: Any) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **keywords
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return str(done.stdout + done.stderr)


def test_promtool_accepts_the_metrics_and_the_rules() -> None:
    with running() as daemon:
        assert run(tool("promtool"), "check", "metrics", input=daemon.get("/metrics")[1]) == ""
    assert "rules found" in run(tool("promtool"), "check", "config", MONITORING / "prometheus.yml")
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", MONITORING / "alerts_test.yml")


def panel_queries() -> Iterator[str]:
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", []):
            yield target["expr"].replace("$instance", ".*").replace("$__rate_interval", "5m")


def test_the_dashboard_and_the_alerts_name_only_real_metrics() -> None:
    with running() as daemon:
        real = set(re.findall(r"^recurd_\w+", daemon.get("/metrics")[1], re.MULTILINE))
    text = "".join(path.read_text() for path in MONITORING.iterdir())
    named = set(re.findall(r"recurd_\w+", text))
    assert len(named) > 30
    assert named <= real


def test_prometheus_scrapes_the_daemon_and_fills_every_panel(tmp_path: Path) -> None:
    program = tool("prometheus")
    with running("--state-dir", tmp_path / "state", "--host-memory=16M") as daemon:
        shutil.copy(MONITORING / "alerts.yml", tmp_path)
        config = (MONITORING / "prometheus.yml").read_text()
        config = config.replace("7412", str(daemon.port)).replace("15s", "200ms")
        (tmp_path / "prometheus.yml").write_text(config)
        client = recurd.connect(daemon.url)
        sequence = client.define("m", [LAYER]).open("s")
        log = tmp_path / "log"
        with log.open("w") as out:
            server = subprocess.Popen(
                [
                    program,
                    "--config.file=prometheus.yml",
                    "--storage.tsdb.path=data",
                    "--web.listen-address=127.0.0.1:0",
                ],
                cwd=tmp_path,
                stderr=out,
            )
        with server:
            try:
                listening = r'Listening on" .*address=127.0.0.1:([1-9]\d*)'
                port = int(eventually(lambda: re.findall(listening, log.read_text()), "port")[0])
                eventually(lambda: fetch(port, "/-/ready")[0] == 200, "Prometheus")

                def ask(query: str) -> list[float]:
                    sequence.advance(0, **make_inputs(1))
                    sequence.advance(0, **make_inputs(20))
                    with pytest.raises(recurd.NotFoundError):
                        client.delete("absent")
                    status, body = fetch(port, f"/api/v1/query?query={urllib.parse.quote(query)}")
                    assert status == 200, body
                    return [float(each["value"][1]) for each in json.loads(body)["data"]["result"]]

                eventually(lambda: ask('rate(recurd_tokens_total{job="recurd"}[5m]) > 0'), "rate")
                assert ask("recurd_sequences") == [1]
                assert [query for query in panel_queries() if not ask(query)] == []
            finally:
                server.terminate()


def test_systemd_accepts_the_units(tmp_path: Path) -> None:
    analyze = tool("systemd-analyze")
    unit = (DEPLOY / "systemd/recurd.service").read_text().replace("/opt/recurd/bin", str(BIN))
    (tmp_path / "recurd.service").write_text(unit)
    (tmp_path / "recurd.service.d").mkdir()
    shutil.copy(DEPLOY / "mps/mps.conf", tmp_path / "recurd.service.d")
    shutil.copy(DEPLOY / "mps/nvidia-mps.service", tmp_path)
    complaints = run(analyze, "verify", *tmp_path.glob("*.service"))
    assert [line for line in complaints.splitlines() if re.search("recurd|mps", line)] == []


def test_the_daemon_accepts_the_options_of_every_deployment() -> None:
    printed = run(BIN / "recurd", "--config", DEPLOY / "systemd/recurd.conf", "--print-config")
    assert printed.count("from the file") == 5
    files = ("Dockerfile", "kubernetes/sidecar.yaml", "compose.yaml")
    text = "".join((DEPLOY / name).read_text() for name in files)
    variables = dict(re.findall(r'(RECURD_\w+)(?:=|: |, value: "?)([^\s"]+)', text))
    printed = run(BIN / "recurd", "--print-config", env=variables)
    others = {"RECURD_URL", "RECURD_CUDA", "RECURD_TESTS"}
    assert set(re.findall(r"from (RECURD_\w+)", printed)) == set(variables) - others


def test_the_manifests_fit_the_kubernetes_schemas() -> None:
    manifests = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
    report = run(tool("kubernetes-validate"), "--strict", "--kubernetes-version=1.34", *manifests)
    assert "passed for resource statefulset/engine" in report
    assert not re.search("WARN|ERROR", report), report
