"""vLLM's CPU platform, less its compiled library, which the CUDA wheel does not have."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform

# The CPU worker binds its memory to a NUMA node through that library.
_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, *args, **keywords):
        return "cpu_platform.attention.Backend"

    @classmethod
    def get_device_communicator_cls(cls):
        """The base class sends through gloo."""
        module = "vllm.distributed.device_communicators.base_device_communicator"
        return f"{module}.DeviceCommunicatorBase"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keeps a GPU's defaults: async scheduling, one worker in the engine's process, forks."""
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        kept = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = kept
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
