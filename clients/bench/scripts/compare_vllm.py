#!/usr/bin/env python3
"""Times vLLM with and without recurd's connector, at Qwen3.5-9B's shape with random weights.

restart  The first token of a long conversation in an engine that has never seen it: computed,
         loaded from the daemon's memory, and loaded from a cold disk.
turns    Conversations take turns, four times as many as vLLM's own cache holds: on stock vLLM, with
         vLLM's offloading, with the connector, and with the connector and recurd's kernels. The
         daemon has as much memory as the offloading.
misses   The throughput of prompts that never hit, on stock vLLM and with the connector.

All the engines share the GPU's memory, at about 23 GiB each. The daemon runs on the CPU.
"""

from __future__ import annotations

import argparse
import json
import mmap
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import transformers
from time_vllm import SHAPE
from vllm_engines import Engine, Round, empty_cache, recurd_counts, run_round

import recurd

ENGINES_OF_PARTS = {
    "restart": ["stock", "connector", "both"],
    "turns": ["stock", "offloading", "connector", "both"],
    "misses": ["stock", "connector"],
}
QUESTION_TOKENS = 64
READ_BYTES = 16 << 20

_random = random.Random(0)


def text(length: int) -> list[int]:
    return _random.choices(range(3, 90), k=length)


def checkpoint_bytes(tokens: int, layers: int, states: int = 1) -> int:
    """Of four layers, one has 4 KiB of KV for a token, and three have 2.1 MB of state each."""
    return layers // 4 * (tokens * 4096 + states * 3 * 2_146_304)


class Daemon:
    """It keeps its address and its disk from one start to the next."""

    def __init__(self, folder: Path, memory_gib: int) -> None:
        self.states, self.url = folder / "states", f"ipc://{folder}/socket"
        self._memory_gib = memory_gib
        self.start()

    def start(self) -> None:
        self.client = recurd.serve(
            listen=self.url,
            device="cpu",
            device_memory="1G",
            host_memory=f"{self._memory_gib - 1}G",
            state_dir=self.states,
        )

    def drop_disk_cache(self) -> None:
        os.sync()
        for path in self.files():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def files(self) -> list[Path]:
        return [each for each in self.states.rglob("*") if each.is_file()]


def disk_rate(files: list[Path]) -> float:
    """Bytes a second, with eight threads that read without the page cache."""

    def read(path: Path) -> int:
        descriptor, total = os.open(path, os.O_RDONLY | os.O_DIRECT), 0
        with mmap.mmap(-1, READ_BYTES) as buffer:
            while (count := os.readv(descriptor, [buffer])) == READ_BYTES:
                total += count
        os.close(descriptor)
        return total + count

    start = time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        return sum(threads.map(read, files)) / (time.perf_counter() - start)


def first_token(engine: Engine, prompt: list[int]) -> tuple[float, int]:
    engine.call(empty_cache)
    done = engine.call(run_round, [prompt], 1, 1)
    return done.first_token_seconds[0], done.cached_tokens


def time_restart(engines: dict[str, Engine], daemon: Daemon, args: argparse.Namespace) -> None:
    forget_all(engines["connector"], daemon)
    (said,) = engines["connector"].call(run_round, [text(args.long - 8)], 8, 1).texts
    engines["connector"].call(empty_cache)  # waits for the stores

    def report(name: str, engine: Engine, count: int) -> float:
        runs = [first_token(engine, said + text(QUESTION_TOKENS)) for _ in range(count)]
        times = ", ".join(f"{seconds * 1e3:.0f}" for seconds, _ in runs)
        print(f"restart, {name}: {times} ms, with {runs[0][1]} tokens cached", flush=True)
        return statistics.median(seconds for seconds, _ in runs)

    computed = report("stock", engines["stock"], 2)
    print(
        f"restart: {computed / report('memory', engines['both'], 3):.1f} times sooner from memory"
    )

    daemon.client.close()
    daemon.drop_disk_cache()
    rate = disk_rate(daemon.files())
    daemon.drop_disk_cache()
    daemon.start()
    for engine in (engines["connector"], engines["both"]):
        warm_up(engine, 1)  # it connects again
    seconds = report("cold disk", engines["both"], 1)
    loaded = checkpoint_bytes(args.long, args.layers) / seconds
    print(
        f"restart: {computed / seconds:.1f} times sooner from a cold disk, "
        f"at {loaded / 1e9:.2f} GB/s up to the token; the disk reads {rate / 1e9:.2f} GB/s"
    )


def summary(rounds: list[Round], prompt_tokens: int, reply_tokens: int) -> str:
    waits = sorted(1e3 * each for done in rounds for each in done.first_token_seconds)
    rate = len(waits) * reply_tokens / sum(done.seconds for done in rounds)
    return (
        f"{rate:.0f} output tokens/s; first token in {statistics.mean(waits):.0f} ms on average, "
        f"median {statistics.median(waits):.0f}, p95 {waits[len(waits) * 95 // 100]:.0f}; "
        f"{sum(done.cached_tokens for done in rounds) / prompt_tokens:.1%} of prompt tokens cached"
    )


def time_turns(engines: dict[str, Engine], daemon: Daemon, args: argparse.Namespace) -> None:
    """The first turn, which no cache can serve, is not counted."""
    for name in ENGINES_OF_PARTS["turns"]:
        engine, work = engines[name], (args.reply, args.concurrency)
        forget_all(engine, daemon)
        prompts = [text(args.context) for _ in range(4 * args.cached_conversations)]
        rounds, prompt_tokens = [engine.call(run_round, prompts, *work)], 0
        before = engine.call(recurd_counts)
        for _ in range(args.turns):
            prompts = [said + text(QUESTION_TOKENS) for said in rounds[-1].texts]
            prompt_tokens += sum(map(len, prompts))
            rounds.append(engine.call(run_round, prompts, *work))
        counts = dict(engine.call(recurd_counts) - before) or ""
        print(f"turns, {name}:", summary(rounds[1:], prompt_tokens, args.reply), counts, flush=True)


def time_misses(engines: dict[str, Engine], daemon: Daemon, args: argparse.Namespace) -> None:
    seconds = {}
    for name in ENGINES_OF_PARTS["misses"]:
        engine, prompts = engines[name], [text(args.short) for _ in range(args.requests)]
        forget_all(engine, daemon)
        before = engine.call(recurd_counts)
        done = engine.call(run_round, prompts, 2 * args.reply, 2 * args.concurrency)
        seconds[name], counts = done.seconds, dict(engine.call(recurd_counts) - before) or ""
        line = summary([done], sum(map(len, prompts)), 2 * args.reply)
        print(f"misses, {name}:", line, counts, flush=True)
    print(f"misses: the connector costs {1 - seconds['stock'] / seconds['connector']:.1%}")


def forget_all(engine: Engine, daemon: Daemon) -> None:
    engine.call(empty_cache)
    for model in {each.model for each in daemon.client.prefixes()}:
        daemon.client.erase(model=model)


def warm_up(engine: Engine, concurrency: int) -> None:
    """Two turns, with a load between them, so that every kernel has been compiled."""
    prompts = [text(_random.randrange(600, 1300)) for _ in range(concurrency)]
    for _ in range(2):
        texts = engine.call(run_round, prompts, 4, concurrency).texts
        prompts = [said + text(QUESTION_TOKENS) for said in texts]
        engine.call(empty_cache)


def engine_options(name: str, model: Path, daemon: Daemon, args: argparse.Namespace) -> Any:
    conversation = args.context + (args.turns + 1) * (QUESTION_TOKENS + args.reply)
    options = {
        "model": str(model),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "disable_log_stats": False,
        "dtype": "bfloat16",
        "mamba_ssm_cache_dtype": "float32",
        "enable_prefix_caching": True,
        "max_model_len": max(args.long, conversation) + 2 * QUESTION_TOKENS,
        "max_num_seqs": 2 * args.concurrency,
        "max_num_batched_tokens": 8192,
        "gpu_memory_utilization": 0.1,  # only the check of free memory reads this
        # A conversation that vLLM keeps has its KV and a state at the end of its prompt and reply.
        "kv_cache_memory_bytes": args.cached_conversations
        * checkpoint_bytes(conversation, args.layers, 2),
    }
    if name == "offloading":
        options["kv_offloading_size"] = args.host_gib
    if name in ("connector", "both"):
        options["kv_transfer_config"] = {
            "kv_connector": "RecurdConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"url": daemon.url},
        }
    if name == "both":
        options["additional_config"] = {"recurd_kernels": True}
    return options | args.engine_options


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="*", choices=ENGINES_OF_PARTS, default=[*ENGINES_OF_PARTS])
    for flag, default, meaning in (
        ("--long", 32768, "tokens in the conversation of `restart`"),
        ("--context", 4096, "tokens in the first prompts of `turns`"),
        ("--turns", 2, "turns that are timed"),
        ("--cached-conversations", 12, "how many of those conversations vLLM's own cache holds"),
        ("--concurrency", 8, "requests at once; twice as many in `misses`"),
        ("--reply", 64, "tokens in a reply; twice as many in `misses`"),
        ("--short", 1024, "tokens in a prompt of `misses`"),
        ("--requests", 64, "requests in `misses`"),
        ("--layers", 32, "layers in the model, a multiple of 4"),
        ("--host-gib", 16, "host memory for the offloading, and for the daemon"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (%(default)s)")
    parser.add_argument("--folder", help="where the daemon's disk is (the temporary folder)")
    parser.add_argument(
        "--engine-options", type=json.loads, default={}, help="more keywords of vllm.LLM, as JSON"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    parts = {"restart": time_restart, "turns": time_turns, "misses": time_misses}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        model, daemon = Path(folder, "model"), Daemon(Path(folder), args.host_gib)
        transformers.Qwen3_5TextConfig(
            **SHAPE,
            architectures=["Qwen3_5ForCausalLM"],
            num_hidden_layers=args.layers,
            max_position_embeddings=1 << 18,
        ).save_pretrained(model)
        names = {name for part in args.parts for name in ENGINES_OF_PARTS[part]}
        engines = {name: Engine(engine_options(name, model, daemon, args)) for name in names}
        try:
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda each: warm_up(each, args.concurrency), engines.values()))
            print(f"{len(engines)} engines have started", flush=True)
            for part in args.parts:
                parts[part](engines, daemon, args)
                forget_all(engines["stock"], daemon)
        finally:
            for engine in engines.values():
                engine.kill()
            daemon.client.close()


if __name__ == "__main__":
    main()
