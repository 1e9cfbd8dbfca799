"""Finds `recurd-bench` and its cases, in a checkout or an installation, and times kernels."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
IS_INSTALLED = HERE.name == "recurd"  # in share/recurd
PREFILL_CASES = (HERE if IS_INSTALLED else HERE.parent) / "prefill.csv"
TIMEOUT_S = 600


def add_flag(parser: argparse.ArgumentParser) -> None:
    near = HERE / ("../../bin" if IS_INSTALLED else "../../../build/bin") / "recurd-bench"
    default = near if near.exists() else "recurd-bench"
    parser.add_argument("--bench", default=default, help="the path of recurd-bench")


def kernels(program: str, *flags: str) -> tuple[dict[str, Any], bool]:
    """Its JSON report, and whether every case passed. Raises RuntimeError if there is no report."""
    if not shutil.which(program):
        raise RuntimeError(f"there is no {program}: build it, or name it with --bench")
    command = [program, "kernels", "--json", *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=TIMEOUT_S, check=False)
    if not done.stdout:
        raise RuntimeError(f"recurd-bench ended with status {done.returncode}")
    return json.loads(done.stdout), done.returncode == 0
