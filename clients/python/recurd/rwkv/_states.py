"""A sequence's state in the forms that RWKV's users keep.

A running state is a list with three tensors for each block: the first token shift, the matrices,
and the second token shift. Its matrices are [H, K, V] in RWKV-6, but [H, V, K] in RWKV-7. A tuned
initial state has only the matrices, as [H, V, K] in both, named blocks.N.att.time_state.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurd._client import Sequence
from recurd._errors import InvalidError
from recurd.rwkv._network import Network


class State(NamedTuple):
    matrices: list[Tensor]  # each [H, K, V]
    shifts: Tensor  # [blocks, 2, width]


def tuned_name(block: int) -> str:
    return f"blocks.{block}.att.time_state"


def _checked(name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(value, Tensor | np.ndarray):
        raise InvalidError(f"{name} is of type {type(value).__name__}, but must be a tensor")
    tensor = torch.as_tensor(value).detach().to("cpu", torch.float32)
    if tuple(tensor.shape) not in (shape, (1, *shape)):
        raise InvalidError(
            f"{name} is {list(tensor.shape)}, but this model's is {list(shape)}: is the state "
            "another model's?"
        )
    if not tensor.isfinite().all():
        raise InvalidError(f"{name} holds an infinity or a NaN")
    return tensor.reshape(shape)


def parse(network: Network, given: Any) -> State:
    blocks, square = len(network.blocks), (network.heads, network.head_size, network.head_size)
    if isinstance(given, Mapping):
        names = [tuned_name(block) for block in range(blocks)]
        if (found := {name for name in given if str(name).endswith(".time_state")}) != set(names):
            raise InvalidError(
                f"a tuned state has {names[0]} to {names[-1]}; this has {len(found)} such tensors"
            )
        matrices = [_checked(name, given[name], square).mT for name in names]
        return State(matrices, torch.zeros(blocks, 2, network.width))
    if not isinstance(given, list | tuple) or len(given) != 3 * blocks:
        what = f"{len(given)} entries" if isinstance(given, list | tuple) else type(given).__name__
        raise InvalidError(f"a state of this model is a list of {3 * blocks} tensors, not {what}")
    parts = [
        _checked(f"entry {i}", each, square if i % 3 == 1 else (network.width,))
        for i, each in enumerate(given)
    ]
    shifts = torch.stack([torch.stack(parts[0::3]), torch.stack(parts[2::3])], dim=1)
    return State([each.mT if network.version == 7 else each for each in parts[1::3]], shifts)


def as_running(network: Network, state: State) -> list[Tensor]:
    parts = []
    for matrices, (first, second) in zip(state.matrices, state.shifts, strict=True):
        square = matrices.mT if network.version == 7 else matrices
        parts += [
            first.to(network.dtype).clone(),
            square.contiguous(),
            second.to(network.dtype).clone(),
        ]
    return parts


def as_tuned(state: State) -> dict[str, Tensor]:
    return {tuned_name(block): each.mT.contiguous() for block, each in enumerate(state.matrices)}


def flatten(state: State) -> Tensor:
    """As one tensor, for a conversation's record."""
    return torch.cat([each.flatten() for each in (*state.matrices, state.shifts)])


def unflatten(network: Network, flat: Tensor) -> State:
    blocks, square = len(network.blocks), (network.heads, network.head_size, network.head_size)
    shifts = 2 * blocks * network.width
    return State(list(flat[:-shifts].view(blocks, *square)), flat[-shifts:].view(blocks, 2, -1))


def get_shifts(network: Network, sequence: Sequence) -> Tensor:
    """The layers' spare bytes in a row are one unused vector, and then every block's two."""
    spare = bytearray().join(map(sequence.get_spare, range(len(network.blocks) + 1)))
    return torch.frombuffer(spare, dtype=torch.float32)[network.width :].view(-1, 2, network.width)


def get(network: Network, sequence: Sequence) -> State:
    matrices = [torch.from_numpy(sequence.get_state(each)) for each in range(len(network.blocks))]
    return State(matrices, get_shifts(network, sequence))


def put(network: Network, sequence: Sequence, state: State, position: int = 0) -> None:
    last = sequence.model.layers[-1]  # which only carries a token shift
    nothing = torch.zeros(last.value_heads, last.key_dim, last.value_dim)
    for layer, matrices in enumerate([*state.matrices, nothing]):
        sequence.set_state(layer, matrices, position=position)
    spare = torch.cat([torch.zeros(network.width), state.shifts.flatten()])
    for layer, part in enumerate(torch.split(spare, 2 * network.width)):
        sequence.set_spare(layer, part.numpy().tobytes())
