"""Where a call's sequences and chunks begin. Nothing here reads a value from a GPU."""

import functools
import itertools
from collections.abc import Sequence

import torch

from recurd._descriptors import PARAMETERS
from recurd._errors import InvalidError

CHUNK_TOKENS = 64

_MAX_STEPS = 4096
_steps: dict[torch.device, torch.Tensor] = {}  # never dropped, since graphs read them


def check_vector(name: str, cu_seqlens: torch.Tensor, device: torch.device) -> None:
    if cu_seqlens.dtype not in (torch.int32, torch.int64) or cu_seqlens.dim() != 1:
        raise InvalidError(
            f"{name} is {cu_seqlens.dtype} {list(cu_seqlens.shape)}, but must be 1-D int32 or int64"
        )
    if cu_seqlens.shape[0] == 0:
        raise InvalidError(f"{name} is empty, but must begin with 0")
    if cu_seqlens.device != device:
        raise InvalidError(f"{name} is on {cu_seqlens.device}, but must be on {device}")


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def on_host(
    cu_seqlens: torch.Tensor, cu_seqlens_cpu: torch.Tensor | None, tokens: int
) -> list[int] | None:
    """The lengths, if the host has them. A graph may be replayed with others, so it never does."""
    if cu_seqlens_cpu is not None:
        check_vector("cu_seqlens_cpu", cu_seqlens_cpu, torch.device("cpu"))
        if cu_seqlens_cpu.shape != cu_seqlens.shape:
            raise InvalidError(
                f"cu_seqlens_cpu has {len(cu_seqlens_cpu)} entries, but cu_seqlens has "
                f"{len(cu_seqlens)}"
            )
    known = cu_seqlens if cu_seqlens.is_cpu else cu_seqlens_cpu
    if known is None or is_capturing(cu_seqlens.device):
        return None
    starts = known.tolist()
    lengths = [end - start for start, end in itertools.pairwise(starts)]
    if starts[0] != 0 or starts[-1] > tokens or min(lengths, default=0) < 0:
        shown = str(starts[:16]) + ("..." if len(starts) > 16 else "")
        raise InvalidError(f"cu_seqlens must rise from 0 to at most {tokens}, but is {shown}")
    return lengths


def even(batch: int, length: int, device: torch.device) -> torch.Tensor:
    """cu_seqlens for a batch of equal lengths."""
    if length == 0:
        return torch.zeros(batch + 1, dtype=torch.int32, device=device)
    return torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=device)


@functools.lru_cache(maxsize=256)
def even_for_stream(batch: int, length: int, device: torch.device, stream: int) -> torch.Tensor:
    """Saves a launch. Only the stream that filled a tensor is sure to find it filled."""
    if length == 1 and device not in _steps:
        _steps[device] = even(_MAX_STEPS, 1, device)
    return even(batch, length, device)


def even_for_graph(batch: int, length: int, device: torch.device) -> torch.Tensor:
    """Saves a decode graph a launch in every layer, if a step has run before, as a warm-up does."""
    if length == 1 and batch <= _MAX_STEPS and device in _steps:
        return _steps[device][: batch + 1]
    return even(batch, length, device)


def chunks(length: int) -> int:
    return (length + CHUNK_TOKENS - 1) // CHUNK_TOKENS


def most_chunks(tokens: int, sequences: int) -> int:
    """A sequence's first token begins a chunk, and any other chunk takes 64 more."""
    firsts = torch.sym_min(tokens, sequences)  # type: ignore[no-untyped-call]
    return firsts + (tokens - firsts) // CHUNK_TOKENS  # type: ignore[no-any-return]


def first_chunks(cu_seqlens: torch.Tensor) -> torch.Tensor:
    counts = (cu_seqlens.diff() + (CHUNK_TOKENS - 1)) // CHUNK_TOKENS
    return counts.cumsum(0, dtype=torch.int32) - counts


def reverse_inputs(
    names: Sequence[str], inputs: Sequence[torch.Tensor | None], cu_seqlens: torch.Tensor | None
) -> tuple[torch.Tensor | None, ...]:
    """Turns each sequence's tokens around. Tokens past the last sequence stay where they are."""
    lead = inputs[0]
    if lead is None or any(
        each is not None
        and name not in PARAMETERS
        and (each.dim() < 3 or each.shape[1] != lead.shape[1])
        for name, each in zip(names, inputs, strict=True)
    ):
        return tuple(inputs)  # which the call will refuse, naming the cause
    tokens = torch.arange(lead.shape[1], device=lead.device)
    if cu_seqlens is None:
        order = tokens.flip(0)
    else:
        check_vector("cu_seqlens", cu_seqlens, lead.device)
        starts = cu_seqlens.long().contiguous()
        after = torch.searchsorted(starts, tokens, right=True).clamp(max=starts.shape[0] - 1)
        mirrored = starts[after - 1] + starts[after] - 1 - tokens
        order = torch.where(tokens < starts[-1], mirrored, tokens).clamp(0, lead.shape[1] - 1)
    return tuple(
        each if each is None or name in PARAMETERS else each.index_select(1, order.to(each.device))
        for name, each in zip(names, inputs, strict=True)
    )
