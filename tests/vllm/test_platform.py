"""The other tests compare with stock vLLM, so it has to be right on the test platform."""

import pytest
import tiny_models
from engines import Engine
from vllm_settings import ON_GPU


def test_stock_vllm_agrees_with_transformers(model_folder):
    prompts = [tiny_models.prompt(140), tiny_models.prompt(9, seed=1)]
    with Engine(model_folder()) as engine:
        replies = engine.generate(prompts, 5)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = tiny_models.reference_logprobs(model_folder(), prompt, reply.tokens)
        assert reply.logprobs == pytest.approx(expected, abs=0.2 if ON_GPU else 0.03)
