"""Conversations at random, several at once in a small cache. Every reply must be right."""

import random

import engines
import pytest
import safetensors.torch
import tiny_models
import torch
from connecting import DRAFTS, KERNELS, Connected, Daemon, settle
from vllm_settings import ON_GPU

CONVERSATIONS, TURNS = (12, 120) if ON_GPU else (5, 20)
WORDS, STOP = [10, 20, 30, 40], 40  # so few that drafts are accepted, and replies end


def converse(llm, seed):
    """Returns each prompt and its reply. A turn may be aborted, repeated or rewritten."""
    rng, engine = random.Random(seed), llm.llm_engine

    def words(most):
        return rng.choices(WORDS[:-1], k=rng.randint(1, most))

    beginning = rng.choices(WORDS[:-1], k=270)
    idle = [(beginning if each % 2 else []) + words(60) for each in range(CONVERSATIONS)]
    asked, turns = {}, []
    for number in range(1_000_000):
        if idle and len(turns) < TURNS and rng.random() < 0.6:
            asked[str(number)] = prompt = idle.pop(rng.randrange(len(idle)))
            sampling = engines.greedy(
                rng.randint(1, 12), allowed_token_ids=WORDS, stop_token_ids=[STOP]
            )
            engine.add_request(str(number), {"prompt_token_ids": prompt}, sampling)
        if asked and rng.random() < 0.03:
            engine.abort_request([key := rng.choice(list(asked))])
            idle.append(asked.pop(key))
        if not asked and len(turns) >= TURNS:
            break
        for output in engine.step() if asked else ():
            if output.finished:
                prompt, reply = asked.pop(output.request_id), engines.Reply.of(output)
                turns.append((prompt, reply))
                said = rng.choice([reply.tokens] * 4 + [[]])
                idle.append(prompt + said + words(40) if rng.random() < 0.9 else prompt)
    settle(llm)
    return turns


def add_drafting_layer(folder):
    """Qwen3.5's own drafter is one more attention layer, whose KV is in vLLM's cache too."""
    path = folder / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    size = len(weights["model.norm.weight"])
    drafter = {
        name.replace("model.layers.1.", "mtp.layers.0."): weight.clone()
        for name, weight in weights.items()
        if name.startswith("model.layers.1.")
    }
    drafter["mtp.fc.weight"] = torch.eye(size, 2 * size)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        drafter[f"mtp.{name}.weight"] = torch.zeros(size)
    safetensors.torch.save_file(weights | drafter, path)


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"prefix_match_unit": 16, "num_gpu_blocks_override": 24}, id="partial hits"),
        pytest.param(DRAFTS | {"num_gpu_blocks_override": 40}, id="drafts"),
        pytest.param(MTP | {"num_gpu_blocks_override": 40}, id="mtp"),
    ],
)
def test_conversations_at_random(options, tmp_path):
    folder = tiny_models.make(tmp_path, mtp_num_hidden_layers=1)
    add_drafting_layer(folder)
    options = KERNELS | {"block_size": 128, "max_model_len": 1024} | options
    if ON_GPU:  # vLLM's default, in which prefills run in graphs too
        options["compilation_config"] = {"cudagraph_capture_sizes": [4, 12, 16, 64]}
    with Daemon() as daemon, Connected(folder, daemon, **options) as engine:
        turns = engine.call(converse, 0)
        for prompt, reply in turns:
            engine.check(prompt, reply)
        counts = engine.counts()
    assert counts["operations load done"] > len(turns) / 2
    assert not [name for name, count in counts.items() if count and name.endswith("failed")]
