"""A next turn resumes at the last token that was computed, under each way that vLLM can run."""

import os

import pytest
import torch
from connecting import DRAFTS, KERNELS, TOLERANCE, Connected, Daemon, core, worker
from tiny_models import prompt
from vllm_settings import ON_GPU

import recurd

SYNCHRONOUS = {"async_scheduling": False}
UNCACHED = {"enable_prefix_caching": False}
QWEN = "qwen3_5_text"


@pytest.fixture
def start(model_folder):
    """RECURD_TEST_MODEL names a trained Qwen3.5 to use instead of the random one."""
    with Daemon() as daemon:

        def start(family, options):
            trained = family == QWEN and os.environ.get("RECURD_TEST_MODEL")
            return Connected(trained or model_folder(family), daemon, **options)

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


def test_kimi_linear_resumes_too(start):
    """transformers cannot read the folder, so the reference is vLLM without a hit."""
    with start("kimi_linear", KERNELS) as engine:
        engine.check = lambda prompt, reply: reply
        said = prompt(20) + engine.ask(prompt(20), 4).tokens
        resumed, whole = (engine.ask([*said, 5, 6], salt=salt) for salt in (None, "other"))
    assert (resumed.cached, whole.cached) == (len(said) - 1, 0)
    assert resumed.logprobs[0] == pytest.approx(whole.logprobs[0], abs=TOLERANCE)


def lose_fetches(vllm_worker, rank):
    if vllm_worker.rank == rank:
        half = worker(None)
        fetch = half._fetch
        half._fetch = lambda *arguments, **keywords: fetch(*arguments, **keywords | {"salt": "?"})


def on_workers(llm, function, *arguments):
    llm.collective_rpc(function, args=arguments)


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_parallel_ranks_hit_together_or_not_at_all(model_folder):
    folder, options = model_folder(linear_num_key_heads=2), KERNELS | {"tensor_parallel_size": 2}
    with Daemon() as daemon, Connected(folder, daemon, **options) as engine:
        first = prompt(9)
        assert [engine.ask(first, 1).cached for _ in range(2)] == [0, 8]

        with recurd.connect(daemon.url) as client:
            client.erase(model=max(each.model for each in client.prefixes()))
        assert engine.ask(first, 1).cached == 0

        engine.call(on_workers, lose_fetches, 1)
        before = engine.counts()
        assert engine.ask(first, 1).cached == 0
        assert (engine.counts() - before)["operations load failed"] == 1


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
