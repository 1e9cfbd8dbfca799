"""Times the steps of one vLLM engine at Qwen3.5-9B's shape, with dummy weights.

Decode steps run in CUDA graphs, with async scheduling. For each load this prints, in milliseconds
a step: the time on the clock, the time for which the GPU ran kernels, and the part of that in the
recurrent layers' convolution and recurrence.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

KERNELS: dict[str, dict[str, Any]] = {
    "default": {},
    "replayssm": {"use_replayssm": True},
    "recurd": {"additional_config": {"recurd_kernels": True}},
}
BATCHES = (1, 8, 64, 256)
PREFILLS = (512, 8192)
PROMPT_TOKENS = 16
STEPS = 32  # a multiple of the period at which recurd and ReplaySSM write their states
RECURRENT = re.compile(
    "recurd|delta|chunk_|conv1d|prefill_conv|post_conv|recompute_w_u|solve_tril|merge_16|l2norm"
    "|replay|gather_initial_states|scatter_states"
)
SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
CACHE_BYTES_PER_LAYER = 768 << 20  # holds the largest batch

_request_ids = map(str, itertools.count())


def start(kernels: str, layers: int) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the profiler sees only this process
    import vllm

    config = transformers.Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"], num_hidden_layers=layers, **SHAPE
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        llm = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            mamba_ssm_cache_dtype="float32",
            max_model_len=max(PREFILLS) + 1,
            max_num_batched_tokens=max(PREFILLS),
            max_num_seqs=max(BATCHES),
            kv_cache_memory_bytes=layers * CACHE_BYTES_PER_LAYER,
            gpu_memory_utilization=0.05,
            enable_prefix_caching=False,
            attention_backend="TRITON_ATTN",
            gdn_prefill_backend="triton",
            compilation_config={
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "cudagraph_capture_sizes": list(BATCHES),
            },
            kernel_config={
                "enable_flashinfer_autotune": False,
                "enable_cutedsl_warmup": False,
                "enable_jit_warmup": False,
            },
            **KERNELS[kernels],
        )
    return llm.llm_engine


def submit(engine: Any, prompt_tokens: int, new_tokens: int) -> str:
    import vllm

    request_id = next(_request_ids)
    prompt = {"prompt_token_ids": torch.randint(10_000, (prompt_tokens,)).tolist()}
    sampling = vllm.SamplingParams(
        temperature=0,
        max_tokens=new_tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
    )
    engine.add_request(request_id, prompt, sampling)
    return request_id


def drain(engine: Any) -> None:
    while engine.has_unfinished_requests():
        engine.step()


def clock_ms(work: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began)


def kernel_ms(work: Callable[[], None]) -> dict[str, float]:
    """By name. A kernel may start before the one ahead of it ends; that overlap counts once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        clock_ms(work)
    spans = [
        (event.start_ns(), event.end_ns(), event.name())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    ]
    times: dict[str, float] = collections.defaultdict(float)
    busy_until = 0
    for began, ended, name in sorted(spans):
        times[name] += max(ended - max(began, busy_until), 0) / 1e6
        busy_until = max(busy_until, ended)
    return times


def report(load: str, work: Callable[[], None], steps: int, is_verbose: bool) -> None:
    """Runs `work` five times: to warm up, three times by the clock, and under the profiler."""
    work()
    clock = min(clock_ms(work) for _ in range(3))
    times = kernel_ms(work)
    recurrent = {name: ms for name, ms in times.items() if RECURRENT.search(name)}
    row = (clock, sum(times.values()), sum(recurrent.values()))
    print(f"{load:16}" + "".join(f"{ms / steps:11.3f}" for ms in row), flush=True)
    for name, ms in times.items() if is_verbose else ():
        print(f"{ms / steps:{49 if name in recurrent else 38}.3f}  {name[:70]}")


def time_decode(engine: Any, batch: int, is_verbose: bool) -> None:
    def work() -> None:
        for _ in range(STEPS):
            engine.step()

    requests = [submit(engine, PROMPT_TOKENS, 6 * STEPS) for _ in range(batch)]
    report(f"decode {batch}", work, STEPS, is_verbose)
    if len(engine.engine_core.engine_core.scheduler.running) != batch:
        raise RuntimeError(f"vLLM's cache does not hold {batch} requests")
    engine.abort_request(requests)


def time_prefill(engine: Any, tokens: int, is_verbose: bool) -> None:
    def work() -> None:
        submit(engine, tokens, 1)
        drain(engine)

    report(f"prefill {tokens}", work, 1, is_verbose)


def time_all(engine: Any, is_verbose: bool) -> None:
    print(f"{'':16}{'clock':>11}{'kernels':>11}{'recurrent':>11}")
    for batch in reversed(BATCHES):
        time_decode(engine, batch, is_verbose)
    for tokens in PREFILLS:
        time_prefill(engine, tokens, is_verbose)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", choices=KERNELS)
    parser.add_argument("--layers", type=int, default=32, help="a multiple of 4")
    parser.add_argument("--verbose", action="store_true", help="list the kernels")
    arguments = parser.parse_args()
    time_all(start(arguments.kernels, arguments.layers), arguments.verbose)


if __name__ == "__main__":
    main()
