"""The gated delta rule. For each token, with a state S of [K, V] for each value head:

S <- exp(g) S,    S <- S + beta k (v - S'k)',    o = scale S'q
"""

import warnings
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from recurd._errors import InvalidError, UnsupportedError
from recurd.ops import _launch, _lengths
from recurd.ops._plan import Settings

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
]

_INPUTS = ("q", "k", "v", "g", "beta", "A_log", "dt_bias")
_TENSORS = (*_INPUTS, "initial_state", "cu_seqlens", "cu_seqlens_cpu")
_OPTIONS = (
    "scale",
    "use_qk_l2norm_in_kernel",
    "use_gate_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)


def _unpack(
    arguments: tuple[Any, ...],
) -> tuple[Settings, tuple[Tensor | None, ...], Tensor | None, Tensor | None, Tensor | None]:
    """Takes the arguments of the schema below."""
    inputs, (state, cu_seqlens, cu_seqlens_cpu) = arguments[:7], arguments[7:10]
    named = zip(_OPTIONS, arguments[10:15], strict=True)
    options = tuple([option for option in named if option[1] is not None])
    settings = Settings("gated_delta_rule", _INPUTS, options, *arguments[15:])
    return settings, inputs, state, cu_seqlens, cu_seqlens_cpu


torch.library.define(
    "recurd::gated_delta_rule",
    "(Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? initial_state, Tensor? cu_seqlens, Tensor? cu_seqlens_cpu, "
    "float? scale, bool use_qk_l2norm_in_kernel, bool use_gate_in_kernel, "
    "bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, "
    "bool recurrent, bool auto_cp, bool state_v_first, bool output_final_state, bool output_h) "
    "-> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl(
    "recurd::gated_delta_rule",
    ("cpu", "cuda"),
    lambda *arguments: _launch.run(*_unpack(arguments), direct=False),
)
torch.library.register_fake(
    "recurd::gated_delta_rule", lambda *arguments: _launch.fake(*_unpack(arguments))
)


def _advance(
    tensors: tuple[Tensor | None, ...], scale: object, flags: tuple[object, ...]
) -> list[Tensor]:
    """`tensors` and `flags` are in the schema's order."""
    direct = _launch.screen(_TENSORS, tensors)
    if tensors[0] is None or tensors[1] is None or tensors[2] is None:
        raise InvalidError("q, k and v must be tensors, but one is None")
    if scale is not None and not isinstance(scale, (int, float, np.floating)):
        raise InvalidError(f"scale is of type {type(scale).__name__}, but must be a number")
    arguments = (*tensors, None if scale is None else float(scale), *[bool(on) for on in flags])
    if direct:
        return _launch.run(*_unpack(arguments), direct=True)
    results: list[Tensor] = torch.ops.recurd.gated_delta_rule.default(*arguments)
    return results


def _check_gate(use_gate_in_kernel: bool, A_log: object, dt_bias: object) -> None:
    if not use_gate_in_kernel and (A_log is not None or dt_bias is not None):
        raise InvalidError("A_log and dt_bias have no effect without use_gate_in_kernel=True")


def _read_old_keywords(kwargs: dict[str, Any], state_v_first: bool) -> bool:
    """Returns `state_v_first`, which once had another name. Refuses any unknown keyword."""
    for name, value in kwargs.items():
        if name == "transpose_state_layout":
            if state_v_first:
                raise InvalidError("give state_v_first or transpose_state_layout, but not both")
            if not torch.compiler.is_compiling():
                message = "transpose_state_layout is now called state_v_first"
                warnings.warn(message, DeprecationWarning, stacklevel=3)
            state_v_first = value
        elif name != "head_first":
            raise InvalidError(f"there is no keyword {name!r}")
        elif value:
            raise UnsupportedError("head_first is not supported: tensors must be [B, T, H, D]")
    return state_v_first


@overload
def chunk_gated_delta_rule(
    *args: Any, output_h: Literal[True], **kwargs: Any
) -> tuple[Tensor, Tensor | None, Tensor]: ...


@overload
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = ...,
    initial_state: Tensor | None = ...,
    output_final_state: bool = ...,
    use_qk_l2norm_in_kernel: bool = ...,
    use_beta_sigmoid_in_kernel: bool = ...,
    allow_neg_eigval: bool = ...,
    state_v_first: bool = ...,
    cu_seqlens: Tensor | None = ...,
    cu_seqlens_cpu: Tensor | None = ...,
    cp_context: None = ...,
    *,
    use_gate_in_kernel: bool = ...,
    A_log: Tensor | None = ...,
    dt_bias: Tensor | None = ...,
    chunk_size: int = ...,
    output_h: Literal[False] = ...,
    auto_cp: bool = ...,
) -> tuple[Tensor, Tensor | None]: ...


def chunk_gated_delta_rule(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    output_h: bool = False,
    auto_cp: bool = True,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """Advances sequences with whichever kernel suits their lengths.

    q and k are [B, T, H, K], v is [B, T, Hv, V], and g and beta are [B, T, Hv]. With `cu_seqlens`,
    B is 1 and T holds N packed sequences. States are [N, Hv, K, V], or [N, Hv, V, K] with
    `state_v_first`.

    Returns the output and the final state, which is None unless `output_final_state` is set.
    `output_h` adds a third result: the float32 state before each chunk of 64 tokens, as
    [B, chunks, Hv, K, V]. `auto_cp=False` keeps long sequences from being cut into parallel parts.
    """
    state_v_first = _read_old_keywords(kwargs, state_v_first)
    _check_gate(use_gate_in_kernel, A_log, dt_bias)
    if cp_context is not None:
        raise UnsupportedError("cp_context is not supported: a sequence cannot span devices")
    if chunk_size != _lengths.CHUNK_TOKENS:
        raise UnsupportedError(f"chunk_size is {chunk_size}, but only 64 is supported")
    if cu_seqlens is None and cu_seqlens_cpu is not None:
        raise InvalidError("cu_seqlens_cpu has no effect without cu_seqlens")

    options = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    results = _advance(
        (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, cu_seqlens_cpu),
        scale,
        (*options, allow_neg_eigval, False, auto_cp, state_v_first, output_final_state, output_h),
    )
    final_state = results[1] if output_final_state else None
    return (results[0], final_state, results[-1]) if output_h else (results[0], final_state)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Advances sequences token by token in float32. Shapes are as in `chunk_gated_delta_rule`.

    q, k and v may differ in type here. The output has that of v.
    """
    state_v_first = _read_old_keywords(kwargs, state_v_first)
    _check_gate(use_gate_in_kernel, A_log, dt_bias)
    if gk is not None or gv is not None:
        raise UnsupportedError("gk and gv are not supported; is beta in gk's place? Name it: beta=")
    if isinstance(beta, Tensor) and beta.dim() == 4:
        raise UnsupportedError("a beta for each value channel is not supported: give [B, T, Hv]")

    mixed = _are_mixed(q, k, v)
    main = (q.float(), k.float(), v.float()) if mixed else (q, k, v)
    options = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    results = _advance(
        (*main, g, beta, A_log, dt_bias, initial_state, cu_seqlens, None),
        scale,
        (*options, allow_neg_eigval, True, False, state_v_first, output_final_state, False),
    )
    o = results[0].to(v.dtype) if mixed else results[0]
    return o, results[1] if output_final_state else None


def _are_mixed(q: object, k: object, v: object) -> bool:
    """Whether their types differ, but float32 holds them all. Any other mix gets refused."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return False
    return not q.dtype == k.dtype == v.dtype and all(
        each.dtype in _launch.FLOAT_TYPES for each in (q, k, v)
    )


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
