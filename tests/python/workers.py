"""Workers of a chat back end, a daemon that can be restarted under them, and checks of replies."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from small_models import build, greedy, prompt, unchanged
from support import PATIENCE_S

import recurd
from _recurd_programs import prefix

HYBRID, RECURRENT = "qwen3_5_text", "mamba2"

families = pytest.mark.parametrize("family", [HYBRID, RECURRENT])
paths = pytest.mark.parametrize("path", ["auto", "inline"])
both_ends = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])


class Daemon(contextlib.ExitStack):
    """It keeps its socket and its state directory from one start to the next."""

    def __init__(self, *flags, saves=True):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="recurd-")))
        self.url, self.state_dir, self.process = f"ipc://{folder}/socket", folder / "state", None
        self.command = [prefix() / "bin/recurd", "--device=cpu", "--device-memory=64M", *flags]
        self.command += [f"--listen={self.url}", *[f"--state-dir={self.state_dir}"] * saves]
        self.callback(self.stop, signal.SIGKILL)

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE)
        assert b"listening" in self.process.stdout.readline()
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process:
            with self.process as process:
                process.send_signal(how)
            self.process = None

    def restart(self, how=signal.SIGKILL):
        self.stop(how)
        self.start()

    def connect(self):
        return recurd.connect(self.url, timeout=PATIENCE_S)

    def worker(self, family=HYBRID, seed=0, **options):
        """An engine with a model and a connection of its own."""
        engine = recurd.transformers.use(build(family, seed), self.connect(), **options)
        return self.enter_context(engine)

    def ids(self):
        return [each.id for each in self.connect().sequences()]


@functools.cache
def processes():
    """Starts processes that have PyTorch imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["workers", "transformers.models.qwen3_5.modeling_qwen3_5"])
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    )
    return context


def die_in_reply(url, id, tokens, **settings):
    """For a process of its own, which is killed at the third token."""
    engine = recurd.transformers.use(build(HYBRID), recurd.connect(url))

    def kill(ids, *_, **__):
        if ids.shape[1] == len(tokens) + 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.zeros(len(ids), dtype=torch.bool)

    cache = engine.cache(id, salt=settings.pop("salt", None))
    ids = torch.tensor([tokens])
    greedy(engine.hf_model, ids, past_key_values=cache, stopping_criteria=[kill], **settings)


def text(length, seed=0):
    return prompt(length, seed)[0].tolist()


def count_reads(engine):
    """A list that gets the number of tokens in each forward pass."""
    counts = []
    embeddings = engine.hf_model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, given, __: counts.append(given[0].numel()))
    return counts


def read(engine, cache, tokens):
    return engine.hf_model(torch.tensor([tokens]), past_key_values=cache).logits[0]


def assert_logits(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@torch.no_grad()
def assert_cold(logits, whole, reference):
    """The logits of a reply, which ends `whole`, are those of one pass over all of it."""
    want = reference(torch.tensor([whole[:-1]]), use_cache=False).logits[0, -len(logits) :]
    assert_logits(torch.stack(list(logits)), want)


def reference_of(engine):
    return unchanged(engine.hf_model.config.model_type)


def say(engine, cache, tokens, count=4, reference=None, **settings):
    """Calls generate(), checks its logits, and returns the conversation with the reply."""
    cache = engine.cache(cache) if isinstance(cache, str) else cache
    ids = torch.tensor([tokens])
    output = engine.hf_model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        max_new_tokens=count,
        return_dict_in_generate=True,
        output_logits=True,
        **settings,
    )
    whole = output.sequences[0].tolist()
    assert_cold([each[0] for each in output.logits], whole, reference or reference_of(engine))
    return whole


def turn(engine, id, tokens, count=4, reference=None, **settings):
    """The same with turn()."""
    logits = {}

    def remember(ids, scores):
        logits[ids.shape[1]] = scores[0].clone()
        return scores

    whole = tokens + engine.turn(id, tokens, count, logits_processor=[remember], **settings)
    assert_cold(logits.values(), whole, reference or reference_of(engine))
    return whole


class HangUpError(Exception):
    pass


def hang_up_at(length):
    """A stopping criterion that raises once the conversation has this many tokens."""

    def criterion(ids, *_, **__):
        if ids.shape[1] >= length:
            raise HangUpError
        return torch.zeros(len(ids), dtype=torch.bool)

    return criterion
