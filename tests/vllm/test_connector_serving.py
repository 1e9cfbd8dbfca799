"""A chat through `vllm serve` and the `openai` client goes on after a kill of engine and daemon."""

import json
from typing import NamedTuple

import pytest
import torch
import transformers
from connecting import KERNELS, TOLERANCE, Daemon, transfer_config
from operating import eventually
from serving import MODEL, Server
from vllm_settings import OPTIONS

import recurd

QUESTIONS = ["Hello", "How_are_you?", "Why?"]
LAST_TURN_TOKENS = len("[u]Why?") + 1 + len("[a]")


class Answer(NamedTuple):
    text: str
    logprobs: list[float]
    prompt_tokens: int
    cached: int

    def equals(self, other):
        return self.text == other.text and self.logprobs == pytest.approx(
            other.logprobs, abs=TOLERANCE
        )


def ask(server, messages, salt):
    """The reply is four letters, and then the token that ends a turn."""
    completion = server.client.chat.completions.create(
        model=MODEL,
        messages=messages,
        temperature=0,
        logprobs=True,
        logit_bias={0: -100, 1: -100, 2: 100},
        extra_body={"min_tokens": 4, "cache_salt": salt},
    )
    (choice,), usage = completion.choices, completion.usage
    assert choice.finish_reason == "stop"
    logprobs = [each.logprob for each in choice.logprobs.content]
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
    return Answer(choice.message.content, logprobs, usage.prompt_tokens, cached)


def chat(server, questions, salt):
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = ask(server, messages, salt)
        messages.append({"role": "assistant", "content": answer.text})
    return messages, answer


class Story(NamedTuple):
    server: Server
    daemon: Daemon
    messages: list[dict]  # up to the last question
    unbroken: Answer


@pytest.fixture(scope="module")
def story(model_folder):
    with Daemon() as daemon:
        options = KERNELS | {"kv_transfer_config": transfer_config(daemon)}
        with Server(model_folder(), **options) as server:
            messages, _ = chat(server, QUESTIONS[:-1], "broken")
            eventually(lambda: len(daemon.files()) == 2 * len(QUESTIONS[:-1]), "file of each stop")
            # No checkpoint has this salt, so the whole chat is computed in one piece.
            messages.append({"role": "user", "content": QUESTIONS[-1]})
            unbroken = ask(server, messages, "unbroken")
            assert unbroken.cached == 0
            daemon.kill()
        daemon.start()
        with Server(model_folder(), **options) as server:
            yield Story(server, daemon, messages, unbroken)


def test_the_next_turn_computes_only_its_new_tokens_and_gives_the_same_reply(story):
    answer = ask(story.server, story.messages, "broken")
    assert answer.prompt_tokens - answer.cached == LAST_TURN_TOKENS
    assert answer.equals(story.unbroken)

    metrics = eventually(
        lambda: (found := story.server.metrics())["vllm:recurd_saved_tokens_total"] and found,
        "load",
    )
    assert metrics["vllm:recurd_saved_tokens_total"] == answer.cached
    assert metrics["vllm:external_prefix_cache_hits_total"] == answer.cached
    assert metrics["vllm:recurd_operations_total lookup hit"] == 1
    assert metrics["vllm:recurd_operation_seconds_sum load"] > 0


SPOILERS = {
    "nothing": lambda state, window: None,
    "zeroed": lambda state, window: state.zero_(),
    "transposed": lambda state, window: state.copy_(state.mT.clone()),
    "no window": lambda state, window: window.zero_(),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_that_check_fails_on_a_spoilt_state(story, model_folder, spoiler):
    """The stored checkpoint is fetched, spoilt, and put back under another salt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder())
    tokens = tokenizer.apply_chat_template(story.messages[:-1], return_dict=False)
    config = json.loads((model_folder() / "config.json").read_text())
    with recurd.connect(story.daemon.url) as client:
        model = client.model(client.prefixes()[0].model)
        states, windows, kv = _pools(model.layers, config, len(tokens))
        tensors = model.tensors(
            states=states, state_v_first=True, windows=windows, pages=[kv], page_tokens=512
        )
        model.fetch(tokens, tensors, slots=0, salt="broken").wait()
        for state, window in zip(states, windows, strict=True):
            SPOILERS[spoiler](state, window)
        model.put(tokens, tensors, slots=0, salt=spoiler).wait()

    answer = ask(story.server, story.messages, spoiler)
    assert answer.cached == len(tokens)
    assert answer.equals(story.unbroken) == (spoiler == "nothing")


def _pools(layers, config, length):
    dtype = getattr(torch, OPTIONS["dtype"])
    states = [torch.empty(1, x.value_heads, x.value_dim, x.key_dim) for x in layers]
    windows = [
        torch.empty(1, x.conv_width - 1, 2 * x.key_heads * x.key_dim + x.value_heads * x.value_dim)
        for x in layers
    ]
    heads = (config["num_key_value_heads"], 2 * config["head_dim"])
    return states, windows, torch.empty(1, length, *heads, dtype=dtype)
