"""Runs an operator on PyTorch's current stream and memory, or only works out its results' shapes.

Either way the results are the output, then the final states and the chunk states if asked for.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurd._errors import InvalidError, UnsupportedError
from recurd._library import c
from recurd.ops import _lengths, _plan
from recurd.ops._plan import ALIGNMENT, Plan, Settings

_PLAIN = (Tensor, torch.nn.Parameter)
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def screen(names: Sequence[str], tensors: Sequence[object]) -> bool:
    """Refuses what is not a tensor, or needs a gradient. Says whether to skip the dispatcher, which
    costs more than a decode step's kernel but is how tracers and tensor subclasses see a call."""
    direct, gradients = True, torch.is_grad_enabled()
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise InvalidError(f"{name} is of type {type(tensor).__name__}, but must be a tensor")
        if gradients and tensor.requires_grad:
            raise UnsupportedError(
                f"{name} requires a gradient, but recurd computes none; use torch.no_grad() or "
                "detach()"
            )
        if type(tensor) not in _PLAIN or tensor.is_meta:
            direct = False
    return direct and not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def run(
    settings: Settings,
    inputs: Sequence[Tensor | None],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
    *,
    direct: bool,
) -> list[Tensor]:
    """Each tensor made here keeps its name to the end, or its memory could serve another."""
    q, sequences, lengths = inputs[0], None, None
    assert q is not None
    if cu_seqlens is not None:
        _lengths.check_vector("cu_seqlens", cu_seqlens, q.device)
        sequences = cu_seqlens.shape[0] - 1
        lengths = _lengths.on_host(cu_seqlens, cu_seqlens_cpu, q.shape[:2].numel())
    plan, inputs = _find_plan(settings, inputs, sequences, lengths)

    args = type(plan.args).from_buffer_copy(plan.args)
    tensors = type(plan.inputs).from_buffer_copy(plan.inputs)
    for i, tensor in enumerate([each for each in inputs if each is not None]):
        tensors[i].data = tensor.data_ptr()
    args.inputs = tensors
    if workspace_bytes := plan.workspace_bytes(args):
        workspace = q.new_empty(workspace_bytes, dtype=torch.uint8)
        args.workspace, args.workspace_bytes = workspace.data_ptr(), workspace_bytes
    stream = 0 if q.is_cpu else torch._C._cuda_getCurrentRawStream(plan.device.index)
    args.stream = stream
    starts = _starts(plan, cu_seqlens, stream, reuse=direct)
    args.cu_seqlens = starts.data_ptr()

    results = [q.new_empty(plan.output_shape)]
    args.output = results[0].data_ptr()
    if initial_state is not None:
        initial_state = _kernel_layout(initial_state, plan, settings.state_v_first)
        args.initial_states = initial_state.data_ptr()
    if settings.output_final_state:
        results.append(q.new_empty(plan.state_shape, dtype=torch.float32))
        args.final_states = results[-1].data_ptr()
    if settings.output_h:
        first_chunks = _lengths.first_chunks(starts)
        results.append(_chunk_states(plan, cu_seqlens is not None, lengths))
        args.first_chunks, args.chunk_states = first_chunks.data_ptr(), results[-1].data_ptr()
    c.recurd_ops_advance(args)

    if settings.state_v_first:
        results[1:] = [states.mT.contiguous() for states in results[1:]]
    return results


def _find_plan(
    settings: Settings,
    inputs: Sequence[Tensor | None],
    sequences: int | None,
    lengths: list[int] | None,
) -> tuple[Plan, Sequence[Tensor | None]]:
    """Also returns the inputs, with a copy in place of any that the kernels cannot read."""
    bounds = (min(lengths), max(lengths)) if lengths else (0, 0)
    plan = _plan.find(settings, _layouts(inputs), sequences, bounds)
    if not plan.needs_copy:
        return plan, inputs
    inputs = [
        tensor.contiguous() if tensor is not None and name in plan.needs_copy else tensor
        for name, tensor in zip(settings.names, inputs, strict=True)
    ]
    return _plan.find(settings, _layouts(inputs), sequences, bounds), inputs


def _layouts(inputs: Sequence[Tensor | None]) -> tuple[_plan.Layout | None, ...]:
    try:
        layouts = [
            None
            if t is None
            else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT)
            for t in inputs
        ]
    except RuntimeError as error:
        raise InvalidError(f"an input is not an ordinary strided tensor: {error}") from None
    return tuple(layouts)


def _starts(plan: Plan, cu_seqlens: Tensor | None, stream: int, *, reuse: bool) -> Tensor:
    """A graph's memory, also while torch.compile warms one up, must not be kept for later calls."""
    if cu_seqlens is not None:
        return cu_seqlens.int().contiguous()
    if not reuse:
        return _lengths.even(plan.batch, plan.length, plan.device)
    if _lengths.is_capturing(plan.device):
        return _lengths.even_for_graph(plan.batch, plan.length, plan.device)
    return _lengths.even_for_stream(plan.batch, plan.length, plan.device, stream)


def _kernel_layout(state: Tensor, plan: Plan, v_first: bool) -> Tensor:
    """The initial states as dense, aligned float32 [N, Hv, K, V]."""
    count, heads, key_dim, value_dim = plan.state_shape
    shape = (count, heads, value_dim, key_dim) if v_first else plan.state_shape
    if state.shape != shape:
        raise InvalidError(
            f"initial_state has the shape {list(state.shape)}, but {count} sequences need "
            f"{list(shape)}"
        )
    if state.device != plan.device:
        raise InvalidError(
            f"initial_state is on {state.device}, but {plan.lead} is on {plan.device}"
        )
    if state.dtype not in FLOAT_TYPES:
        raise InvalidError(
            f"initial_state is {state.dtype}, but must be float32, float16 or bfloat16"
        )
    state = state.mT if v_first else state
    if state.dtype == torch.float32 and state.is_contiguous() and state.data_ptr() % ALIGNMENT == 0:
        return state
    return state.new_empty(state.shape, dtype=torch.float32).copy_(state)


def _chunk_states(plan: Plan, packed: bool, lengths: list[int] | None) -> Tensor:
    """Packed sequences get room for any lengths, in case those on the device are not the host's."""
    count = (
        _lengths.most_chunks(plan.length, plan.sequences)
        if packed
        else _lengths.chunks(plan.length)
    )
    make = torch.zeros if packed and lengths is None else torch.empty
    room = make((plan.batch, count, *plan.state_shape[1:]), dtype=torch.float32, device=plan.device)
    return room if lengths is None else room[0, : sum(map(_lengths.chunks, lengths))].unsqueeze(0)


def fake(
    settings: Settings,
    inputs: Sequence[Tensor | None],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
) -> list[Tensor]:
    q, _, v, *_ = inputs
    assert q is not None and v is not None
    _plan.check_ranks(settings, q.shape, v.shape)
    names = (*settings.names, "initial_state", "cu_seqlens")
    for name, tensor in zip(names, (*inputs, initial_state, cu_seqlens), strict=True):
        if tensor is not None and tensor.device != q.device:
            raise InvalidError(f"{name} is on {tensor.device}, but {names[0]} is on {q.device}")
    (batch, length), (heads, value_dim) = q.shape[:2], v.shape[2:]
    sides = (value_dim, q.shape[3]) if settings.state_v_first else (q.shape[3], value_dim)
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1

    results = [q.new_empty((batch, length, heads, value_dim))]
    if settings.output_final_state:
        results.append(q.new_empty((sequences, heads, *sides), dtype=torch.float32))
    if settings.output_h:
        chunks: int | torch.SymInt = _lengths.chunks(length)
        if cu_seqlens is not None and (cu_seqlens.is_cpu or cu_seqlens_cpu is not None):
            chunks = torch.library.get_ctx().new_dynamic_size()
        elif cu_seqlens is not None:
            chunks = _lengths.most_chunks(length, sequences)
        results.append(q.new_empty((batch, chunks, heads, *sides), dtype=torch.float32))
    return results
