"""A next turn resumes at the last token that was computed, under each way that vLLM can run."""

import os

import pytest
import torch
from connecting import Connected, Daemon, core
from tiny_models import prompt
from vllm_settings import ON_GPU

KERNELS = {"additional_config": {"recurd_kernels": True}}
SYNCHRONOUS = {"async_scheduling": False}
UNCACHED = {"enable_prefix_caching": False}
DRAFTS = {
    "speculative_config": {
        "method": "ngram_gpu",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
}
QWEN = "qwen3_5_text"


@pytest.fixture
def start(model_folder):
    """RECURD_TEST_MODEL names a trained Qwen3.5 to use instead of the random one."""
    with Daemon() as daemon:

        def start(family, options):
            trained = family == QWEN and os.environ.get("RECURD_TEST_MODEL")
            heads = {"linear_num_key_heads": 2} if "tensor_parallel_size" in options else {}
            return Connected(trained or model_folder(family, **heads), daemon, **options)

        yield start


def assert_next_turn_resumes(engine, first, reply):
    """The reply's last token is in the checkpoint only if vLLM went on to compute it."""
    said = first + reply.tokens
    assert len(said) - 1 <= engine.ask(said + prompt(5, seed=99)).cached <= len(said)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(QWEN, {}, id="stock"),
        pytest.param(QWEN, KERNELS | SYNCHRONOUS | UNCACHED, id="synchronous-uncached"),
        pytest.param("mamba2", KERNELS, id="mamba2"),
        pytest.param("nemotron_h", KERNELS, id="nemotron"),
        pytest.param("olmo_hybrid", KERNELS, id="olmo"),
        *(
            []
            if ON_GPU
            else [pytest.param(QWEN, KERNELS | {"tensor_parallel_size": 2}, id="ranks")]
        ),
    ],
)
def test_a_next_turn_resumes_after_the_reply(start, family, options):
    with start(family, options) as engine:
        first = prompt(20)
        reply = engine.ask(first, 4)
        assert reply.cached == 0
        assert_next_turn_resumes(engine, first, reply)

        stopped = engine.ask(first, 4, stop_token_ids=[reply.tokens[1]])
        assert stopped.cached == len(first) - 1
        assert_next_turn_resumes(engine, first, stopped)


def draft_from(llm, script):
    """The drafts of the only request become the tokens of `script` that come next."""
    runner = core(llm).model_executor.driver_worker.model_runner
    count = runner.num_speculative_steps
    padded = torch.tensor(script + [3] * 4 * count, device=runner.device)
    ahead = torch.arange(count, device=runner.device)

    def propose(batch, *arguments, **keywords):
        return padded[runner.req_states.total_len.gpu[batch.idx_mapping, None] + ahead]

    runner.speculator.propose = propose


def accepted_drafts(llm):
    (found,) = [x for x in llm.get_metrics() if x.name == "vllm:spec_decode_num_accepted_tokens"]
    return found.value


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param(QWEN, DRAFTS, id="stock"),
        pytest.param(QWEN, DRAFTS | KERNELS | SYNCHRONOUS, id="synchronous"),
        pytest.param(
            "nemotron_h", DRAFTS | KERNELS | SYNCHRONOUS | UNCACHED, id="nemotron-uncached"
        ),
    ],
)
def test_a_request_that_ends_inside_an_accepted_draft_stores_exactly_its_tokens(
    start, family, options
):
    with start(family, options) as engine:
        first = prompt(12)
        script = engine.ask(first, 6, salt="script").tokens
        for length, by_token in [(3, True), (4, False), (5, True)]:
            engine.call(draft_from, first + script)
            before = engine.call(accepted_drafts)
            ending = {"count": length}
            if by_token:
                ending = {"count": 9, "stop_token_ids": [script[length - 1]]}
            reply = engine.ask(first, **ending)
            assert engine.call(accepted_drafts) > before
            assert_next_turn_resumes(engine, first, reply)


def test_drafts_that_cross_a_border_of_blocks_never_store_a_wrong_state(start):
    with start(QWEN, DRAFTS | KERNELS) as engine:
        for short_by in (4, 3, 6):
            first = prompt(engine.block_size - short_by, seed=short_by)
            script = engine.ask(first, 6, salt="script").tokens
            engine.call(draft_from, first + script)
            reply = engine.ask(first, 3)
            assert engine.ask(first + reply.tokens + [5, 6]).cached >= len(first) - 1
