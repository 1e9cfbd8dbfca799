"""recurd.transformers against the unchanged models."""

import copy

import pytest

import recurd

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from small_models import (  # noqa: E402
    CONFIGS,
    MAIN_FAMILIES,
    build,
    build_multimodal,
    greedy,
    prompt,
    randomize,
    unchanged,
)

main_families = pytest.mark.parametrize("family", MAIN_FAMILIES)
paths = pytest.mark.parametrize("path", ["auto", "inline"])


@pytest.fixture
def family():
    return "qwen3_5_text"


@pytest.fixture
def path():
    return "auto"


@pytest.fixture
def engine(client, name, family, path):
    with recurd.transformers.use(build(family), client, name=name, path=path) as engine:
        yield engine


def assert_logits(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def padded(*rows):
    width = max(row.shape[1] for row in rows)

    def pad(row):
        return torch.nn.functional.pad(row, (width - row.shape[1], 0))

    return torch.cat([pad(row) for row in rows]), torch.cat([pad(row * 0 + 1) for row in rows])


def ids_of(engine):
    return [each.id for each in engine.model.client.sequences(engine.model)]


@pytest.mark.parametrize("family", CONFIGS)
def test_tokens_and_logits_are_the_unchanged_model_s(engine, family, name):
    ids, cache = prompt(70), engine.cache([name])
    more = {"return_dict_in_generate": True, "output_logits": True}
    got = greedy(engine.hf_model, ids, past_key_values=cache, **more)
    want = greedy(unchanged(family), ids, **more)
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_logits(torch.stack(got.logits), torch.stack(want.logits))
    assert engine.model.open(name).position == 77
    assert cache.tokens == got.sequences[:, :-1].tolist()
    assert list(engine.model.layers) == recurd.preset(engine.hf_model.config)


def test_a_gpu_model_is_attached(client, name, gpu):
    with recurd.transformers.use(build("qwen3_5_text").to(gpu), client, name) as engine:
        assert engine.path == "attached"
        got = greedy(engine.hf_model, prompt(70).to(gpu), past_key_values=engine.cache(name))
    assert got.tolist() == greedy(unchanged("qwen3_5_text"), prompt(70)).tolist()


@paths
def test_it_says_which_path_it_took(engine, client, path):
    want = "attached" if path == "auto" and client.info().device == "cpu" else "inline"
    assert engine.path == want
    assert f"the {want} path" in repr(engine)


def test_a_multimodal_model_keeps_each_conversation_s_positions(client, name):
    model = build_multimodal()
    ids = prompt(30).index_fill(1, torch.arange(5, 21), 99)
    image = {
        "pixel_values": torch.randn(64, 24),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
        "mm_token_type_ids": (ids == 99).int(),
    }
    more = {"return_dict_in_generate": True, "output_logits": True}
    want, text = greedy(model, ids, 12, **image, **more), greedy(model, prompt(9), 12)
    with recurd.transformers.use(model, client, name) as engine:
        half = greedy(model, prompt(9), 6, past_key_values=engine.cache(f"{name}/text"))
        greedy(model, ids, 6, past_key_values=engine.cache(name), **image)
        engine.cache(name).checkpoint()
        assert greedy(model, half, 6, past_key_values=engine.cache(f"{name}/text")).equal(text)
    with recurd.transformers.use(model, client, name) as engine:
        step = model(want.sequences[:, 35:36], past_key_values=engine.cache(name))
        assert_logits(step.logits[:, 0], want.logits[6])
        got = greedy(model, want.sequences[:, :37], 5, past_key_values=engine.cache(name), **more)
        assert_logits(got.logits, want.logits[7:])


@paths
@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "bamba"])
def test_forward_goes_on_where_it_stopped(engine, family, name):
    """Each cache is dropped at once, and gradients are on."""
    ids = prompt(100)
    pieces = [
        engine.hf_model(piece, past_key_values=engine.cache([name])).logits
        for piece in ids.split([66, 1, 33], dim=1)
    ]
    assert_logits(torch.cat(pieces, dim=1), unchanged(family)(ids).logits)


@paths
@main_families
def test_a_padded_batch_matches_each_row_alone(engine, family, name):
    rows = [prompt(length, length) for length in (30, 3, 17)]
    ids, mask = padded(*rows)
    cache = engine.cache([f"{name}/{i}" for i in range(3)])
    got = greedy(engine.hf_model, ids, attention_mask=mask, past_key_values=cache)
    for row, tokens in zip(rows, got, strict=True):
        assert tokens[-8:].tolist() == greedy(unchanged(family), row)[0, -8:].tolist()
    assert cache.positions == [37, 10, 24]


@main_families
def test_conversations_of_any_length_join_one_batch(engine, family, name):
    names = [f"{name}/{i}" for i in range(3)]
    first, second = (
        greedy(engine.hf_model, prompt(length, length), past_key_values=engine.cache(id))
        for id, length in zip(names, (20, 5), strict=False)
    )
    rows = [torch.cat([first, prompt(2)], 1), torch.cat([second, prompt(9)], 1), prompt(25, 1)]
    ids, mask = padded(*rows)
    got = greedy(engine.hf_model, ids, attention_mask=mask, past_key_values=engine.cache(names))
    step = engine.hf_model(got[:, -1:], past_key_values=engine.cache(names)).logits
    for row, tokens, logits in zip(rows, got, step, strict=True):
        want = greedy(unchanged(family), row)
        assert tokens[-8:].tolist() == want[0, -8:].tolist()
        assert_logits(logits[0], unchanged(family)(want).logits[0, -1])


def test_a_row_that_ends_early_takes_no_padding(engine, family, name):
    ids = prompt(10, rows=2)
    free = greedy(unchanged(family), ids)
    end = next(token for token in free[0, 11:].tolist() if token not in free[1, 10:])
    cache = engine.cache([f"{name}/0", f"{name}/1"])
    greedy(engine.hf_model, ids, past_key_values=cache, eos_token_id=end)
    stop = free[0].tolist().index(end, 10)
    assert cache.positions == [stop, 17]
    again = greedy(
        engine.hf_model, free[:1, : stop + 1], 2, past_key_values=engine.cache(f"{name}/0")
    )
    assert again.tolist() == greedy(unchanged(family), free[:1, : stop + 1], 2).tolist()


@paths
@main_families
def test_beam_search(engine, family, name):
    ids, mask = padded(prompt(12), prompt(7, 1))
    settings = {"attention_mask": mask, "num_beams": 3, "num_return_sequences": 2}
    cache = engine.cache([f"{name}/0", f"{name}/1"])
    got = greedy(engine.hf_model, ids, past_key_values=cache, **settings)
    assert got.tolist() == greedy(unchanged(family), ids, **settings).tolist()
    assert ids_of(engine) == [f"{name}/0", f"{name}/1"]
    assert cache.positions == [11, 6]


@paths
@main_families
@pytest.mark.parametrize("method", ["look-up", "assistant", "long drafts"])
def test_speculative_output_is_plain_greedy_output(engine, family, name, method, monkeypatch):
    ids = prompt(6).repeat(1, 3)
    want = greedy(unchanged(family), ids, 40)
    settings = {"prompt_lookup_num_tokens": 5, "max_matching_ngram_size": 1}
    if method != "look-up":
        config = transformers.LlamaConfig(
            vocab_size=97,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
        )
        assistant = randomize(transformers.LlamaForCausalLM(config))
        assistant.generation_config.update(
            num_assistant_tokens=20 if method == "long drafts" else 6,
            assistant_confidence_threshold=0.0,
        )

        def knows_all_but_every_fifth(module, args, kwargs, output):
            at = output.past_key_values.get_seq_length()
            output.logits[:, -1, (want[0, at] + (at % 5 == 0)) % 97] = 1e3

        assistant.register_forward_hook(knows_all_but_every_fifth, with_kwargs=True)
        settings = {"assistant_model": assistant}

    cache, crops = engine.cache(name), []
    engine.hf_model(ids[:, :4], past_key_values=cache)
    crop = cache.crop
    monkeypatch.setattr(cache, "crop", lambda count: (crops.append(-int(count)), crop(count)))
    got = greedy(engine.hf_model, ids, 40, past_key_values=cache, **settings)
    assert got.tolist() == want.tolist()
    assert max(crops) > 0
    assert method == "look-up" or len(crops) < 15
    assert engine.model.open(name).position == 57
    assert ids_of(engine) == [name]


@main_families
def test_without_a_cache_it_runs_on_temporary_sequences(client, name, family):
    with recurd.transformers.use(build(family), client, name, path="inline") as engine:
        before = client.info().tokens
        assert (
            greedy(engine.hf_model, prompt(9)).tolist()
            == greedy(unchanged(family), prompt(9)).tolist()
        )
        assert client.info().tokens - before == 16 * len(engine.model.layers)
        assert ids_of(engine) == []


@main_families
@pytest.mark.parametrize("settings", [{"use_cache": False}, {"prefill_chunk_size": 6}])
def test_other_ways_to_read_a_prompt(engine, family, name, settings):
    ids = prompt(20)
    if "prefill_chunk_size" in settings:
        settings = settings | {"past_key_values": engine.cache(name)}
        engine.hf_model(ids[:, :3], past_key_values=engine.cache(name))
    assert greedy(engine.hf_model, ids, **settings).equal(greedy(unchanged(family), ids))


def test_a_copy_of_a_cache_goes_its_own_way(engine, family, name):
    cache, ids = engine.cache(name), prompt(20)
    engine.hf_model(ids[:, :15], past_key_values=cache)
    for other in (copy.deepcopy(cache), cache.fork(f"{name}/b"), cache):
        assert_logits(
            engine.hf_model(ids[:, 15:], past_key_values=other).logits,
            unchanged(family)(ids).logits[:, 15:],
        )


def test_only_that_model_changes_and_closing_undoes_it(client, name, family):
    model = build(family)
    before = [dict(vars(each)) for each in model.modules()]
    engine = recurd.transformers.use(model, client, name)
    with pytest.raises(recurd.ConflictError, match="already"):
        recurd.transformers.use(model, client, name)
    cache = engine.cache(name)
    with pytest.raises(recurd.InvalidError, match="only the model"):
        unchanged(family)(prompt(3), past_key_values=cache)
    model(prompt(3)).logits.sum().backward()  # with gradients on, the daemon has no part
    engine.close()
    assert [vars(each).keys() for each in model.modules()] == [each.keys() for each in before]
    assert ids_of(engine) == [name]


def test_what_cannot_work_is_refused(engine, client, name, family):
    llama = transformers.LlamaConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9, intermediate_size=8
    )
    with pytest.raises(recurd.UnsupportedError, match="LlamaForCausalLM has no recurrent layer"):
        recurd.transformers.use(transformers.LlamaForCausalLM(llama), client)
    with pytest.raises(recurd.ConflictError, match="another name"):
        recurd.transformers.use(build(family, 1), client, name, revision=engine.model.revision)
    with pytest.raises(recurd.InvalidError, match="one id of its own"):
        engine.cache([name, name])
    cache = engine.cache(name)
    with pytest.raises(recurd.InvalidError, match="2 rows, but the cache has 1"):
        greedy(engine.hf_model, prompt(5, rows=2), past_key_values=cache)
    greedy(engine.hf_model, prompt(5), past_key_values=cache)
    with pytest.raises(recurd.InvalidError, match=r"has read 12 tokens.*only 0"):
        greedy(engine.hf_model, prompt(20, 1), past_key_values=cache)
    with pytest.raises(recurd.InvalidError, match="only a draft"):
        cache.crop(-1)
    assert engine.model.open(name).position == 12


@paths
def test_an_interrupted_pass_is_read_again(engine, family, name):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache, ids = engine.cache(name), prompt(20)
    engine.hf_model(ids[:, :10], past_key_values=cache)
    cache.checkpoint()
    with (
        engine.hf_model.model.layers[1].register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        greedy(engine.hf_model, ids, past_key_values=cache)
    with pytest.raises(recurd.InvalidError, match="interrupted"):
        engine.hf_model(ids[:, 10:], past_key_values=cache)
    got = greedy(engine.hf_model, ids, past_key_values=cache)
    assert got.tolist() == greedy(unchanged(family), ids).tolist()
