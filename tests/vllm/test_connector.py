"""What the connector stores and finds, and that no failure reaches a request, on one engine."""

import dataclasses
import itertools
import os
import random
import shutil
import signal
import time

import engines
import pytest
import tiny_models
from connecting import KERNELS, PATIENT, Connected, Daemon, core, forget, half, settle, worker
from operating import eventually

import recurd

_random = random.Random()


@pytest.fixture(autouse=True)
def own_prompts(request):
    """A test's prompts are its own, and the same whichever other tests run."""
    _random.seed(request.node.name)


def fresh(length):
    return tiny_models.prompt(length, _random.getrandbits(32))


@pytest.fixture(scope="module")
def engine(model_folder):
    with Daemon() as daemon, Connected(model_folder(), daemon, **KERNELS) as engine:
        yield engine


def change_in(engine, action):
    before = engine.counts()
    action()
    return engine.counts() - before


def test_a_short_prompt_hits_the_second_time_and_its_last_token_is_applied_once(engine):
    prompt = fresh(9)
    first, second = engine.ask(prompt), engine.ask(prompt)
    assert (first.cached, second.cached) == (0, 8)
    assert second.tokens == first.tokens


def test_a_prompt_that_is_stored_whole_still_computes_its_last_token(engine):
    prompt = fresh(9)
    engine.ask(prompt, 1)  # its finish is stored at all 9 tokens
    assert engine.ask(prompt).cached == 8
    assert engine.ask([*prompt, 5]).cached == 9


def test_a_prompt_of_one_token_is_served(engine):
    assert [engine.ask([7]).cached for _ in range(2)] == [0, 0]


def test_a_rewritten_reply_resumes_at_the_end_of_the_prompt(engine):
    prompt = fresh(30)
    reply = engine.ask(prompt, 3)
    assert engine.ask([*prompt, reply.tokens[0] ^ 1, 5, 6]).cached == 29


def test_tokens_that_have_kv_but_no_state_are_a_miss(engine):
    prompt = fresh(600)  # the first page is whole
    engine.ask(prompt, 1)
    assert engine.ask(prompt[:550], 1).cached == 0


def test_another_salt_is_a_miss(engine):
    prompt = fresh(9)
    salts = ["ours", "theirs", None, "ours"]
    assert [engine.ask(prompt, salt=salt).cached for salt in salts] == [0, 0, 0, 8]


@pytest.mark.parametrize("past_border", [-1, 0, 1, 2])
def test_a_conversation_resumes_around_a_border_of_blocks(engine, past_border):
    prompt = fresh(engine.block_size + past_border - 1)
    said = prompt + engine.ask(prompt, 2).tokens
    assert engine.ask(said + fresh(engine.block_size), 3).cached == len(said) - 1


@pytest.mark.parametrize("own_tokens", [5, 300], ids=["in vllm's cache", "new to vllm"])
def test_a_beginning_that_two_prompts_share_gets_a_checkpoint(engine, own_tokens):
    length = engine.call(piece_tokens)
    beginning = fresh(length)
    engine.ask(beginning + fresh(own_tokens), 1)
    engine.ask_all([beginning + fresh(own_tokens)], 1)
    assert engine.ask(beginning + fresh(5)).cached == length


def piece_tokens(llm):
    return half(llm)._checkpoints._beginnings.piece_tokens


def test_only_what_is_missing_moves(engine):
    prompt = fresh(1100)
    whole = change_in(engine, lambda: engine.ask(prompt, 1))
    next_turn = change_in(engine, lambda: engine.ask([*prompt, 5, 6], 1))
    beside_vllms_cache = change_in(engine, lambda: engine.ask_all([[*prompt, 5, 6, 7]], 1))
    assert next_turn["moved_bytes store"] < whole["moved_bytes store"] / 2
    assert beside_vllms_cache["moved_bytes load"] < next_turn["moved_bytes load"] / 2
    assert next_turn["saved_tokens"] == 1100


def quick_turns(llm, prompt):
    (first,) = engines.generate(llm, [prompt], 2)
    (second,) = engines.generate(llm, [[*prompt, *first.tokens, 5]], 2)
    settle(llm)
    return second.cached


def test_a_turn_that_follows_at_once_waits_for_the_last_checkpoint(engine):
    assert engine.call(quick_turns, fresh(9)) == 10


def test_requests_in_one_batch_resume_each_at_its_own_token(engine):
    prompts = [fresh(length) for length in (5, 17, 70, 140, 33, 8)]
    said = [x + y.tokens for x, y in zip(prompts, engine.ask_all(prompts, 3), strict=True)]
    engine.call(forget)
    replies = engine.ask_all([[*each, 5, 6] for each in said], 3)
    assert [each.cached for each in replies] == [len(each) - 1 for each in said]


def test_a_request_for_the_prompts_own_logprobs_loads_nothing(engine):
    prompt = fresh(9)
    engine.ask(prompt)
    assert engine.ask(prompt, prompt_logprobs=0).cached == 0


# Preemption and aborts


def run_by_hand(llm, prompts, count, after_step):
    """Calls `after_step(requests)` with the scheduler's requests, and returns the last outputs."""
    outputs = {}
    for number, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(number), {"prompt_token_ids": prompt}, engines.greedy(count))
    while llm.llm_engine.has_unfinished_requests():
        outputs |= {each.request_id: each for each in llm.llm_engine.step()}
        after_step(list(core(llm).scheduler.requests.values()))
    return [engines.Reply.of(outputs[key]) for key in sorted(outputs)]


def run_out_of_blocks(llm, prompts, count):
    pool, taken, preempted = core(llm).scheduler.kv_cache_manager.block_pool, [], set()

    def after_step(requests):
        preempted.update(each.request_id for each in requests if each.num_preemptions)
        if preempted:
            pool.free_blocks(taken)
            taken.clear()
        elif all(each.num_output_tokens for each in requests):
            taken.extend(pool.get_new_blocks(pool.get_num_free_blocks()))

    replies = run_by_hand(llm, prompts, count, after_step)
    settle(llm)
    return replies, len(preempted)


def test_a_preempted_request_resumes_from_its_checkpoint(engine):
    prompts = [fresh(engine.block_size - 8) for _ in range(2)]
    before = engine.counts()
    replies, preempted = engine.call(run_out_of_blocks, prompts, 12)
    assert 0 < preempted <= (engine.counts() - before)["operations load done"]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(engine.check(prompt, reply).tokens) == 12


def abort_in(llm, prompt, status):
    seen = []

    def after_step(requests):
        if not seen and requests and requests[0].status.name == status:
            seen.append(status)
            llm.llm_engine.abort_request(["0"])

    run_by_hand(llm, [prompt], 50, after_step)
    settle(llm)
    return bool(seen)


@pytest.mark.parametrize("status", ["WAITING_FOR_REMOTE_KVS", "RUNNING"])
def test_an_abort_frees_every_block_and_spoils_no_checkpoint(engine, status):
    prompt = fresh(9)
    engine.ask(prompt, 1)
    longer = prompt + fresh(6)
    assert engine.call(abort_in, longer, status)
    assert engine.ask([*longer, 5]).cached in (9, 14)


# A daemon that fails


def assert_comes_back(engine):
    prompt = fresh(9)
    eventually(lambda: engine.ask(prompt, 1).cached == 8, "hit")


def signal_in_transfer(llm, method, pid, signal_number):
    """The daemon gets the signal between the beginning and the end of the next such transfer."""
    begin = getattr(worker(llm), method)

    def once(*arguments, **keywords):
        delattr(worker(llm), method)
        os.kill(pid, signal.SIGSTOP)
        transfer = begin(*arguments, **keywords)
        os.kill(pid, signal_number)
        return transfer

    setattr(worker(llm), method, once)


def set_timeouts(llm, **timeouts):
    for each in (half(llm), worker(llm)):
        each._options = dataclasses.replace(each._options, **timeouts)


@pytest.fixture
def impatient(engine):
    engine.call(set_timeouts, lookup_timeout=2, transfer_timeout=2)
    yield engine
    engine.daemon.thaw()
    engine.call(set_timeouts, **PATIENT)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"]
)
@pytest.mark.parametrize(("method", "operation"), [("_fetch", "load"), ("_put", "store")])
def test_a_daemon_that_stops_in_a_transfer_costs_a_miss(
    impatient, method, operation, signal_number
):
    engine, prompt = impatient, fresh(9)
    engine.ask(prompt, 1)
    engine.call(signal_in_transfer, method, engine.daemon.process.pid, signal_number)
    assert change_in(engine, lambda: engine.ask(prompt + fresh(3)))[
        f"operations {operation} failed"
    ]
    if signal_number == signal.SIGKILL:
        engine.daemon.restart()
    engine.daemon.thaw()
    assert_comes_back(engine)


def fall_behind(llm, prompt):
    """The prompt's first store is late by the time that its request finishes."""

    def after_step(requests):
        for store in worker(llm)._stores.values():
            store.began = time.monotonic() - 2 * worker(llm)._options.lag_limit

    return run_by_hand(llm, [prompt], 6, after_step)


def test_a_slow_daemon_delays_no_reply_and_gets_no_more_stores_until_it_has_caught_up(engine):
    prompt, before = fresh(9), engine.counts()
    engine.call(signal_in_transfer, "_put", engine.daemon.process.pid, signal.SIGSTOP)
    try:
        engine.check(prompt, *engine.call(fall_behind, prompt))
    finally:
        engine.daemon.thaw()
    engine.call(settle)
    change = engine.counts() - before
    assert (change["operations store done"], change["operations store skipped"]) == (1, 1)
    assert engine.ask(prompt).cached == 8


def test_only_the_first_request_waits_for_a_frozen_daemon(impatient):
    impatient.daemon.freeze()
    change = change_in(impatient, lambda: [impatient.ask(fresh(9), 1) for _ in range(2)])
    assert (change["operations lookup failed"], change["operations lookup skipped"]) == (1, 1)
    impatient.daemon.thaw()
    assert_comes_back(impatient)


def test_a_full_daemon_costs_a_miss_and_one_that_forgot_its_models_is_told_again(engine):
    engine.daemon.restart("--device-memory=4M")
    try:
        assert_comes_back(engine)
        with recurd.connect(engine.daemon.url) as client:
            model = client.model(client.prefixes()[0].model)
            with pytest.raises(recurd.FullError):
                for number in itertools.count():
                    model.open(str(number))  # a live sequence is never evicted
        assert change_in(engine, lambda: engine.ask(fresh(600), 1))["operations store failed"]
    finally:
        engine.daemon.restart()
    assert_comes_back(engine)


# Resets and new weights


def reset_all(llm, prompt):
    engines.generate(llm, [prompt], 1)  # its stores are still under way
    return llm.reset_prefix_cache(reset_connector=True)


def test_a_reset_erases_every_checkpoint(engine):
    prompt = fresh(9)
    assert engine.call(reset_all, prompt)
    assert not engine.daemon.prefixes()
    assert engine.ask(prompt).cached == 0


def load_weights(llm, folder, reset):
    if reset:
        forget(llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def test_checkpoints_follow_the_weights(engine, tmp_path):
    prompt, original = fresh(9), engine.folder
    engine.ask(prompt)
    other, moved = tiny_models.make(tmp_path / "other", seed=1), tmp_path / "moved"
    shutil.copytree(original, moved)
    try:
        engine.call(load_weights, other, reset=False)
        engine.folder = other
        before = engine.counts()
        engine.ask_all([prompt])
        assert not (engine.counts() - before)["saved_tokens"]
    finally:
        engine.call(load_weights, moved, reset=True)
        engine.folder = original
    eventually(lambda: change_in(engine, lambda: engine.ask(prompt))["saved_tokens"], "hit")
