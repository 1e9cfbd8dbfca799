"""The programs in clients/python/examples that need PyTorch."""

import re
import subprocess
import sys

from support import ROOT


def test_continuous_batching_matches_each_request_alone(device):
    program = ROOT / "clients/python/examples/continuous_batching.py"
    command = [sys.executable, program, f"--device={device}", "--requests=12"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "12 of 12 requests match" in output
    assert re.search(r"[1-9]\d* preemptions, \d+ steps, [1-9]\d* tokens looked up", output)


def test_a_tuned_state_decodes_its_texts_in_the_daemon(device):
    command = [
        sys.executable,
        ROOT / "clients/python/examples/state_tuning.py",
        f"--device={device}",
    ]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "3 of 3 texts come back" in output
