"""A stored state serves only the weights, adapters and inputs that produced it."""

import copy

import pytest

import recurd

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

import peft  # noqa: E402
from small_models import build, build_multimodal, greedy, prompt, unchanged  # noqa: E402
from workers import HYBRID, assert_logits, count_reads, say, text, turn  # noqa: E402

from recurd._conversations import weights  # noqa: E402

IMAGE = 99


@pytest.fixture
def use(client, name):
    """Conversations of different tests must not find each other's prefixes."""
    engines = []

    def use(model, **options):
        engines.append(recurd.transformers.use(model, client, name, **options))
        return engines[-1]

    yield use
    for engine in engines:
        engine.close()


def revision_of(use, model):
    with use(model) as engine:
        return engine.model.revision


def logits_of(model, ids, count=3, **keywords):
    output = greedy(model, ids, count, return_dict_in_generate=True, output_logits=True, **keywords)
    return torch.stack(output.logits), output.sequences


def assert_as_cold(engine, reference, cache, ids, **inputs):
    """Returns the conversation with its reply."""
    got, whole = logits_of(engine.hf_model, ids, past_key_values=cache, **inputs)
    assert_logits(got, logits_of(reference, ids, **inputs)[0])
    return whole


# Weights


def test_the_fingerprint_covers_every_byte(monkeypatch, device):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 1 << 16)
    data = torch.randint(256, (300_003,), generator=torch.Generator().manual_seed(0)).byte()
    original = weights.fingerprint({"w": data})
    data = data.to(device)
    watch = weights.Watch({"w": data})
    assert weights.fingerprint({"w": data}) == original
    for at in (0, 7, 65_535, 65_536, 123_457, 299_999, 300_002):
        data.data[at] ^= 128
        assert weights.fingerprint({"w": data}) != original
        assert not watch.matches({"w": data}, thorough=True)
        data.data[at] ^= 128
    assert watch.matches({"w": data}, thorough=True)

    matrix = {"w": torch.nn.Parameter(torch.ones(512, 512, device=device))}
    watch = weights.Watch(matrix)
    matrix["w"].data[511, 511] = 2
    assert not watch.matches(matrix, thorough=True)


def test_the_revision_follows_weights_buffers_and_config_alone(use):
    changes = [
        lambda m: None,
        lambda m: m.lm_head.weight.data[50, 17:18].neg_(),
        lambda m: m.model.rotary_emb.original_inv_freq.mul_(2),
        lambda m: m.config.update({"rms_norm_eps": 1e-3}),
        lambda m: m.config.rope_parameters.update(rope_type="yarn", factor=4.0),
        lambda m: m.bfloat16(),
    ]
    revisions = []
    for change in changes:
        change(model := copy.deepcopy(unchanged(HYBRID)))
        revisions.append(revision_of(use, model))
    assert len(set(revisions)) == len(changes)
    model = build(HYBRID)
    model.config.update({"use_cache": False, "pad_token_id": 5, "_name_or_path": "elsewhere"})
    assert revision_of(use, model) == revisions[0]


def test_quantised_weights_run_and_their_scales_count(use, name):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(reference := build(HYBRID), Int8WeightOnlyConfig())
    with use(model := copy.deepcopy(reference)) as engine:
        say(engine, name, text(12), reference=reference)
    model.lm_head.weight.scale[3] *= 2
    assert revision_of(use, model) != engine.model.revision


def train(model):
    model(prompt(9), labels=prompt(9)).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize(
    ("change", "is_named"),
    [
        (train, False),
        (lambda m: m.load_state_dict(build(HYBRID, 1).state_dict()), False),
        (lambda m: m.model.layers[0].linear_attn.conv1d.weight.data.mul_(2), False),
        (lambda m: m.model.layers[1].self_attn.k_proj.weight.data[3, 3:4].add_(1), True),
        (lambda m: m.half(), False),
    ],
    ids=["training", "loading", "the daemon's copy", "one value", "type"],
)
def test_weights_that_change_under_an_engine_are_noticed(use, name, change, is_named):
    engine = use(model := build(HYBRID))
    say(engine, cache := engine.cache(name), text(9))
    model.load_state_dict(build(HYBRID).state_dict())  # the same values are no change
    whole = say(engine, cache, text(9))
    change(model)
    with pytest.raises(recurd.ConflictError, match=r"weights.*have changed"):
        greedy(model, torch.tensor([whole]), past_key_values=cache if is_named else None)
    assert cache.checkpoint() == [12]  # what the former weights made can still be stored


def test_a_prefix_does_not_serve_weights_that_changed_unseen(use, name):
    engine = use(model := build(HYBRID))
    whole = turn(engine, name, text(9), durability=None)
    model.model.layers[1].self_attn.k_proj.weight.data.mul_(2)
    with pytest.raises(recurd.ConflictError, match="have changed"):
        greedy(model, torch.tensor([whole]))


# Adapters


def lora(*targets, **options):
    targets = targets or ("in_proj_qkv", "q_proj", "v_proj")
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


def with_adapters():
    model = peft.get_peft_model(build(HYBRID), lora(), adapter_name="a")
    model.add_adapter("b", lora(modules_to_save=["o_proj"]))
    return model.eval()


def test_active_adapters_are_context(use, name):
    model, reference = with_adapters(), with_adapters()
    engine, plain = use(model), use(build(HYBRID))
    assert engine.model.name == plain.model.name
    counts = count_reads(engine)

    def on_both(change):
        change(model), change(reference)

    def tokens_read(id, asked=text(20)):  # noqa: B008
        counts.clear()
        turn(engine, f"{name}/{id}", asked, 1, reference, durability=None)
        return sum(counts)

    assert tokens_read(0) == 20
    on_both(lambda m: m.set_adapter("b"))
    assert tokens_read(1) == 20
    on_both(lambda m: m.set_adapter("a"))
    assert tokens_read(2) == 1
    assert tokens_read(1, text(20) + text(3, 1)) == 3  # it was read under b, and finds a's prefix
    attention = lambda m: m.get_base_model().model.layers[1].self_attn.v_proj  # noqa: E731
    on_both(lambda m: attention(m).lora_B["a"].weight.data.mul_(2))
    assert tokens_read(3) == 20
    on_both(lambda m: attention(m).set_scale("a", 3.0))
    assert tokens_read(4) == 20
    turn(plain, f"{name}/plain", text(20), durability=None)
    with model.disable_adapter(), reference.disable_adapter():
        assert tokens_read(5) == 1


def test_a_cache_is_stored_under_the_adapter_that_read_it(use, name):
    model, reference = with_adapters(), with_adapters()
    engine = use(model)
    whole = say(engine, cache := engine.cache(name), text(20), reference=reference)
    model.set_adapter("b"), reference.set_adapter("b")
    cache.checkpoint()
    say(engine, f"{name}/other", whole, reference=reference)
    ids = torch.tensor([whole])
    assert_logits(model(ids[:, -1:], past_key_values=cache).logits, reference(ids).logits[:, -1:])


def test_adapters_that_cannot_be_honoured_are_refused(use, name):
    model, ids = with_adapters(), prompt(9, rows=2)
    want = logits_of(model, ids, adapter_names=["b", "__base__"])[0]
    engine = use(model)
    assert_logits(logits_of(model, ids, adapter_names=["b", "__base__"])[0], want)
    model.merge_adapter()
    with pytest.raises(recurd.ConflictError, match="have changed"):
        greedy(model, ids[:1], past_key_values=engine.cache(name))
    model.unmerge_adapter()
    with pytest.raises(recurd.UnsupportedError, match="adapter_names"):
        greedy(model, ids[:1], adapter_names=["b"], past_key_values=engine.cache(name))
    with pytest.raises(recurd.UnsupportedError, match="conv1d is wrapped"):
        use(peft.get_peft_model(build(HYBRID), lora(modules_to_save=["conv1d"])))


def test_prompt_tuning_runs_on_the_model_s_own_layers(use, name):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(build(HYBRID), config).eval()
    inputs = {"input_ids": prompt(9), "attention_mask": torch.ones(1, 9).long()}
    want = model.generate(**inputs, max_new_tokens=3)
    engine = use(model)
    assert model.generate(**inputs, max_new_tokens=3).equal(want)
    with pytest.raises(recurd.UnsupportedError, match="prompt tuning"):
        model.generate(**inputs, max_new_tokens=3, past_key_values=engine.cache(name))


# Images, embeddings and positions


def picture(length, start, seed=0):
    return prompt(length, seed).index_fill(1, torch.arange(start, start + 16), IMAGE)


def images(ids, *seeds):
    pixels = [torch.randn(64, 24, generator=torch.Generator().manual_seed(x)) for x in seeds]
    return {
        "pixel_values": torch.cat(pixels),
        "image_grid_thw": torch.tensor([[1, 8, 8]] * len(seeds)),
        "mm_token_type_ids": (ids == IMAGE).int(),
    }


@pytest.fixture(scope="module")
def vision():
    return build_multimodal()


@pytest.mark.parametrize("piece", [None, 7])
def test_later_turns_take_the_whole_conversation_with_its_images(use, name, vision, piece):
    a, b = use(build_multimodal()), use(build_multimodal())
    ids, encoded = picture(30, 5), []
    b.hf_model.model.visual.register_forward_hook(lambda *_: encoded.append(1))
    whole = assert_as_cold(a, vision, a.cache(name), ids, **images(ids, 1))
    a.cache(name).checkpoint()
    for more, seeds in ((prompt(5, 3), [1]), (picture(24, 3, 3), [1, 2])):
        ids = torch.cat([whole, more], 1)
        want, whole = logits_of(vision, ids, **images(ids, *seeds))
        inputs = images(ids, *seeds) | {"prefill_chunk_size": piece}
        assert_logits(logits_of(b.hf_model, ids, past_key_values=b.cache(name), **inputs)[0], want)
    assert len(encoded) == 1


def test_forward_takes_an_image_in_a_later_pass(use, name, vision):
    engine, first, second = use(build_multimodal()), picture(22, 3), picture(24, 3, 3)
    ids = torch.cat([first, second, prompt(2)], 1)
    engine.hf_model(first, past_key_values=engine.cache(name), **images(first, 1))
    engine.hf_model(second, past_key_values=engine.cache(name), **images(second, 2))
    got = engine.hf_model(prompt(2), past_key_values=engine.cache(name)).logits
    assert_logits(got, vision(ids, **images(ids, 1, 2)).logits[:, -2:])


def test_an_edit_beside_or_of_an_image_is_noticed(use, name, vision):
    engine, ids = use(build_multimodal()), picture(30, 5)
    cache = engine.cache(name)
    whole = assert_as_cold(engine, vision, cache, ids, **images(ids, 1))
    edited = whole.index_fill(1, torch.tensor([25]), 3)
    for given, inputs in ((edited, {}), (whole, images(whole, 2))):
        with pytest.raises(recurd.InvalidError, match="goes on from only"):
            greedy(engine.hf_model, given, past_key_values=cache, **inputs)
    with pytest.raises(recurd.InvalidError, match="do not fit"):
        greedy(engine.hf_model, whole, past_key_values=cache, **images(whole, 1, 2))
    assert cache.fork().seek(whole, **images(whole, 2)) == [0]
    with pytest.raises(recurd.InvalidError, match="images were not given"):
        engine.turn(name, edited, 2, durability=None)


def test_a_prefix_with_an_image_serves_only_that_image(use, name, vision):
    engine, ids = use(build_multimodal()), picture(30, 5)
    engine.turn(name, ids, 2, durability=None, **images(ids, 1))
    counts = count_reads(engine)
    for seed, unread in ((2, 30), (1, 1)):
        counts.clear()
        assert_as_cold(engine, vision, engine.cache(f"{name}/{seed}"), ids, **images(ids, seed))
        assert counts[0] == unread


@torch.no_grad()
def test_embeddings_are_context_and_equal_their_tokens(use, name):
    engine, reference = use(build(HYBRID)), unchanged(HYBRID)
    embed, cache = reference.get_input_embeddings(), engine.cache(name)

    def reply(vectors, cache):
        inputs = {"inputs_embeds": vectors, "attention_mask": torch.ones(vectors.shape[:2]).long()}
        return assert_as_cold(engine, reference, cache, None, **inputs)

    soft = torch.cat([torch.randn(1, 3, 32), embed(prompt(9))], 1)
    whole = torch.cat([soft, embed(reply(soft, cache)), embed(prompt(4, 1))], 1)
    cache.checkpoint()
    reply(whole, cache)
    assert cache.positions == [21]
    whole[0, 1] += 1
    with pytest.raises(recurd.InvalidError, match="only 1 of them"):
        reply(whole, cache)
    reply(whole, engine.cache(f"{name}/other"))


@torch.no_grad()
@pytest.mark.parametrize("changed", [70, 1030], ids=["in a range", "past the last range"])
def test_conversations_that_differ_in_one_embedding_share_no_later_page(use, name, changed):
    engine, vectors, stored = use(build(HYBRID)), torch.randn(1, 1100, 32), {}
    for id in (f"{name}/a", f"{name}/b"):
        vectors[0, changed] += 1
        engine.hf_model(inputs_embeds=vectors, past_key_values=(cache := engine.cache(id)))
        cache.checkpoint()
        stored[id] = cache._rows[0]
    for id, row in stored.items():
        (resumed,) = use(build(HYBRID)).cache(id)._rows
        assert resumed.history == row.history
        torch.testing.assert_close(resumed.kv.own(), row.kv.own())


def test_position_ids_are_context(use, name):
    engine, reference, ids = use(build(HYBRID)), unchanged(HYBRID), prompt(20)
    spread, counts = {"position_ids": 3 * torch.arange(20)[None]}, count_reads(engine)
    usual = {"position_ids": torch.arange(20)[None]}
    for i, (inputs, unread) in enumerate([(spread, 20), ({}, 20), (spread, 1), (usual, 1)]):
        counts.clear()
        assert_as_cold(engine, reference, cache := engine.cache(f"{name}/{i}"), ids, **inputs)
        cache.checkpoint()
        assert counts[0] == unread


def test_forward_counts_positions_without_the_padding(use, name):
    engine, ids = use(build(HYBRID)), prompt(12, rows=2)
    cache, mask = engine.cache([name, f"{name}/b"]), torch.tensor([[0] * 5 + [1] * 5, [1] * 10])
    engine.hf_model(ids[:, :10], attention_mask=mask, past_key_values=cache)
    got = engine.hf_model(ids[:, 10:], past_key_values=cache).logits[0]
    assert_logits(got, unchanged(HYBRID)(ids[:1, 5:]).logits[0, -2:])


@torch.no_grad()
def test_packed_samples_are_refused(use):
    engine, halves = use(build(HYBRID)), torch.tensor([[0] * 4 + [1] * 5])
    cases = {
        "cu_seq_lens_q": torch.tensor([0, 4, 9]),
        "seq_idx": halves,
        "position_ids": torch.tensor([[*range(4), *range(5)]]),
        "attention_mask": halves + 1,
    }
    for keyword, value in [*cases.items(), ("attention_mask", (halves == halves.T)[None, None])]:
        with pytest.raises(recurd.UnsupportedError, match=keyword):
            engine.hf_model(prompt(9), use_cache=False, **{keyword: value})
