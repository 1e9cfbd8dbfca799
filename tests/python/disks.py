"""A small file system that a test can fill."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import read_line


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MiB. It is mounted in a child's own namespace, and goes with the child."""
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare"):
        pytest.skip("there is no unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        folder = Path(f"/proc/{holder.pid}/root{tmp_path}")
        if read_line(holder) != "mounted" or not os.access(folder, os.W_OK):
            pytest.skip("this user cannot mount a tmpfs")
        yield folder


def fill_up(folder):
    """Takes all the room that is left, with a file that is not the daemon's."""
    with pytest.raises(OSError, match="No space left"):
        (folder / "ballast").write_bytes(bytes(16 << 20))
