"""A vLLM platform on which vLLM's CUDA wheel runs without a GPU or a compiler.

The scheduler, the cache managers, the GPU model runner and the connectors are vLLM's own, and so
are its Triton kernels, which Triton interprets. Only attention is replaced. There are no CUDA
graphs. vLLM calls both functions in each of its processes; they do nothing in a test on a GPU.
"""

import functools
import os

_IS_ON = os.environ.get("TRITON_INTERPRET") == "1"


def choose():
    return "cpu_platform.platform.InterpretedPlatform" if _IS_ON else None


@functools.cache
def prepare():
    """Tuning a kernel takes minutes on a GPU, and the interpreter cannot time one at all."""
    from triton.runtime.autotuner import Autotuner

    construct = Autotuner.__init__

    def with_one_config(self, kernel, names, configs, *args, **keywords):
        # The interpreter's time goes by programs, and BH is the number of heads in each.
        most_heads = max(configs, key=lambda config: config.kwargs.get("BH", 0))
        construct(self, kernel, names, [most_heads if _IS_ON else configs[0]], *args, **keywords)

    Autotuner.__init__ = with_one_config
    if _IS_ON:
        from . import interpreter

        interpreter.install()

    from vllm import ModelRegistry

    ModelRegistry.register_model("Qwen3NextForCausalLM", "cpu_platform.models:DenseQwen3Next")
