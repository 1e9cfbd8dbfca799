"""A daemon that a test can kill or freeze, and a connected engine whose replies are checked.

The functions that take `llm` run in the engine's process.
"""

import collections
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import engines
import pytest
import tiny_models
import torch
from operating import BIN
from vllm_settings import ON_GPU

import recurd

# Over 400 prompts, transformers in bf16 and in fp16 is up to 0.21 and 0.036 from itself in fp32.
TOLERANCE = 0.3 if ON_GPU else 0.05
KERNELS = {"additional_config": {"recurd_kernels": True}}
DRAFTS = {
    "speculative_config": {
        "method": "ngram_gpu",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
}
PATIENT = {"lookup_timeout": 120, "transfer_timeout": 600}


class Daemon:
    """It keeps its address and its state directory from one start to the next."""

    def __init__(self, *more):
        """`more` is added to the default options."""
        self._more = more
        self.folder = Path(tempfile.mkdtemp(prefix="recurd-test-", dir="/tmp"))
        self.url = f"ipc://{self.folder}/socket"
        self.process = None
        self.start()

    def start(self, *options):
        options = options or (
            f"--state-dir={self.folder}/states",
            "--host-memory=256M",
            *self._more,
        )
        command = [BIN / "recurd", f"--listen={self.url}", "--device=cpu", "--device-memory=64M"]
        self.process = subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline().startswith("listening on ")

    def kill(self):
        with self.process:
            self.process.kill()

    def restart(self, *options):
        self.kill()
        self.start(*options)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def prefixes(self):
        with recurd.connect(self.url) as client:
            return client.prefixes()

    def files(self):
        """The checkpoints that have reached the disk."""
        return list((self.folder / "states").glob("*.prefix.safetensors"))

    def stats(self):
        with recurd.connect(self.url) as client:
            return client.stats()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder)


def transfer_config(daemon, **options):
    extra = {"url": daemon.url} | PATIENT | options
    return {
        "kv_connector": "RecurdConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


def core(llm):
    return llm.llm_engine.engine_core.engine_core


def half(llm):
    return core(llm).scheduler.connector.scheduler


def worker(llm):
    """Of an engine with one rank."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group().worker


def settle(llm):
    """Steps until no transfer is left, as a server does by itself. No block may then be in use."""
    while core(llm).scheduler.has_requests() or core(llm).batch_queue:
        llm.llm_engine.step()
        time.sleep(0.001)
    pool = core(llm).scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
    assert not half(llm)._requests and not half(llm)._checkpoints._stops


def forget(llm):
    """Empties vLLM's own cache, and fills its blocks with NaN, as other requests' states could."""
    assert llm.reset_prefix_cache()
    llm.collective_rpc(_spoil_cache)


@torch.inference_mode()
def _spoil_cache(vllm_worker):
    for cache in vllm_worker.model_runner.kv_caches:
        cache.view(torch.uint8)[1:].fill_(255)  # the first block pads batches


def block_size(llm):
    return llm.llm_engine.vllm_config.cache_config.block_size


def counts(llm):
    """The connector's operations by outcome, and its bytes and tokens, from vLLM's metrics."""
    found = collections.Counter()
    for metric in llm.get_metrics():
        if metric.name.startswith("vllm:recurd_") and hasattr(metric, "value"):
            labels = [metric.labels[x] for x in ("operation", "outcome") if x in metric.labels]
            found[" ".join([metric.name.removeprefix("vllm:recurd_"), *labels])] = metric.value
    return found


def _generate_and_settle(llm, prompts, count, **sampling):
    replies = engines.generate(llm, prompts, count, **sampling)
    settle(llm)
    return replies


class Connected(engines.Engine):
    """Every reply's log-probabilities are compared with transformers' for the whole text."""

    def __init__(self, folder, daemon, connector=None, **options):
        transfers = transfer_config(daemon, **connector or {})
        super().__init__(folder, kv_transfer_config=transfers, disable_log_stats=False, **options)
        self.folder, self.daemon = folder, daemon
        self.block_size = self.call(block_size)

    def check(self, prompt, reply):
        expected = tiny_models.reference_logprobs(self.folder, prompt, reply.tokens)
        assert reply.logprobs == pytest.approx(expected, abs=TOLERANCE)
        return reply

    def ask_all(self, prompts, count=2, salt=None, **sampling):
        inputs = [{"prompt_token_ids": x} | ({"cache_salt": salt} if salt else {}) for x in prompts]
        replies = self.call(_generate_and_settle, inputs, count, **sampling)
        return [self.check(*pair) for pair in zip(prompts, replies, strict=True)]

    def ask(self, prompt, count=2, **keywords):
        """Only the daemon can give a hit, since vLLM's own cache is emptied first."""
        self.call(forget)
        return self.ask_all([prompt], count, **keywords)[0]

    def counts(self):
        return self.call(counts)
