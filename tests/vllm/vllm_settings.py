"""The environment and the options of every vLLM in the tests. Import this before vLLM or Triton."""

import os
import sys
from pathlib import Path

ON_GPU = os.environ.get("RECURD_TEST_DEVICE", "cpu").startswith("cuda")
_HERE = Path(__file__).resolve().parent

# vLLM listens on the loopback interface only, and neither reports nor downloads anything.
os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a test can then reach the scheduler and the worker
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_KIMI_K3_GEMM_AR": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # lets a test send a function to the workers
}
if not ON_GPU:
    os.environ |= {
        "TRITON_INTERPRET": "1",  # also turns on the platform in plugins/
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",  # vLLM compiles a few small functions even in eager mode
        "VLLM_CPU_CI_ENV": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }

_paths = [str(_HERE / "plugins"), str(_HERE)]
if _paths[0] not in sys.path:
    sys.path[:0] = _paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*_paths, os.environ.get("PYTHONPATH", "")])

OPTIONS = {
    "max_model_len": 2048,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 2048,
    "mamba_ssm_cache_dtype": "float32",
    "enable_prefix_caching": True,
    "gpu_memory_utilization": 0.05,
    "kernel_config": {
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
        "enable_jit_warmup": False,
    },
}
if ON_GPU:
    OPTIONS |= {
        "dtype": "bfloat16",
        "kv_cache_memory_bytes": 256 << 20,
        "attention_backend": "TRITON_ATTN",
        "gdn_prefill_backend": "triton",  # FlashInfer's needs a compiler and minutes
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }
else:
    OPTIONS |= {
        "dtype": "float16",  # the interpreter has no bfloat16
        "kv_cache_memory_bytes": 16 << 20,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
    }
