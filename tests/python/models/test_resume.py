"""Conversations of a transformers model that are saved, looked up and resumed."""

import numpy as np
import pytest

import recurd

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from small_models import build, greedy, prompt, unchanged  # noqa: E402
from workers import Daemon, count_reads  # noqa: E402

families = pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])


@families
def test_a_conversation_survives_a_crash_in_its_saved_state(family):
    with Daemon() as daemon:
        engine = daemon.start().worker(family)
        cache = engine.cache(["kept"])
        ids = greedy(engine.hf_model, prompt(40), 10, past_key_values=cache)
        cache.save()
        cache.fork("zeroed").save()
        greedy(engine.hf_model, ids, 3, past_key_values=cache)
        daemon.restart()

        engine, want = daemon.worker(family), greedy(unchanged(family), prompt(40), 18).tolist()
        counts = count_reads(engine)
        assert greedy(engine.hf_model, ids, past_key_values=engine.cache("kept")).tolist() == want
        assert sum(counts) == 8

        cache = engine.cache("zeroed")
        for layer in range(len(engine.model.layers)):
            cache.sequences[0].set_state(layer, np.zeros_like(cache.sequences[0].get_state(layer)))
        assert greedy(engine.hf_model, ids, past_key_values=cache).tolist() != want


@families
def test_a_prompt_starts_from_the_longest_stored_prefix(client, name, family):
    ids = prompt(60)
    with recurd.transformers.use(build(family), client, name) as engine:
        cache = engine.cache(f"{name}/shared", salt="ours")
        for piece in ids[:, :50].split([20, 30], dim=1):
            engine.hf_model(piece, past_key_values=cache)
            cache.checkpoint()

    parting = torch.cat([ids[:, :35], prompt(5, 1)], dim=1)
    cases = [(ids, "ours", 10), (parting, "ours", 20), (ids[:, :50], "ours", 30), (ids, None, 60)]
    with recurd.transformers.use(build(family), client, name) as engine:
        counts = count_reads(engine)
        for i, (given, salt, unread) in enumerate(cases):
            counts.clear()
            cache = engine.cache(f"{name}/{i}", salt=salt)
            got = greedy(engine.hf_model, given, past_key_values=cache)
            assert got.tolist() == greedy(unchanged(family), given).tolist()
            assert counts[0] == unread


@families
def test_an_edited_conversation_goes_back_to_a_checkpoint(client, name, family):
    with recurd.transformers.use(build(family), client, name) as engine:
        cache = engine.cache(name)
        first = greedy(engine.hf_model, prompt(20), past_key_values=cache)
        cache.checkpoint({"note": b"first"})
        greedy(engine.hf_model, torch.cat([first, prompt(6, 1)], 1), past_key_values=cache)
        edited = torch.cat([first, prompt(6, 2)], 1)
        assert cache.seek(edited) == [27]
        got = greedy(engine.hf_model, edited, past_key_values=cache)
        assert got.tolist() == greedy(unchanged(family), edited).tolist()
        assert cache.attachments() == [{"note": b"first"}]


def test_a_state_without_its_kv_is_never_continued(client, name):
    family = "qwen3_5_text"
    with recurd.transformers.use(build(family), client, name) as engine:
        ids = prompt(21)
        engine.hf_model(ids[:, :-1], past_key_values=engine.cache(name))
    with recurd.transformers.use(build(family), client, name) as engine:
        with pytest.raises(recurd.InvalidError, match="not saved with its attention's KV"):
            engine.hf_model(ids[:, -1:], past_key_values=engine.cache(name))
        got = greedy(engine.hf_model, ids, past_key_values=engine.cache(name))
        assert got.tolist() == greedy(unchanged(family), ids).tolist()


def test_a_dropped_cache_s_kv_moves_to_the_daemon(client, name):
    with recurd.transformers.use(build("qwen3_5_text"), client, name, keep_bytes=0) as engine:
        ids = prompt(21)
        engine.hf_model(ids[:, :-1], past_key_values=engine.cache(name))
        engine.cache(f"{name}/other")
        assert engine.model.open(name).tokens() == ids[0, :-1].tolist()
        counts = count_reads(engine)
        greedy(engine.hf_model, ids, 1, past_key_values=engine.cache(name))
        assert counts == [1]
