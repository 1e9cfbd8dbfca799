"""Daemons that share a private S3 server on loopback. conftest.py loads the fixtures here."""

import contextlib
import itertools
import os
from pathlib import Path

import chats
import pytest
import seaweed
from relay import Relay
from support import DEVICE, PATIENCE_S

import recurd

NO_INSTALLER = 3


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    found = seaweed.find_programs()
    if found.returncode == NO_INSTALLER:
        pytest.skip(found.stderr)
    assert found.returncode == 0, found.stderr
    server = seaweed.Seaweed(Path(found.stdout.strip()), tmp_path_factory.mktemp("seaweed"))
    server.start()
    yield server
    server.kill()


class Fleet:
    """Starts daemons that share one prefix of the bucket."""

    def __init__(self, server, prefix, folder, stack):
        self.server, self.prefix, self.folder, self.stack = server, prefix, folder, stack
        self.numbers = itertools.count()

    def options(self, disk=None, through=None, **options):
        port = through.server_port if through else self.server.port
        return {
            "state_dir": self.folder / (disk or f"disk-{next(self.numbers)}"),
            "device": DEVICE,
            "device_memory": "64M",
            "store": f"s3://{seaweed.BUCKET}/{self.prefix}",
            "store_endpoint": f"http://{seaweed.HOST}:{port}",
            "store_check_timeout": PATIENCE_S / 2,
            "store_timeout": PATIENCE_S / 2,
            "store_drain": "no",
            **options,
        }

    def serve(self, *arguments, **options):
        options = self.options(*arguments, **options)
        return self.stack.enter_context(recurd.serve(timeout=PATIENCE_S, **options))

    def model(self, *arguments, **options):
        return chats.define(self.serve(*arguments, **options))

    def relay(self, tls=None):
        return self.stack.enter_context(contextlib.closing(Relay(self.server.port, tls)))

    def objects(self, folder="sequences/", **keywords):
        return self.server.objects(f"{self.prefix}/{folder}", **keywords)


@pytest.fixture
def fleet(s3_server, name, tmp_path, monkeypatch):
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in seaweed.variables(s3_server.port).items():
        monkeypatch.setenv(variable, value)
    with contextlib.ExitStack() as stack:
        yield Fleet(s3_server, f"{name} +é", tmp_path, stack)
