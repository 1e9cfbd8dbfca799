"""Runs one of flash-linear-attention's functions, or only works out its results' shapes.

Either way the results are the output, then the final states and the chunk states if asked for.
A backward pass gives the gradients of the inputs that are present, then the initial states'.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurd._errors import InvalidError
from recurd.ops import _call, _lengths, _plan
from recurd.ops._call import ALIGNMENT
from recurd.ops._plan import Plan, Settings

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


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
    plan, present, lengths = _find_plan(settings, inputs, cu_seqlens, cu_seqlens_cpu)
    q, stream = present[0], _call.current_stream(plan.device)
    args = plan.template.fill(present, stream)
    starts = _starts(plan, cu_seqlens, stream, reuse=direct)
    args.cu_seqlens = starts.data_ptr()

    results = [q.new_empty(plan.output_shape)]
    args.output = results[0].data_ptr()
    if initial_state is not None:
        initial_state = _as_float32(initial_state, plan)
        args.initial_states = initial_state.data_ptr()
    if settings.output_final_state:
        results.append(q.new_empty(plan.state_shape, dtype=torch.float32))
        args.final_states = results[-1].data_ptr()
    if settings.output_h:
        first_chunks = _lengths.first_chunks(starts)
        results.append(_chunk_states(plan, cu_seqlens is not None, lengths))
        args.first_chunks, args.chunk_states = first_chunks.data_ptr(), results[-1].data_ptr()
    plan.template.advance(args, q)
    return results


def run_backward(
    d_output: Tensor,
    d_final: Tensor | None,
    settings: Settings,
    inputs: Sequence[Tensor | None],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
) -> list[Tensor]:
    plan, present, _ = _find_plan(settings, inputs, cu_seqlens, cu_seqlens_cpu)
    stream = _call.current_stream(plan.device)
    args = plan.template.fill(present, stream)
    starts = _starts(plan, cu_seqlens, stream, reuse=False)
    args.cu_seqlens = starts.data_ptr()

    gradients = fake_backward(inputs, initial_state)
    d_output = _dense(d_output, present[0].dtype)
    addresses = {"output_gradient": d_output.data_ptr()}
    if d_final is not None:
        d_final = _dense(d_final, torch.float32)
        addresses["final_state_gradients"] = d_final.data_ptr()
    if initial_state is not None:
        initial_state = _as_float32(initial_state, plan)
        args.initial_states = initial_state.data_ptr()
        addresses["initial_state_gradients"] = gradients[-1].data_ptr()
    plan.template.backward(args, gradients[: len(present)], **addresses)
    return gradients


def fake_backward(inputs: Sequence[Tensor | None], initial_state: Tensor | None) -> list[Tensor]:
    gradients = [each.new_empty(each.shape) for each in inputs if each is not None]
    if initial_state is not None:
        gradients.append(initial_state.new_empty(initial_state.shape, dtype=torch.float32))
    return gradients


def _find_plan(
    settings: Settings,
    inputs: Sequence[Tensor | None],
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
) -> tuple[Plan, list[Tensor], list[int] | None]:
    """Also returns the inputs that are present, with a copy in place of any that the kernels
    cannot read, and the lengths if the host has them."""
    q, sequences, lengths = inputs[0], None, None
    assert q is not None
    if cu_seqlens is not None:
        _lengths.check_vector("cu_seqlens", cu_seqlens, q.device)
        sequences = cu_seqlens.shape[0] - 1
        lengths = _lengths.on_host(cu_seqlens, cu_seqlens_cpu, q.shape[:2].numel())
    bounds = (min(lengths), max(lengths)) if lengths else (0, 0)
    plan = _plan.find(settings, _call.layouts_of(inputs), sequences, bounds)
    if plan.needs_copy:
        inputs = [
            tensor.contiguous() if tensor is not None and name in plan.needs_copy else tensor
            for name, tensor in zip(settings.names, inputs, strict=True)
        ]
        plan = _plan.find(settings, _call.layouts_of(inputs), sequences, bounds)
    return plan, [each for each in inputs if each is not None], lengths


def _starts(plan: Plan, cu_seqlens: Tensor | None, stream: int, *, reuse: bool) -> Tensor:
    """A graph's memory, also while torch.compile warms one up, must not be kept for later calls."""
    if cu_seqlens is not None:
        return cu_seqlens.int().contiguous()
    if not reuse:
        return _lengths.even(plan.batch, plan.length, plan.device)
    if _lengths.is_capturing(plan.device):
        return _lengths.even_for_graph(plan.batch, plan.length, plan.device)
    return _lengths.even_for_stream(plan.batch, plan.length, plan.device, stream)


def _as_float32(state: Tensor, plan: Plan) -> Tensor:
    """The initial states, dense and aligned, in the type of the final ones."""
    count, shape = plan.sequences, plan.state_shape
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
    return _dense(state, torch.float32)


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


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
