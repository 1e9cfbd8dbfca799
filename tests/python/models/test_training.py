"""Training through recurd.transformers, against the unchanged models."""

import pytest

import recurd

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from small_models import CONFIGS, build, prompt  # noqa: E402


def gradients(model):
    """Of a loss on a batch with padding at both ends, and the operators that it went through."""
    ids, mask = prompt(12, rows=3), torch.ones(3, 12, dtype=torch.long)
    mask[1, :4] = mask[2, -3:] = 0
    with torch.autograd.profiler.profile() as profile:
        logits = model.train()(ids, attention_mask=mask).logits
        logits[mask.bool()].logsumexp(-1).sum().backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return found, {event.name for event in profile.function_events}


def check_training(client, name, prepare):
    want, _ = gradients(prepare())
    with recurd.transformers.use(prepare(), client, name) as engine:
        got, operators = gradients(engine.hf_model)
        assert f"recurd::{engine.model.layers[0].op}_backward" in operators
    assert got.keys() == want.keys()
    rounding = 1e-6 * max(each.norm() for each in want.values())  # some gradients are only that
    for key, each in want.items():
        assert (got[key] - each).norm() <= 1e-3 * each.norm() + rounding, key


@pytest.mark.parametrize("family", CONFIGS)
def test_every_weight_gets_the_gradient_of_the_model_s_own_layers(client, name, family):
    check_training(client, name, lambda: build(family))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(client, name, reentrant):
    def prepare():
        model = build("qwen3_5_text")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    check_training(client, name, prepare)


def test_a_pass_that_is_asked_for_a_cache_fills_it(client, name):
    ids = prompt(9)
    with recurd.transformers.use(build("qwen3_5_text").train(), client, name) as engine:
        cache = engine.hf_model(ids[:, :5], use_cache=True).past_key_values
        got = engine.hf_model(ids[:, 5:], past_key_values=cache).logits
        torch.testing.assert_close(got, engine.hf_model(ids).logits[:, 5:], atol=1e-4, rtol=0)
