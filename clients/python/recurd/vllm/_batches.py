"""Turns vLLM's metadata for a step into calls of `recurd.ops.advance`: one for each kind of row.

Rows decode one token, verify a draft, or prefill. Nothing here waits for the device, and a step
that only decodes or verifies launches no kernel here, so a CUDA graph can replay it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """The rows of one kind."""

    tokens: slice | Tensor
    """Where their tokens lie in the step: a range, or else each one's position."""

    arguments: dict[str, Any]
    """Those of `recurd.ops.advance` that describe the rows."""


def of_gated_delta(step: Any) -> Iterator[Rows]:
    """Takes a GDNAttentionMetadata, which has either decoding rows or verifying ones."""
    tokens: slice | Tensor = slice(
        step.num_decode_tokens, step.num_decode_tokens + step.num_prefill_tokens
    )
    if step.num_decodes:
        yield _decodes(step.non_spec_state_indices_tensor[: step.num_decodes])
    if count := step.num_spec_decodes:
        drafted: slice | Tensor
        if not step.num_prefills:
            drafted = slice(step.num_actual_tokens)
        elif step.spec_sequence_masks_cpu[:count].all():
            end = step.num_spec_decode_tokens
            drafted, tokens = slice(end), slice(end, end + step.num_prefill_tokens)
        else:
            drafted, tokens = step.spec_token_indx, step.non_spec_token_indx
        yield _drafts(
            drafted,
            step.spec_state_indices_tensor[:count],
            step.spec_query_start_loc,
            step.num_accepted_tokens,
        )
    if step.num_prefills:
        rows = _prefills(
            step.num_prefill_tokens,
            step.prefill_state_indices,
            step.prefill_query_start_loc,
            step.prefill_has_initial_state,
            step.checkpoint,
        )
        yield Rows(tokens, rows)


def of_mamba2(step: Any) -> Iterator[Rows]:
    """Takes a Mamba2AttentionMetadata, whose prefilling rows come last."""
    end = step.num_decode_tokens
    if step.num_decodes and step.query_start_loc_d is None:
        yield _decodes(step.state_indices_tensor_d[:, 0])
    elif step.num_decodes:
        yield _drafts(
            slice(end),
            step.state_indices_tensor_d,
            step.query_start_loc_d,
            step.num_accepted_tokens,
        )
    if step.num_prefills:
        rows = _prefills(
            step.num_prefill_tokens,
            step.state_indices_tensor_p,
            step.query_start_loc_p,
            step.has_initial_states_p,
            step.checkpoint_meta,
        )
        yield Rows(slice(end, end + step.num_prefill_tokens), rows)


def _decodes(blocks: Tensor) -> Rows:
    return Rows(slice(blocks.shape[0]), {"indices": blocks})


def _drafts(tokens: slice | Tensor, blocks: Tensor, starts: Tensor, accepted: Tensor) -> Rows:
    """`blocks` has a column for each token of a draft."""
    count = blocks.shape[0]
    arguments = {
        "indices": blocks,
        "cu_seqlens": starts[: count + 1],
        "num_accepted_tokens": accepted[:count],
    }
    return Rows(tokens, arguments)


def _prefills(
    token_count: int, blocks: Tensor, starts: Tensor, has_state: Tensor, checkpoint: Any
) -> dict[str, Any]:
    count = blocks.shape[0]
    arguments: dict[str, Any] = {
        "indices": blocks,
        "cu_seqlens": starts,
        "has_initial_state": has_state,
    }
    if count == 1:  # known lengths spare the launches that only other lengths need
        arguments["shortest"] = arguments["longest"] = token_count
    if checkpoint is not None:  # its first entries may belong to decoding rows
        arguments["checkpoint_tokens"] = checkpoint.checkpoint_offsets[-count:]
        arguments["checkpoint_indices"] = checkpoint.state_indices[-count:]
    return arguments
