"""What the operators' functions share: one PyTorch operator each, and one way to call it."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from recurd._descriptors import OPERANDS
from recurd._errors import InvalidError, UnsupportedError
from recurd.ops import _call, _launch, _lengths
from recurd.ops._plan import Settings

Results = tuple[Tensor, Tensor | None]
"""The output, and the final state if it was asked for."""

_STATE_TENSORS = ("initial_state", "cu_seqlens", "cu_seqlens_cpu")
_CHOICES = ("recurrent", "auto_cp", "state_v_first", "output_final_state", "output_h")
_SCHEMA_TYPES = {"number": "float?", "count": "int", "flag": "bool"}


class Operator:
    """Registers `torch.ops.recurd.NAME`, through which autograd and tracers see a call, and its
    backward pass `NAME_backward`, which takes two gradients and then the same arguments.

    `inputs` and `options` name the operands in the order in which the functions pass them, which
    begins with the query, the key and the value.
    """

    def __init__(self, name: str, inputs: tuple[str, ...], *options: str) -> None:
        self._name = name
        self._inputs = inputs
        self._tensors = (*inputs, *_STATE_TENSORS)
        self._options = options
        self._option_roles = tuple(OPERANDS[name][each].role for each in options)
        self._main = tuple(OPERANDS[name][each].main_type for each in inputs)
        schema = [
            *(f"Tensor{'?' * (i >= 3)} {each}" for i, each in enumerate(self._tensors)),
            *(f"{_SCHEMA_TYPES[OPERANDS[name][each].role]} {each}" for each in options),
            *(f"bool {each}" for each in _CHOICES),
        ]
        self._traced = _register(
            name,
            schema,
            lambda *each: _launch.run(*self._unpack(each), direct=False),
            lambda *each: _launch.fake(*self._unpack(each)),
        )
        self._traced_backward = _register(
            f"{name}_backward",
            ["Tensor d_output", "Tensor? d_final", *schema],
            lambda *each: _launch.run_backward(each[0], each[1], *self._unpack(each[2:])),
            lambda *each: _launch.fake_backward(*self._unpack(each[2:])[1:3]),
        )
        torch.library.register_autograd(self._traced, self._backward, setup_context=self._save)
        torch.library.register_autograd(self._traced_backward, _refuse_second_derivatives)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        """The backward pass needs only the arguments."""
        settings = self._unpack(inputs)[0]
        ctx.save_for_backward(*inputs[: len(self._tensors)])
        ctx.choices, ctx.output_shape = inputs[len(self._tensors) :], output[0].shape
        ctx.has_final_state = settings.output_final_state
        ctx.set_materialize_grads(False)
        if settings.output_h:
            ctx.mark_non_differentiable(output[-1])

    def _backward(self, ctx: Any, given: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        d_output = tensors[0].new_zeros(ctx.output_shape) if given[0] is None else given[0]
        d_final = given[1] if ctx.has_final_state else None
        found = iter(self._traced_backward(d_output, d_final, *tensors, *ctx.choices))
        gradients = [
            None if each is None else next(found).to(each.dtype)
            for each in tensors[: len(self._inputs) + 1]
        ]
        return *gradients, None, None, *[None] * len(ctx.choices)

    def _unpack(
        self, arguments: tuple[Any, ...]
    ) -> tuple[Settings, tuple[Tensor | None, ...], Tensor | None, Tensor | None, Tensor | None]:
        count, choices = len(self._inputs), -len(_CHOICES)
        state, cu_seqlens, cu_seqlens_cpu = arguments[count : count + 3]
        named = zip(self._options, arguments[count + 3 : choices], strict=True)
        options = tuple([option for option in named if option[1] is not None])
        settings = Settings(self._name, self._inputs, options, *arguments[choices:])
        return settings, arguments[:count], state, cu_seqlens, cu_seqlens_cpu

    def _run(
        self,
        tensors: tuple[Tensor | None, ...],
        options: tuple[object, ...],
        choices: tuple[object, ...],
    ) -> list[Tensor]:
        """The arguments are in the schema's order."""
        direct = _call.screen(self._tensors, tensors, differentiable=True)
        if tensors[0] is None or tensors[1] is None or tensors[2] is None:
            raise InvalidError(f"{', '.join(self._inputs[:3])} must be tensors, but one is None")
        typed = zip(self._options, self._option_roles, options, strict=True)
        arguments = (*tensors, *[_convert(*each) for each in typed], *[bool(on) for on in choices])
        if direct:
            return _launch.run(*self._unpack(arguments), direct=True)
        results: list[Tensor] = self._traced(*arguments)
        return results

    def chunk(
        self,
        inputs: tuple[Tensor | None, ...],
        options: tuple[object, ...],
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
        cu_seqlens_cpu: Tensor | None,
        keywords: dict[str, Any],
    ) -> Any:
        """Runs whichever kernel suits the lengths. With `output_h` there is a third result,
        which `return_intermediate_states` gives in the type of k.

        `keywords` are those that every chunk_ function takes, whether or not it names them.
        """
        keywords = dict(keywords)
        output_h, auto_cp = keywords.pop("output_h", False), keywords.pop("auto_cp", True)
        intermediate = keywords.pop("return_intermediate_states", False)
        output_h = output_h or intermediate
        _check_chunk_size(keywords.pop("chunk_size", None), output_h)
        if keywords.pop("cp_context", None) is not None:
            raise UnsupportedError("cp_context is not supported: a sequence cannot span devices")
        if cu_seqlens is None and cu_seqlens_cpu is not None:
            raise InvalidError("cu_seqlens_cpu has no effect without cu_seqlens")
        results = self._run(
            (*inputs, initial_state, cu_seqlens, cu_seqlens_cpu),
            options,
            (False, auto_cp, _read_layout(keywords), output_final_state, output_h),
        )
        final_state = results[1] if output_final_state else None
        if not output_h:
            return results[0], final_state
        return (
            results[0],
            final_state,
            results[-1].to(results[0].dtype) if intermediate else results[-1],
        )

    def recurrent(
        self,
        inputs: tuple[Tensor | None, ...],
        options: tuple[object, ...],
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
        keywords: dict[str, Any],
        *,
        reverse: bool = False,
        out: Tensor | None = None,
    ) -> Results:
        """Goes token by token. Inputs of the main type may differ in it; the output takes v's."""
        v, v_first = inputs[2], _read_layout(keywords)
        mixed = _are_mixed([each for each, main in zip(inputs, self._main, strict=True) if main])
        if mixed:
            inputs = tuple(
                each.float() if main and each is not None else each
                for each, main in zip(inputs, self._main, strict=True)
            )
        if reverse:
            _call.screen(
                self._tensors, (*inputs, initial_state, cu_seqlens, None), differentiable=True
            )
            inputs = _lengths.reverse_inputs(self._inputs, inputs, cu_seqlens)
        results = self._run(
            (*inputs, initial_state, cu_seqlens, None),
            options,
            (True, False, v_first, output_final_state, False),
        )
        o = _lengths.reverse_inputs(("o",), results[:1], cu_seqlens)[0] if reverse else results[0]
        assert o is not None and v is not None
        if out is not None:
            _call.screen(("out",), (out,), differentiable=True)
            if out.shape != o.shape:
                raise InvalidError(
                    f"out has the shape {list(out.shape)}, but must have {list(o.shape)}"
                )
            o = out.copy_(o)
        elif mixed:
            o = o.to(v.dtype)
        return o, results[1] if output_final_state else None


def _register(
    name: str, schema: list[str], run: Callable[..., object], fake: Callable[..., object]
) -> Any:
    full_name, tags = f"recurd::{name}", (torch.Tag.pt2_compliant_tag,)
    torch.library.define(full_name, f"({', '.join(schema)}) -> Tensor[]", tags=tags)
    torch.library.impl(full_name, ("cpu", "cuda"), run)
    torch.library.register_fake(full_name, fake)
    return getattr(torch.ops.recurd, name).default


def _refuse_second_derivatives(*_: object) -> NoReturn:
    raise UnsupportedError("recurd's backward passes have no gradients of their own")


def _convert(name: str, role: str, value: object) -> float | None:
    if role == "flag":
        return bool(value)
    if value is None and role == "number":
        return None
    if role == "count" and isinstance(value, (int, np.integer)):
        return int(value)
    if role == "number" and isinstance(value, (int, float, np.floating)):
        return float(value)
    wanted = "an integer" if role == "count" else "a number"
    raise InvalidError(f"{name} is of type {type(value).__name__}, but must be {wanted}")


def _check_chunk_size(size: object, output_h: bool) -> None:
    """It only tunes flash-linear-attention's kernels, unless the chunks' states are asked for."""
    if size is None or size == _lengths.CHUNK_TOKENS:
        return
    if not isinstance(size, int) or size < 1 or size & (size - 1):
        raise InvalidError(f"chunk_size is {size!r}, but must be a power of 2")
    if output_h:
        raise UnsupportedError(f"chunk_size is {size}, but states are given only every 64 tokens")


def _read_layout(keywords: dict[str, Any]) -> bool:
    """Returns `state_v_first`, which once had another name. Refuses any unknown keyword."""
    v_first = keywords.get("state_v_first", False)
    for name, value in keywords.items():
        if name == "transpose_state_layout":
            if v_first:
                raise InvalidError("give state_v_first or transpose_state_layout, but not both")
            if not torch.compiler.is_compiling():
                message = "transpose_state_layout is now called state_v_first"
                warnings.warn(message, DeprecationWarning, stacklevel=4)
            v_first = value
        elif name not in ("head_first", "state_v_first"):
            raise InvalidError(f"there is no keyword {name!r}")
        elif name == "head_first" and value:
            raise UnsupportedError("head_first is not supported: tensors must be [B, T, H, D]")
    return bool(v_first)


def _are_mixed(tensors: list[Tensor | None]) -> bool:
    """Whether their types differ, but float32 holds them all. Any other mix gets refused."""
    types = [getattr(each, "dtype", None) for each in tensors if each is not None]
    if not types or types.count(types[0]) == len(types):
        return False
    return all(each in _launch.FLOAT_TYPES for each in types)


def check_gate(use_gate_in_kernel: bool, A_log: object, dt_bias: object) -> None:
    if not use_gate_in_kernel and (A_log is not None or dt_bias is not None):
        raise InvalidError("A_log and dt_bias have no effect without use_gate_in_kernel=True")
