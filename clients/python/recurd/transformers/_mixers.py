"""Each family's recurrent layer, as a recurd layer between the module's own projections.

The convolution, the gates and the recurrence run in recurd, in one call. Only the modules' weights
and submodules are used. Checkpoints fix their names, so they outlast a release of transformers.
A model or a layer that recurd cannot run exactly raises UnsupportedError.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurd._conversations.route import Launch
from recurd._errors import UnsupportedError
from recurd._layer import Layer

_RAW_GATES = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}


class Recurrence(NamedTuple):
    op: str
    sizes: tuple[int, ...]
    """The key heads, the value heads, K and V."""
    parameters: dict[str, Tensor]
    """The module's own, but for the convolution's."""


class Family(NamedTuple):
    describe: Callable[[Any], Recurrence]
    forward: Callable[[Any, Tensor, Launch], Tensor]
    """Its third argument takes [B, T, ...] tensors and options, and gives [B, T, Hv, V]."""


def check_unwrapped(mixer: Any) -> None:
    """The convolution runs in recurd on a copy of its weights, where no adapter would reach it."""
    if not isinstance(mixer.conv1d, torch.nn.Conv1d):
        raise UnsupportedError(
            f"a recurrent layer's conv1d is wrapped in a {type(mixer.conv1d).__name__}, which "
            "recurd cannot run: merge that adapter into the weights, or do not target conv1d"
        )


def as_layer(mixer: Any, family: Family) -> Layer:
    op, sizes, parameters = family.describe(mixer)
    check_unwrapped(mixer)
    if getattr(mixer, "activation", "silu") not in ("silu", "swish"):
        raise UnsupportedError(
            f"the convolution's activation is {mixer.activation!r}, but recurd has only SiLU"
        )
    parameters["conv_weight"] = mixer.conv1d.weight
    if mixer.conv1d.bias is not None:
        parameters["conv_bias"] = mixer.conv1d.bias
    return Layer(
        op,
        key_heads=sizes[0],
        value_heads=sizes[1],
        key_dim=sizes[2],
        value_dim=sizes[3],
        conv_width=mixer.conv1d.weight.shape[-1],
        parameters={name: each.detach().float() for name, each in parameters.items()},
    )


def _describe_delta(mixer: Any) -> Recurrence:
    sizes = (mixer.num_k_heads, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)
    return Recurrence("gated_delta_rule", sizes, {"A_log": mixer.A_log, "dt_bias": mixer.dt_bias})


def _describe_kimi(mixer: Any) -> Recurrence:
    sizes, gate = (*[mixer.num_heads] * 2, *[mixer.head_dim] * 2), mixer.forget_gate
    return Recurrence("kda", sizes, {"A_log": gate.A_log, "dt_bias": gate.dt_bias})


def _describe_mamba2(mixer: Any) -> Recurrence:
    sizes = (mixer.n_groups, mixer.num_heads, mixer.ssm_state_size, mixer.head_dim)
    rate = -mixer.A_log.float().exp()
    return Recurrence("mamba2", sizes, {"A": rate, "D": mixer.D, "dt_bias": mixer.dt_bias})


def _norm_heads(norm: Any, o: Tensor, gate: Tensor) -> Tensor:
    normed: Tensor = norm(o.reshape(-1, o.shape[-1]), gate.reshape(-1, o.shape[-1]))
    return normed.reshape(*o.shape[:2], -1)


def _join_qkv(mixer: Any, x: Tensor) -> Tensor:
    return torch.cat([mixer.q_proj(x), mixer.k_proj(x), mixer.v_proj(x)], dim=-1)


def _qwen3_5(mixer: Any, x: Tensor, advance: Launch) -> Any:
    gates = {"g": mixer.in_proj_a(x), "beta": mixer.in_proj_b(x)}
    o = advance(mixed_qkv=mixer.in_proj_qkv(x), **gates, **_RAW_GATES)
    return mixer.out_proj(_norm_heads(mixer.norm, o, mixer.in_proj_z(x)))


def _qwen3_next(mixer: Any, x: Tensor, advance: Launch) -> Any:
    *qkv, z, b, a = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x), mixer.in_proj_ba(x))
    mixed = torch.cat([each.flatten(2) for each in qkv], dim=-1)
    o = advance(mixed_qkv=mixed, g=a, beta=b, **_RAW_GATES)
    return mixer.out_proj(_norm_heads(mixer.norm, o, z))


def _olmo(mixer: Any, x: Tensor, advance: Launch) -> Any:
    gates = {"g": mixer.a_proj(x), "beta": mixer.b_proj(x)}
    signed = bool(mixer.allow_neg_eigval)
    o = advance(mixed_qkv=_join_qkv(mixer, x), allow_neg_eigval=signed, **gates, **_RAW_GATES)
    return mixer.o_proj(_norm_heads(mixer.o_norm, o, mixer.g_proj(x)))


def _kimi(mixer: Any, x: Tensor, advance: Launch) -> Any:
    g = mixer.forget_gate.f_b_proj(mixer.forget_gate.f_a_proj(x)).unflatten(
        -1, (mixer.num_heads, -1)
    )
    o = advance(mixed_qkv=_join_qkv(mixer, x), g=g, beta=mixer.b_proj(x), **_RAW_GATES)
    return mixer.o_proj(_norm_heads(mixer.o_norm, o, mixer.g_b_proj(mixer.g_a_proj(x))))


def _scan(mixer: Any, projected: Tensor, advance: Launch) -> tuple[Tensor, Tensor]:
    """Returns Mamba2's output, and the gate that is still to be applied."""
    gate, mixed, dt = torch.split(
        projected, [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1
    )
    least, most = mixer.time_step_limit or (0.0, torch.inf)
    return advance(xBC=mixed, dt=dt, dt_softplus=True, dt_min=least, dt_max=most).flatten(2), gate


def _mamba2(mixer: Any, x: Tensor, advance: Launch) -> Any:
    return mixer.out_proj(mixer.norm(*_scan(mixer, mixer.in_proj(x), advance)).to(x.dtype))


def _falcon(mixer: Any, x: Tensor, advance: Launch) -> Any:
    projected = mixer.in_proj(x * mixer.ssm_in_multiplier) * mixer.mup_vector
    y, gate = _scan(mixer, projected, advance)
    gated = mixer.norm(y, gate) if mixer.mamba_rms_norm else y * torch.nn.functional.silu(gate)
    return mixer.out_proj(gated.to(x.dtype))


FAMILIES = {
    "Qwen3_5GatedDeltaNet": Family(_describe_delta, _qwen3_5),
    "Qwen3_5MoeGatedDeltaNet": Family(_describe_delta, _qwen3_5),
    "Qwen3NextGatedDeltaNet": Family(_describe_delta, _qwen3_next),
    "OlmoHybridGatedDeltaNet": Family(_describe_delta, _olmo),
    "KimiLinearDeltaAttention": Family(_describe_kimi, _kimi),
    "Mamba2Mixer": Family(_describe_mamba2, _mamba2),
    "BambaMixer": Family(_describe_mamba2, _mamba2),
    "GraniteMoeHybridMambaLayer": Family(_describe_mamba2, _mamba2),
    "NemotronHMamba2Mixer": Family(_describe_mamba2, _mamba2),
    "Zamba2MambaMixer": Family(_describe_mamba2, _mamba2),
    "FalconH1Mixer": Family(_describe_mamba2, _falcon),
}


def find(model: torch.nn.Module) -> list[tuple[torch.nn.Module, Family]]:
    """The recurrent modules, in order. A class of the same name in remote code is not one."""
    found = [
        (module, FAMILIES[type(module).__name__])
        for module in model.modules()
        if type(module).__name__ in FAMILIES
        and type(module).__module__.startswith("transformers.models.")
    ]
    if not found:
        raise UnsupportedError(
            f"{type(model).__name__} has no recurrent layer that recurd supports; it takes "
            "transformers' own Qwen3.5, Qwen3-Next, OLMo Hybrid, Kimi Linear, Mamba2, Bamba, "
            "Granite 4, Nemotron-H, Zamba2 and Falcon-H1"
        )
    return found
