"""vLLM engines with random weights, each in a process of its own, and a closed load to run on them.

Engines are started together, since a start is mostly work for the CPU. Only one runs at a time.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")


class Engine:
    """`options` are those of `vllm.LLM`."""

    def __init__(self, options: dict[str, Any]) -> None:
        processes = multiprocessing.get_context("spawn")
        self._pipe, theirs = processes.Pipe()
        self._process = processes.Process(target=_serve, args=(theirs, options))
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs `function(llm, *arguments)` in the engine's process, once the engine has started."""
        self._pipe.send((function, arguments))
        result: T = self._pipe.recv()
        return result

    def kill(self) -> None:
        if self._process.is_alive() and self._process.pid:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


def _serve(pipe: Connection, options: dict[str, Any]) -> None:
    os.setsid()  # a kill then reaches vLLM's own processes too
    from vllm import LLM

    try:
        llm = LLM(**options)
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(llm, *arguments))
    except Exception:
        traceback.print_exc()
        os.killpg(0, signal.SIGKILL)


def empty_cache(llm: Any) -> None:
    """Only vLLM's own, on the GPU. vLLM refuses while its offloading still reads a block."""
    while not llm.reset_prefix_cache():
        time.sleep(0.1)
    run_round(llm, [[3]], 1, 1)  # in the first step after a reset, the connector reads the weights


def recurd_counts(llm: Any) -> Counter[str]:
    """The connector's operations so far, such as "store skipped"."""
    return Counter(
        {
            f"{each.labels['operation']} {each.labels['outcome']}": each.value
            for each in llm.get_metrics()
            if each.name == "vllm:recurd_operations"
        }
    )


@dataclass
class Round:
    texts: list[list[int]]  # each prompt with its reply
    seconds: float = 0
    first_token_seconds: list[float] = field(default_factory=list)
    cached_tokens: int = 0


def run_round(llm: Any, prompts: list[list[int]], reply_tokens: int, concurrency: int) -> Round:
    """Sends the prompts in order, the next one whenever a request finishes."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sampling = SamplingParams(
        temperature=0,
        max_tokens=reply_tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
    engine, result = llm.llm_engine, Round([list(each) for each in prompts])
    unsent, sent_at = deque(range(len(prompts))), {}
    start = time.perf_counter()
    while unsent or engine.has_unfinished_requests():
        while unsent and engine.get_num_unfinished_requests() < concurrency:
            number = unsent.popleft()
            sent_at[number] = time.perf_counter()
            engine.add_request(str(number), {"prompt_token_ids": prompts[number]}, sampling)
        for output in engine.step():
            number = int(output.request_id)
            result.texts[number] += output.outputs[0].token_ids
            if number in sent_at:
                result.first_token_seconds.append(time.perf_counter() - sent_at.pop(number))
                result.cached_tokens += output.num_cached_tokens
    result.seconds = time.perf_counter() - start
    return result
