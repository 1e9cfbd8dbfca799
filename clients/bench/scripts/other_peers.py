"""FlashQLA and FlashInfer on a prefill case, where they are installed.

A time counts only if the peer's output agrees with flash-linear-attention's on the same inputs.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable

import fla_peer
import graph_timer
import torch
from fla_peer import Case, Tensors

Call = Callable[[], tuple[torch.Tensor, torch.Tensor]]

MOST_DIFFERENCE = 0.02


def _flashqla(x: Tensors) -> Call:
    function = importlib.import_module("flash_qla").chunk_gated_delta_rule
    scale = x["q"].shape[-1] ** -0.5
    return lambda: function(**x, scale=scale, output_final_state=True, auto_cp=True)


def _flashinfer(x: Tensors) -> Call:
    """It takes tokens without a batch, gates as factors, and states with their values first."""
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    own = {name: x[name][0] for name in ("q", "k", "v", "beta")} | {
        "g": x["g"][0].exp(),
        "initial_state": x["initial_state"].transpose(-1, -2).contiguous(),
        "cu_seqlens": x["cu_seqlens"],
    }
    return lambda: function(**own, output_final_state=True)


PEERS = {"flash_qla": _flashqla, "flashinfer": _flashinfer}


def installed() -> list[str]:
    return [name for name in PEERS if importlib.util.find_spec(name)]


def time_case(peer: str, case: Case, dtype: str, forgetting: float) -> float:
    """In microseconds, by replaying a CUDA graph."""
    inputs = fla_peer.make_inputs(case, dtype, forgetting)
    want = fla_peer.advance(inputs)[0]
    with torch.no_grad():
        call = PEERS[peer](inputs)
        difference = fla_peer.error(call()[0].view_as(want), want)
        if not difference <= MOST_DIFFERENCE:
            raise ArithmeticError(f"its output differs from FLA's by {difference:.2g}")
        return graph_timer.time_us([call])
