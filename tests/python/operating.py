"""A daemon started as an operator would start it, with its log, its HTTP port and its CLI."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from support import PATIENCE_S

from _recurd_programs import prefix

BIN = Path(os.environ.get("RECURD_BIN_DIR") or prefix() / "bin")


def tool(name: str) -> str:
    """The path of a program that only some tests need."""
    path = shutil.which(name)
    if not path:
        pytest.skip(f"needs {name}")
    return str(path)


def eventually(get: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + PATIENCE_S
    while not (value := get()):
        assert time.monotonic() < deadline, f"there was no {what} in time"
        time.sleep(0.05)
    return value


def fetch(port: int, path: str) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as c:
        c.request("GET", path)
        response = c.getresponse()
        return response.status, response.read().decode()


def cli(*words: object) -> "subprocess.CompletedProcess[str]":
    command = [str(BIN / "recurd-cli"), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)


@dataclass
class Running:
    process: "subprocess.Popen[str]"
    url: str
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text()

    def get(self, path: str) -> tuple[int, str]:
        return fetch(self.port, path)

    @property
    def port(self) -> int:
        return int(re.findall(r"metrics on http://127.0.0.1:(\d+)", self.log())[0])

    def json(self, *words: object) -> Any:
        done = cli("--url", self.url, "--json", *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@contextlib.contextmanager
def running(*options: object, before: tuple[str, ...] = (), **variables: str) -> Iterator[Running]:
    """`before` is a command that goes on to execute the daemon."""
    with tempfile.TemporaryDirectory(prefix="recurd-test-", dir="/tmp") as folder:
        log_path = Path(folder, "log")
        command = [
            *before,
            str(BIN / "recurd"),
            f"--listen={folder}/socket",
            "--metrics=127.0.0.1:0",
        ]
        command += ["--device=cpu", "--device-memory=64M", *map(str, options)]
        with log_path.open("w") as log:
            process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | variables
            )
        with process:
            try:
                assert process.stdout
                ready = process.stdout.readline()
                assert ready.startswith("listening on "), log_path.read_text()
                yield Running(process, ready.split()[-1], log_path)
            finally:
                process.terminate()
        assert process.returncode == 0, log_path.read_text()
