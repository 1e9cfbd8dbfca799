"""The rows of compare_peers.py: their shapes, their inputs and their floors."""

from __future__ import annotations

import csv
import dataclasses
import itertools
import re
from pathlib import Path

import operator_cases
import torch
from measuring import DEVICE, DTYPES
from operator_cases import SHAPES, Shape, Tensors

GDN = "gated_delta_rule"
FORGETTING = 0.75  # the share of heads whose slow gates decay at all
STEEPEST_GATE = -5.0
CHUNK = 64
_RUN = r"([1-9]\d*x)?[1-9]\d*"


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    text: str  # the sequences' lengths, such as 8x1024+7
    gates: str = "slow"  # or steep, or none
    state_type: str = "fp32"

    def __post_init__(self) -> None:
        if not re.fullmatch(rf"{_RUN}(\+{_RUN})*", self.text):
            raise ValueError(f"{self.text!r} is not a list of lengths, such as 8x1024+7")

    @property
    def lengths(self) -> list[int]:
        runs = (part.rpartition("x") for part in self.text.split("+"))
        return [int(length) for count, _, length in runs for _ in range(int(count or 1))]

    @property
    def decodes(self) -> bool:
        return max(self.lengths) == 1

    @property
    def heads(self) -> str:
        return f"{self.shape.key_heads}/{self.shape.value_heads}"

    def __str__(self) -> str:
        variant = self.state_type if self.decodes else self.gates
        return f"{self.op} {self.heads} {self.text} {variant}"


def _listed_case(row: dict[str, str]) -> Case:
    if row.get("op", GDN) != GDN:
        raise ValueError(f"only {GDN} can be listed, not {row['op']!r}")
    heads = (int(row[name]) for name in ("key_heads", "value_heads"))
    sizes = (int(row.get(name) or 128) for name in ("key_dim", "value_dim"))
    return Case(GDN, Shape(*heads, *sizes), "".join(row["lengths"].split()))


def tables(prefills: Path, batches: list[int]) -> dict[str, list[Case]]:
    """`prefills` is a CSV file of the gated delta rule's head counts and lengths."""
    with prefills.open(encoding="utf-8-sig", newline="") as file:
        listed = [_listed_case(row) for row in csv.DictReader(file, restval="")]
    steps, others = [f"{batch}x1" for batch in batches], [op for op in SHAPES if op != GDN]
    gates, long = ("slow", "steep"), ("8192", "8x1024")
    return {
        "decode": [
            Case(GDN, SHAPES[GDN], text, state_type=state_type)
            for state_type, text in itertools.product(("fp32", "bf16"), steps)
        ],
        "prefill": listed,
        "no-forgetting": [dataclasses.replace(case, gates="none") for case in listed],
        "kda": [
            Case("kda", Shape(heads, heads, 128, 128), text, kind)
            for heads, text, kind in itertools.product((12, 32, 96), (*long, "2048"), gates)
        ],
        "other-prefills": [
            Case(op, SHAPES[op], text, kind)
            for op, text, kind in itertools.product(others, long, gates)
            if op != "kda"
        ],
        "other-decodes": [Case(op, SHAPES[op], text) for op in others for text in steps],
    }


def _raw_gates(case: Case, x: Tensors) -> Tensors:
    """Gates and beta as a model's projections give them, for the kernel to activate."""
    heads, dtype = case.shape.value_heads, x["v"].dtype
    raw: Tensors = {name: torch.randn_like(x[name], dtype=dtype) for name in ("g", "beta")}
    raw.update(
        use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True
    )
    if case.op == GDN:
        return raw | {"A_log": torch.randn(heads) / 4 - 3, "dt_bias": torch.randn(heads) / 4}
    rates, biases = torch.randn(heads).sigmoid(), torch.randn(heads, case.shape.key_dim).sigmoid()
    if case.gates == "slow":
        rates, biases = rates * 0, biases - 5.5
        biases[torch.randperm(heads) >= FORGETTING * heads] = -30
    return raw | {"A_log": rates, "dt_bias": biases.flatten(), "lower_bound": STEEPEST_GATE}


def make_inputs(case: Case, dtype: str) -> Tensors:
    """One layer's: a batch of single tokens for a decode, and packed sequences for a prefill."""
    op, lengths = case.op, case.lengths
    size = (len(lengths), 1) if case.decodes else (1, sum(lengths))
    forgetting = 0 if case.gates == "none" else FORGETTING
    with torch.device(DEVICE):
        x = operator_cases.make_inputs(op, case.shape, *size, DTYPES[dtype], forgetting)
        if op == (GDN if case.decodes else "kda"):
            x |= _raw_gates(case, x)
        elif case.gates == "steep" and op == "mamba2":
            x["A"].fill_(STEEPEST_GATE)
        elif case.gates == "steep":
            x["w" if "w" in x else "g"].normal_().sigmoid_().mul_(STEEPEST_GATE)
        if not case.decodes:
            x["initial_state"] = torch.randn(len(lengths), *x["initial_state"].shape[1:])
            x["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)])
    return x | {"initial_state": x["initial_state"].to(DTYPES[case.state_type])}


def floor_us(case: Case, x: Tensors, bytes_per_us: float, tflops: float) -> float:
    """The longer of moving each tensor once, and a prefill's matrix products."""
    shape, values = case.shape, x["x" if case.op == "mamba2" else "v"]
    moved = sum(each.nbytes for each in x.values() if torch.is_tensor(each))
    moved += values.nbytes // shape.steps + x["initial_state"].nbytes
    # Multiply-adds for each token: products with the state, and products within a chunk.
    across, within = (4, 4) if case.op == "rwkv7" else (3, 2) if "beta" in x else (2, 1)
    each = across * shape.key_dim * shape.value_dim + within * CHUNK * (
        shape.key_dim + shape.value_dim
    )
    tokens = sum(n + -n % CHUNK for n in case.lengths if not case.decodes) * shape.steps
    return float(max(moved / bytes_per_us, 2 * each * tokens * shape.value_heads / tflops / 1e6))
