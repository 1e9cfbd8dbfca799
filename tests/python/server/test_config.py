"""recurd --print-config refuses what a start refuses, and starts nothing."""

import subprocess

import pytest
from support import PATIENCE_S

from _recurd_programs import prefix


def run(folder, lines, *flags):
    settings = {"listen": "ipc://s.sock", "device": "cpu"} | lines
    (folder / "recurd.conf").write_text("".join(f"{n} = {v}\n" for n, v in settings.items()))
    command = [prefix() / "bin/recurd", "--config", "recurd.conf", *flags]
    return subprocess.run(
        command, cwd=folder, env={}, capture_output=True, text=True, timeout=PATIENCE_S
    )


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ({"device": "cpu."}, 'unknown device "cpu."'),
        ({"device": "cuda:one"}, "unknown device"),
        ({"device-memory": "8"}, "8 B is too little"),
        ({"listen": "http://127.0.0.1:0"}, "--listen"),
        ({"listen": "tls://127.0.0.1:0"}, "needs --tls-cert"),
        ({"listen": "tls://127.0.0.1:0", "tls-cert": "recurd.conf"}, "cannot use TLS"),
        ({"metrics": "127.0.0.1:99999"}, "--metrics"),
        ({"allow-users": "no-such-user"}, "there is no user"),
        ({"token-file": "absent"}, "No such file"),
        ({"token-file": "recurd.conf"}, "a token has"),
        ({"state-dir": "recurd.conf"}, "--state-dir: "),
        ({"save-tokens": "100"}, "need a --state-dir"),
        ({"store-after": "1m"}, "needs a --store"),
        ({"store": "s3://bucket"}, "needs a --state-dir"),
        ({"store": "bucket", "state-dir": "states"}, "s3://BUCKET"),
        ({"store": "s3://bucket", "state-dir": "states"}, "AWS_ENDPOINT_URL"),
    ],
)
def test_the_check_refuses_what_a_start_refuses(lines, cause, tmp_path):
    check, start = run(tmp_path, lines, "--print-config"), run(tmp_path, lines)
    assert (check.returncode, check.stdout) == (2, "")
    assert start.returncode != 0
    assert cause in check.stderr
    assert cause in start.stderr


def test_the_check_creates_nothing_and_needs_no_gpu(tmp_path):
    check = run(tmp_path, {"device": "cuda:7", "state-dir": "states"}, "--print-config")
    assert check.returncode == 0, check.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["recurd.conf"]
