"""A private SeaweedFS on loopback, and an S3 client for it that shares nothing with recurd's."""

import contextlib
import hashlib
import hmac
import http.client
import json
import os
import signal
import socket
import subprocess
import time
import urllib.parse
from pathlib import Path
from xml.etree import ElementTree

HOST = "127.0.0.1"
BUCKET = "states"
KEY_ID, SECRET, REGION = "test-key-id", "test/secret+value", "us-east-1"
START_S = 120


def find_programs() -> "subprocess.CompletedProcess[str]":
    """Installs SeaweedFS and rclone if need be. The output is their folder."""
    return subprocess.run(
        [Path(__file__).parents[1] / "store/programs"], capture_output=True, text=True
    )


def variables(port: int) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
    }


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _authorization(method: str, path: str, query: str, headers: dict[str, str]) -> str:
    names = ";".join(headers)
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    request = "\n".join([method, path, query, lines, names, "UNSIGNED-PAYLOAD"])
    scope = [headers["x-amz-date"][:8], REGION, "s3", "aws4_request"]
    digest = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    for text in [*scope, f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{'/'.join(scope)}\n{digest}"]:
        key = hmac.digest(key, text.encode(), "sha256")
    credential = "/".join([KEY_ID, *scope])
    return f"AWS4-HMAC-SHA256 Credential={credential},SignedHeaders={names},Signature={key.hex()}"


class Seaweed:
    """Keeps its data in `folder`, and its ports, from one start to the next."""

    process: "subprocess.Popen[bytes]"

    def __init__(self, programs: Path, folder: Path) -> None:
        self._folder = folder
        roles = ("s3", "master", "volume", "filer")
        names = [f"{role}.port{kind}" for role in roles for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._command = [
            *("setpriv", "--pdeathsig", "KILL", str(programs / "weed"), "server", "-s3", "-dir=."),
            *(f"-ip={HOST}", f"-ip.bind={HOST}", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"),
            *("-master.telemetry=false", "-master.peers=none", "-s3.config=s3.json"),
            *("-volume.max=64", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=64MiB"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self._ports = list(ports.values())

    def start(self) -> None:
        """Returns once an object can be written and read."""
        environment = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self._folder, env=environment, stdout=log, stderr=log
            )
        text = os.urandom(1 << 16)  # too large to be kept with the metadata
        deadline = time.monotonic() + START_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.request("PUT", "")
                for _ in range(3):  # a later write waits while the first volumes are made
                    self.request("PUT", "ready", body=text)
                    time.sleep(0.2)
                if self.request("GET", "ready") == (200, text):
                    return
            time.sleep(0.2)
        self.kill()
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()}")

    def kill(self) -> None:
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        for port in self._ports:  # it has no flag to put these elsewhere
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def request(self, method: str, key: str, body: bytes = b"", **query: str) -> tuple[int, bytes]:
        path = urllib.parse.quote(f"/{BUCKET}/{key}")
        pairs = sorted((name.replace("_", "-"), value) for name, value in query.items())
        text = urllib.parse.urlencode(pairs, quote_via=urllib.parse.quote)
        headers = {
            "host": f"{HOST}:{self.port}",
            "x-amz-content-sha256": "UNSIGNED-PAYLOAD",
            "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
        }
        headers["authorization"] = _authorization(method, path, text, headers)
        connection = http.client.HTTPConnection(HOST, self.port, timeout=START_S)
        with contextlib.closing(connection):
            connection.request(method, f"{path}?{text}", body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def objects(self, prefix: str, uploads: bool = False) -> list[str]:
        """The first thousand objects, or unfinished uploads."""
        kind = {"uploads": ""} if uploads else {"list_type": "2"}
        status, listing = self.request("GET", "", b"", prefix=prefix, **kind)
        if status != 200:
            raise RuntimeError(f"cannot list {prefix}: {listing!r}")
        return [key.text or "" for key in ElementTree.fromstring(listing).findall(".//{*}Key")]
