"""A vLLM engine in a process of its own, which a test can question and kill.

Most of a start is the import of vLLM. So one process imports it, and each engine is a fork of that
process. A function that is given to `Engine.call` must be one that pickle can name.
"""

import logging
import multiprocessing
import os
import signal
import traceback
from typing import NamedTuple

from vllm_settings import ON_GPU, OPTIONS

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["vllm_settings", "vllm.entrypoints.llm", *([] if ON_GPU else ["cpu_platform.preload"])]
)


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # of those tokens
    cached: int  # prompt tokens that were not computed

    @classmethod
    def of(cls, output):
        made = output.outputs[0]
        chosen = [
            row[token].logprob for row, token in zip(made.logprobs, made.token_ids, strict=True)
        ]
        return cls(list(made.token_ids), chosen, output.num_cached_tokens)


def greedy(count, **sampling):
    from vllm import SamplingParams

    defaults = {"temperature": 0, "logprobs": 0, "detokenize": False, "ignore_eos": True}
    return SamplingParams(max_tokens=count, **defaults | sampling)


def generate(llm, prompts, count, **sampling):
    """A prompt is a list of tokens, or one of vLLM's dictionaries."""
    prompts = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
    return [Reply.of(o) for o in llm.generate(prompts, greedy(count, **sampling), use_tqdm=False)]


_logged = []


def log(llm):
    """What recurd has logged in the engine's process."""
    return _logged


def _serve(pipe, folder, environment, options):
    os.environ |= environment
    os.setsid()  # a kill then reaches the engine's workers too
    logger = logging.getLogger("vllm.recurd")  # vLLM would remove a handler
    logger.addFilter(lambda record: _logged.append(record.getMessage()) or True)
    from vllm import LLM

    llm = None
    while True:
        try:
            function, args, keywords = pipe.recv()
        except EOFError:
            os.killpg(0, signal.SIGKILL)
        try:
            llm = llm or LLM(folder, **options)
            pipe.send((function and function(llm, *args, **keywords), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class EngineError(Exception):
    """The engine did not start, or a call failed in it. The message is the traceback."""


class Engine:
    """`options` are those of `vllm.LLM`, and override `vllm_settings.OPTIONS`."""

    def __init__(self, folder, environment=(), **options):
        self._pipe, theirs = _processes.Pipe()
        options = OPTIONS | {"skip_tokenizer_init": True} | options
        arguments = (theirs, str(folder), environment, options)
        self._process = _processes.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        try:
            self.call(None)
        except BaseException:
            self.kill()
            raise

    def call(self, function, *args, **keywords):
        """Returns `function(llm, *args, **keywords)`, which runs in the engine's process."""
        self._pipe.send((function, args, keywords))
        result, failure = self._pipe.recv()
        if failure:
            raise EngineError(failure)
        return result

    def generate(self, prompts, count, **sampling):
        return self.call(generate, prompts, count, **sampling)

    def kill(self):
        if self._process.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
