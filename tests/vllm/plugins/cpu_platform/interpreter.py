"""Makes vLLM's recurrent layers take their GPU path, and their Triton kernels run interpreted."""

import importlib
import inspect
import sys
from unittest import mock

import triton.language as tl
from triton.runtime.interpreter import GridExecutor
from vllm.platforms import current_platform

from . import shortcuts

_MAMBA = "vllm.model_executor.layers.mamba"
_KERNEL_PACKAGES = ("vllm.third_party.flash_linear_attention.ops", f"{_MAMBA}.ops")


def install():
    _copy_grid_arguments()
    _take_gpu_paths()
    shortcuts.install()
    for name, module in list(sys.modules.items()):
        if name.startswith(_KERNEL_PACKAGES):
            _adapt_kernels(module)


def _copy_grid_arguments():
    """Some of vLLM's grid functions add to their argument, which the kernel would then be given."""
    construct = GridExecutor.__init__

    def with_copy(self, kernel, names, grid, *args):
        safe_grid = (lambda arguments: grid(dict(arguments))) if callable(grid) else grid
        construct(self, kernel, names, safe_grid, *args)

    GridExecutor.__init__ = with_copy


def _take_gpu_paths():
    # Three modules choose C++ kernels if they are imported on a CPU. What they import must know.
    for name in ("vllm._custom_ops", "vllm.v1.attention.backends.utils"):
        importlib.import_module(name)
    with mock.patch.object(type(current_platform), "is_cpu", lambda self: False):
        for name in ("causal_conv1d", "mamba_ssm", "ssd_combined"):
            importlib.import_module(f"{_MAMBA}.ops.{name}")

    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
    from vllm.model_executor.layers.mamba.ops import ssu_dispatch

    layer = qwen_gdn_linear_attn.QwenGatedDeltaNetAttention
    qwen_gdn_linear_attn.current_platform = mock.Mock(wraps=current_platform, is_cpu=lambda: False)
    layer._warmup_prefill_kernels = lambda *args, **keywords: None
    ssu_dispatch._BACKEND_REGISTRY[ssu_dispatch.MambaBackendEnum.CPU] = (
        ssu_dispatch.TritonSSUBackend
    )


class _LoopIndex(int):
    """A compiled kernel's loop index is a tensor, which can be cast."""

    def to(self, dtype):
        return self


def _adapt_kernels(module):
    module.range = lambda *bounds: map(_LoopIndex, range(*bounds))
    # The interpreter replaces the functions of `tl` at each launch, so an alias such as
    # `exp = tl.exp` has to look its function up at each call.
    for alias, function in list(vars(module).items()):
        if inspect.isfunction(function) and getattr(tl, function.__name__, None) is function:
            setattr(module, alias, _late_bound(function.__name__))


def _late_bound(name):
    return lambda *args, **keywords: getattr(tl, name)(*args, **keywords)
