"""For each family of layers, the function that replaces vLLM's convolution and recurrence.

Each has the parameters of the method that it replaces, under the same names. The projections and
norms around that method stay vLLM's.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from recurd import ops
from recurd.vllm import _batches, _pages

_RAW_GATES = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}


class Family(NamedTuple):
    op: str
    method: str
    replacement: Callable[..., None]


def _advance(
    op: str,
    layer: Any,
    rows_of: Callable[[Any], Iterable[_batches.Rows]],
    out: Tensor,
    per_token: dict[str, Any],
    **parameters: Any,
) -> None:
    """Runs the current step on the layer's pages. There is none while vLLM profiles memory."""
    step = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if step is None:
        return
    windows, states = _pages.parts(layer)
    # `data` drops vLLM's subclass of Parameter, which would send the call through the dispatcher.
    convolution = layer.conv1d
    if convolution.bias is not None:
        parameters["conv_bias"] = convolution.bias.data
    for tokens, arguments in rows_of(step):
        is_range = isinstance(tokens, slice)
        output = ops.advance(
            op,
            states,
            state_v_first=True,
            null_index=_pages.NULL_BLOCK,
            conv_states=windows.mT if is_conv_state_dim_first() else windows,
            conv_weight=convolution.weight.data,
            rings=_pages.rings(layer),
            out=out[tokens] if is_range else None,
            **arguments,
            **{name: tensor[tokens] for name, tensor in per_token.items()},
            **parameters,
        )
        if not is_range:
            out[tokens] = output


def _gated_delta_rule(
    layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
) -> None:
    _advance(
        "gated_delta_rule",
        layer,
        _batches.of_gated_delta,
        core_attn_out,
        {"mixed_qkv": mixed_qkv, "g": a, "beta": b},
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        allow_neg_eigval=layer.beta_scale == 2,
        **_RAW_GATES,
    )


def _kda(
    layer: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
) -> None:
    _advance(
        "kda",
        layer,
        _batches.of_gated_delta,
        core_attn_out[0],
        {"mixed_qkv": mixed_qkv, "g": g1[0], "beta": beta[0]},
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        lower_bound=layer.gate_lower_bound,
        **_RAW_GATES,
    )
    core_attn_out.copy_(layer.o_norm(core_attn_out, g2))


def _mamba2(layer: Any, projected_states: Tensor, output: Tensor) -> None:
    heads, channels = layer.tped_dt_size, layer.tped_conv_size
    inputs = projected_states[:, -channels - heads :]  # the norm's gate may come first
    _advance(
        "mamba2",
        layer,
        _batches.of_mamba2,
        output.view(-1, heads, layer.head_dim),
        {"xBC": inputs[:, :channels], "dt": inputs[:, channels:]},
        A=layer.A,
        D=layer.D,
        dt_bias=layer.dt_bias,
        dt_softplus=True,
    )


_GATED_DELTA_RULE = Family("gated_delta_rule", "_forward_core", _gated_delta_rule)

FAMILIES = {
    "QwenGatedDeltaNetAttention": _GATED_DELTA_RULE,
    "OlmoHybridGatedDeltaNetAttention": _GATED_DELTA_RULE,
    # This method is not behind a custom operator, so it must end a piecewise graph itself.
    "KimiGatedDeltaNetAttention": Family("kda", "_forward", eager_break_during_capture(_kda)),
    "MambaMixer2": Family("mamba2", "conv_ssm_forward", _mamba2),
}
"""By the layer's exact class, since a subclass may compute something else."""
