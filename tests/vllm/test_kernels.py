"""An engine on recurd's kernels generates, and stock vLLM then scores the same tokens.

Scoring, rather than generating twice, keeps a near tie from sending the two engines apart.
"""

import functools
import itertools
import os
import statistics
from pathlib import Path

import engines
import pytest
import tiny_models
from engines import Engine, Reply
from vllm_settings import ON_GPU, OPTIONS

KERNELS = {"additional_config": {"recurd_kernels": True}}
DRAFTS = {
    "speculative_config": {
        "method": "ngram_gpu",
        "num_speculative_tokens": 2,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    },
    "disable_log_stats": False,
}

# A GPU defers writes only in a batch that fills it. A small budget of tokens cuts prompts up.
if ON_GPU:
    CROWD, REPLY = 250, 48
    LARGEST_ERROR, MEAN_ERROR = 0.3, 0.03  # a logit of 16 has steps of 0.125 in bf16
    GRAPHS = {"cudagraph_capture_sizes": [3, 48, 256, 768]}
    BATCH = {
        "max_num_seqs": 256,
        "kv_cache_memory_bytes": 2 << 30,
        "compilation_config": OPTIONS["compilation_config"] | GRAPHS,
    }
else:
    CROWD, REPLY = 2, 10
    LARGEST_ERROR, MEAN_ERROR = 0.02, 0.005
    BATCH = {"max_num_batched_tokens": 150, "block_size": 64}

# The layers' class and number, and recurd's operator.
FAMILIES = {
    "qwen3_5_text": ("2 QwenGatedDeltaNetAttention", "gated_delta_rule"),
    "qwen3_next": ("2 QwenGatedDeltaNetAttention", "gated_delta_rule"),
    "olmo_hybrid": ("2 OlmoHybridGatedDeltaNetAttention", "gated_delta_rule"),
    "kimi_linear": ("1 KimiGatedDeltaNetAttention", "kda"),
    "mamba2": ("2 MambaMixer2", "mamba2"),
    "nemotron_h": ("2 MambaMixer2", "mamba2"),
}


def _generate(llm, prompts, counts):
    """A random model gets three tokens to choose from, so that some drafts are accepted."""
    is_random = llm.model_config.get_vocab_size() == tiny_models.VOCABULARY
    allowed = [10, 20, 30] if is_random else None
    sampling = [engines.greedy(count, allowed_token_ids=allowed) for count in counts]
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return list(zip(prompts, map(Reply.of, outputs), strict=True))


def converse(llm):
    """Returns two rounds of prompts and replies. The second resumes from vLLM's prefix cache."""
    block = llm.llm_engine.vllm_config.cache_config.mamba_block_size
    # vLLM adds placeholder drafts to a prompt of one token that joins a running batch, and they
    # spoil its state under any kernels. So only the first prompt is that short.
    lengths = [1, *(2 + (seed * 7 - 1) % 20 for seed in range(1, CROWD))]
    crowd = [tiny_models.prompt(length, seed) for seed, length in enumerate(lengths)]
    short, long = tiny_models.prompt(block - 5, seed=1001), tiny_models.prompt(2 * block + 9, 1002)
    counts = [REPLY + seed % 7 for seed in range(CROWD + 2)]
    first = _generate(llm, [*crowd, short, long], counts)

    decoded = short + first[-2][1].tokens
    prompts = [decoded + crowd[1], decoded[: block + 1], long[: 2 * block + 3] + crowd[1]]
    return first, _generate(llm, prompts, [4, 4, 4])


def _fold_running(llm):
    """Does what a connector's store and load would. Says whether any write had been deferred."""
    import torch

    from recurd.vllm import _pages

    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    layers = scheduler.vllm_config.compilation_config.static_forward_context
    has_changed = False
    for number, group in enumerate(scheduler.kv_cache_config.kv_cache_groups):
        for layer in (layers[name] for name in group.layer_names if "linear_attn" in name):
            _, states = _pages.parts(layer)
            tables = (
                scheduler.kv_cache_manager.get_block_ids(r.request_id) for r in scheduler.running
            )
            blocks = torch.tensor([table[number][-1] for table in tables], device=states.device)
            before = states[blocks]
            _pages.fold(layer, blocks)
            _pages.empty_rings(layer, blocks)
            has_changed |= not torch.equal(states[blocks], before)
    return has_changed


def converse_with_a_fold(llm):
    step, numbers, folds = llm.llm_engine.step, itertools.count(), []

    def fold_and_step():
        if next(numbers) == REPLY // 2:
            folds.append(_fold_running(llm))
        return step()

    llm.llm_engine.step = fold_and_step
    return converse(llm), *folds


def put_prefills_first(llm):
    """vLLM does so only with a prefill that is as short as a draft."""
    from vllm.v1.worker.gpu import model_runner

    sort = model_runner.sort_batch_req_ids
    model_runner.sort_batch_req_ids = lambda *arguments: sort(*arguments)[::-1]


_scores = {}  # interpreted prefills are slow, and replies with and without drafts are mostly equal


def score(llm, turns):
    """The log-probabilities of each reply's tokens."""
    texts = [(*prompt, *reply.tokens) for prompt, reply in turns]
    prompts = [{"prompt_token_ids": list(text)} for text in texts if text not in _scores]
    for output in llm.generate(prompts, engines.greedy(1, prompt_logprobs=0), use_tqdm=False):
        text = tuple(output.prompt_token_ids)
        rows = zip(output.prompt_logprobs[1:], text[1:], strict=True)
        _scores[text] = [row[token].logprob for row, token in rows]
    return [_scores[t][len(prompt) - 1 :] for t, (prompt, _) in zip(texts, turns, strict=True)]


def count_drafted_and_accepted(llm):
    counters = {metric.name: metric for metric in llm.get_metrics()}
    return [counters[f"vllm:spec_decode_num_{kind}_tokens"].value for kind in ("draft", "accepted")]


def assert_agrees(stock, rounds):
    turns = [turn for each in rounds for turn in each]
    errors = [
        [abs(got - want) for got, want in zip(reply.logprobs, expected, strict=True)]
        for (_, reply), expected in zip(turns, stock.call(score, turns), strict=True)
    ]
    largest = {number: max(each) for number, each in enumerate(errors)}
    mean = statistics.fmean(error for each in errors for error in each)
    print(f"Errors in {len(turns)} replies: largest {max(largest.values()):.4f}, mean {mean:.4f}")
    assert not {number: error for number, error in largest.items() if error > LARGEST_ERROR}
    assert mean < MEAN_ERROR
    assert all(reply.cached for _, reply in rounds[1])


@pytest.fixture(scope="module", params=[*FAMILIES, "trained"])
def model(request, model_folder):
    """A folder, its stock engine, and the start of the line that recurd is to log."""
    if request.param in FAMILIES:
        folder, (layers, op) = model_folder(request.param), FAMILIES[request.param]
        line = f"recurd_kernels: {layers} layers run on recurd's {op}, "
    elif "RECURD_TEST_MODEL" in os.environ:
        folder, line = Path(os.environ["RECURD_TEST_MODEL"]), "recurd_kernels: "
    else:
        pytest.skip("needs RECURD_TEST_MODEL")
    with Engine(folder, enable_prefix_caching=False) as stock:
        assert stock.call(engines.log) == []
        yield functools.partial(Engine, folder, **KERNELS | BATCH), stock, line


def test_decoding_agrees_with_stock_vllm(model):
    start, stock, line = model
    with start() as engine:
        rounds = engine.call(converse)
        [logged] = engine.call(engines.log)
    assert logged.startswith(line)
    assert logged.endswith("with deferred writes")
    assert_agrees(stock, rounds)


def test_drafts_agree_with_stock_vllm(model):
    start, stock, line = model
    with start(**DRAFTS) as engine:
        rounds = engine.call(converse)
        drafted, accepted = engine.call(count_drafted_and_accepted)
        [logged] = engine.call(engines.log)
    assert logged.startswith(line) and "without deferred writes" in logged
    assert 0 < accepted < drafted
    assert_agrees(stock, rounds)


one_family = pytest.mark.parametrize("model", ["qwen3_5_text"], indirect=True)


@one_family
def test_a_folded_state_needs_no_ring(model):
    start, stock, _ = model
    with start() as engine:
        rounds, had_deferred = engine.call(converse_with_a_fold)
    assert had_deferred == ON_GPU  # the CPU gains nothing by deferring
    assert_agrees(stock, rounds)


@one_family
def test_drafts_may_come_behind_prefills(model):
    start, stock, _ = model
    with start(**DRAFTS) as engine:
        engine.call(put_prefills_first)
        assert_agrees(stock, engine.call(converse))


@one_family
def test_windows_may_be_transposed_and_states_have_16_bits(model):
    start, stock, _ = model
    with start({"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}, mamba_ssm_cache_dtype="float16") as engine:
        assert_agrees(stock, engine.call(converse))


@one_family
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_prefills_run_between_piecewise_graphs(model):
    start, stock, _ = model
    with start(compilation_config=GRAPHS) as engine:
        assert_agrees(stock, engine.call(converse))
