"""How recurd and each peer run a row of compare_peers.py.

A library has a function that gives its settings for a case, by name, and none if it lacks that
work. A setting converts one layer's inputs to the library's own layout, plans, and returns the call
that is timed. The call returns the output, and a [K, V] view of the final states.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import operator_cases
import torch
from operator_cases import Call, Tensors
from peer_cases import GDN, Case
from torch import Tensor

Setting = Callable[[Tensors], Call]

# Otherwise flash-linear-attention hands its work to those libraries, if they are installed.
os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0")

_SCALAR_GATE_SETTINGS: list[dict[str, Any]] = [{}, {"chunk_size": 128}, {"form": "fused_chunk"}]
_FLA_PREFILL_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "kda": [{"safe_gate": True, "chunk_size": size} for size in (64, 32)],
    "simple_gla": _SCALAR_GATE_SETTINGS,
    "mamba2": _SCALAR_GATE_SETTINGS,
    "rwkv6": [{}, {"chunk_size": 32}],
    "rwkv7": [{"safe_gate": True, "chunk_size": size} for size in (64, 32, 16)],
}
_PER_LAYER = ("A", "A_log", "dt_bias", "u", "initial_state")  # tensors with no axis of tokens


def _map_tokens(x: Tensors, change: Callable[[Tensor], Tensor]) -> Tensors:
    return {
        name: change(each) if torch.is_tensor(each) and name not in _PER_LAYER else each
        for name, each in x.items()
    }


def _pool(x: Tensors) -> tuple[Tensor, Tensor]:
    """A copy of the states as [V, K], as engines keep them, and each row's slot."""
    states = x["initial_state"].mT.clone(memory_format=torch.contiguous_format)
    return states, torch.arange(len(states), dtype=torch.int32, device=states.device)


def recurd(case: Case, x: Tensors) -> Call:
    """A decode runs in place, and without rings."""
    if not case.decodes:
        return operator_cases.ours(case.op, x, decode=False)
    advance = importlib.import_module("recurd.ops").advance
    states, slots = _pool(x)
    given = _map_tokens(x, lambda each: each.flatten(0, 1)) | operator_cases.options(case.op)
    del given["initial_state"]
    return lambda: (
        advance(case.op, states, slots, state_v_first=True, **given)[:, None],
        states.mT,
    )


def _fla(case: Case) -> dict[str, Setting]:
    def bind(keywords: dict[str, Any], x: Tensors) -> Call:
        if case.op != GDN and not case.decodes:
            # A batch of equal lengths suits every operator's kernels, and needs no table of chunks.
            x = {name: each for name, each in x.items() if name != "cu_seqlens"}
            x = _map_tokens(x, lambda each: each[0].unflatten(0, (len(case.lengths), -1)))
        return operator_cases.theirs(case.op, x, case.decodes, keywords)

    settings = [{}] if case.decodes else _FLA_PREFILL_SETTINGS.get(case.op, [{}])
    return {
        ",".join(f"{key}={value}" for key, value in each.items()) or "default": partial(bind, each)
        for each in settings
        if case.state_type == "fp32"
    }


def _flashqla(case: Case) -> dict[str, Setting]:
    def bind(cuts: bool, reads_gates: bool, x: Tensors) -> Call:
        library = importlib.import_module("flash_qla")
        planner = importlib.import_module("flash_qla.ops.gated_delta_rule.chunk.cp")
        given = x | {"cu_seqlens": x["cu_seqlens"].int()}
        plan = planner.build_cp_context(
            given["cu_seqlens"],
            num_v_heads=case.shape.value_heads,
            chunk_size=64,
            enable_intra=cuts,
            **({"g": x["g"]} if reads_gates else {}),
        )
        return partial(
            library.chunk_gated_delta_rule, **given, output_final_state=True, cp_context=plan
        )

    if case.op != GDN or case.decodes:
        return {}
    return {
        "cut": partial(bind, True, False),
        "cut_by_gates": partial(bind, True, True),
        "whole": partial(bind, False, False),
    }


def _flashinfer_prefill(case: Case, cuts: bool, x: Tensors) -> Call:
    """It takes tokens without a batch, and gates as factors."""
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    states, output = _pool(x)[0], torch.empty_like(x["v"][0])
    finals = torch.empty_like(states)
    given = {name: x[name][0] for name in ("q", "k", "v", "beta")}
    given.update(g=x["g"][0].exp(), cu_seqlens=x["cu_seqlens"], max_seqlen=max(case.lengths))
    given.update(initial_state=states, output=output, output_state=finals, use_cp=cuts)

    def call() -> tuple[Tensor, Tensor]:
        function(**given, output_final_state=True)
        return output[None], finals.mT

    return call


def _flashinfer_decode(layout: str, x: Tensors) -> Call:
    """In place, on dense states in either layout, or on a pool."""
    module = importlib.import_module("flashinfer.gdn_decode")
    function, (states, slots) = module.gated_delta_rule_decode_pretranspose, _pool(x)
    given = {name: x[name] for name in ("q", "k", "v", "A_log", "dt_bias")}
    given.update(a=x["g"], b=x["beta"], output=torch.empty_like(x["v"]), state=states)
    finals = states.mT
    if layout == "pool":
        given.update(state=None, initial_state=states, initial_state_indices=slots)
    elif layout == "k_first":
        function, finals = module.gated_delta_rule_decode, x["initial_state"].clone()
        given.update(state=finals)

    def call() -> tuple[Tensor, Tensor]:
        function(**given, use_qk_l2norm=True, backend="flashinfer")
        return given["output"], finals

    return call


def _flashinfer(case: Case) -> dict[str, Setting]:
    if case.op != GDN:
        return {}
    if case.decodes:
        layouts = ["pool", "v_first", "k_first"] if case.state_type == "fp32" else ["pool"]
        return {layout: partial(_flashinfer_decode, layout) for layout in layouts}
    return {
        "cut": partial(_flashinfer_prefill, case, True),
        "whole": partial(_flashinfer_prefill, case, False),
    }


PEERS = {"flashinfer": _flashinfer, "flash_qla": _flashqla, "fla": _fla}  # by their modules' names
INSTALLED = [name for name in PEERS if importlib.util.find_spec(name)]
