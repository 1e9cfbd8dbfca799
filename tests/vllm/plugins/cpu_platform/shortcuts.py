"""Spares vLLM and Triton's interpreter work that no result depends on. The layers stay as they are.

Together these make a step several times as fast.
"""

import dataclasses
import functools
import gc
import os
import time

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def install():
    _spare_vllm()
    _spare_patching()
    _spare_types()


def _spare_vllm():
    from vllm.v1.worker import mamba_utils
    from vllm.v1.worker.gpu.sample import logprob

    mamba_utils._TEMPORAL_TILES = 1  # the interpreter runs the tiles of a copy one after another
    logprob.compute_token_logprobs = lambda logits, ids: (
        logits.float().log_softmax(-1).gather(-1, ids.long())
    )
    os.sched_yield = lambda: time.sleep(0.001)  # ranks spin while they wait for each other
    gc.collect = lambda generation=2: 0  # a start collects four times, only to measure its memory


def _spare_patching():
    """The interpreter replaces the functions of `tl` at each call, and then restores them."""

    def patch(owner, name, function, builder, scope):
        def interpreted(*args, **keywords):
            keywords["_semantic"] = interpreter.interpreter_semantic
            return function(*args, **keywords)

        scope.set_attr(owner, name, interpreted)

    interpreter._patch_attr = patch
    interpreter._LangPatchScope.restore = lambda scope: None
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _spare_types():
    """Most of an operation's time goes to working out its types, which are the same each time."""
    numpy_type = interpreter._get_np_dtype
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    broadcast = TritonSemantic.broadcast_impl_value
    numpy_types, blocks, tensors = {}, {}, {}

    def get_numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def construct_block(self, element_ty, shape):
        key = (element_ty.name, *map(int, shape))
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def construct_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self) | {"sizes": [*map(int, self.shape)]}
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype = get_numpy_type
    tl.block_type.__init__, tl.tensor.__init__ = construct_block, construct_tensor
    TritonSemantic.broadcast_impl_value = lambda self, left, right: (
        (left, right) if left.sizes == right.sizes else broadcast(self, left, right)
    )
