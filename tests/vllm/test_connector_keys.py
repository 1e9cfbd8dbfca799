"""Adapters, images and settings are in a checkpoint's key, and unsupported settings are refused."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import seaweed
import small_models
import tiny_models
import torch
import transformers
from connecting import KERNELS, TOLERANCE, Connected, Daemon, forget, settle, transfer_config
from engines import Engine, EngineError, Reply, greedy
from operating import eventually
from PIL import Image


@pytest.fixture
def daemon():
    with Daemon() as daemon:
        yield daemon


def make_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random, name = torch.Generator().manual_seed(seed), "base_model.model.model.layers.0.mlp"
    weights = {
        f"{name}.down_proj.lora_A.weight": 0.2 * torch.randn(8, 48, generator=random),
        f"{name}.down_proj.lora_B.weight": 0.2 * torch.randn(128, 8, generator=random),
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def ask(llm, prompt, adapter=None):
    from vllm.lora.request import LoRARequest

    forget(llm)
    lora = adapter and LoRARequest(*adapter)
    (output,) = llm.generate([prompt], greedy(2), lora_request=lora, use_tqdm=False)
    settle(llm)
    return Reply.of(output)


def test_an_adapter_is_known_by_its_files(model_folder, daemon, tmp_path):
    prompt = {"prompt_token_ids": tiny_models.prompt(9)}
    first, other, copy = (
        make_adapter(tmp_path / x, seed) for x, seed in zip("abc", (0, 1, 0), strict=True)
    )
    with Connected(model_folder(), daemon, enable_lora=True, max_lora_rank=8, **KERNELS) as engine:
        adapters = [None, ("first", 1, first), ("other", 2, other), ("copy", 3, copy)]
        replies = [engine.call(ask, prompt, each) for each in adapters]
        assert [each.cached for each in replies] == [0, 0, 0, 8]
        assert replies[3].logprobs == pytest.approx(replies[1].logprobs, abs=TOLERANCE)
        assert replies[2].logprobs != replies[1].logprobs != replies[0].logprobs

        # vLLM may now have either version of the first adapter, but only the new one of a fourth.
        make_adapter(tmp_path / "a", seed=2)
        adapters = [("first", 1, first)] * 2 + [("first", 4, first)] * 2
        assert [engine.call(ask, prompt, each).cached for each in adapters] == [0, 0, 0, 8]


MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]


def make_model_with_vision(folder):
    tokenizer = small_models.make_tokenizer(small_models.TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKS})
    ids = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    text = small_models.CONFIGS["qwen3_5_text"] | tiny_models.SIZES["qwen3_5_text"]
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 1, "intermediate_size": 64}
    config = transformers.Qwen3_5Config(
        text_config=text | {"vocab_size": len(tokenizer)},
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "patch_size": 16},
        **dict(zip(ids, tokenizer.convert_tokens_to_ids(MARKS), strict=True)),
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    small_models.randomize(model).save_pretrained(folder)
    sizes = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 64 * 64}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    videos = transformers.Qwen3VLVideoProcessor(**sizes)
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)
    return folder


def with_images(text, *colours):
    """Each @ in the text is an image of four tokens, between two marks."""
    images = [Image.new("RGB", (64, 64), colour) for colour in colours]
    return {"prompt": text.replace("@", "".join(MARKS[:3])), "multi_modal_data": {"image": images}}


def test_another_image_is_a_miss_but_a_later_one_is_not(daemon, tmp_path):
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2, "video": 0}}
    with Connected(make_model_with_vision(tmp_path), daemon, **KERNELS | options) as engine:
        red, blue = (engine.call(ask, with_images("a@bc", x)) for x in ("red", "blue"))
        assert (red.cached, blue.cached) == (0, 0)
        assert red.logprobs != blue.logprobs

        longer = with_images("a@bcd@e", "red", "green")
        resumed, whole = engine.call(ask, longer), engine.call(ask, longer | {"cache_salt": "new"})
        assert (resumed.cached, whole.cached) == (8, 0)
        assert resumed.logprobs == pytest.approx(whole.logprobs, abs=TOLERANCE)


THINKING = small_models.TEMPLATE.replace("[a]{% endif", "[a]<think>{% endif")


def chat(llm, messages):
    forget(llm)
    (output,) = llm.chat(messages, greedy(1), use_tqdm=False)
    settle(llm)
    return len(output.prompt_token_ids), output.num_cached_tokens


def test_a_prompts_checkpoint_comes_before_what_the_template_will_drop(daemon, tmp_path):
    small_models.make_tokenizer(THINKING).save_pretrained(tiny_models.make(tmp_path))
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    with Connected(tmp_path, daemon, skip_tokenizer_init=False, **KERNELS) as engine:
        (length, _), (_, cached) = engine.call(chat, turns[:1]), engine.call(chat, turns)
    assert cached == length - len("<think>")


def test_checkpoints_outlive_the_engines_settings_but_not_the_config_or_the_caches_type(
    model_folder, daemon
):
    prompt, rope = tiny_models.prompt(9), tiny_models.SIZES["qwen3_5_text"]["rope_parameters"]
    cached = []
    for options in (
        {},
        {"enable_prefix_caching": False, "block_size": 256, "additional_config": {}},
        {"mamba_ssm_cache_dtype": "float16"},
        {"hf_overrides": {"rope_parameters": rope | {"rope_theta": 1.001e4}}},
    ):
        with Connected(model_folder(), daemon, **KERNELS | options) as engine:
            cached.append(engine.ask(prompt).cached)
    assert cached == [0, 8, 0, 0]


@pytest.fixture
def store_options(tmp_path, monkeypatch):
    """Of a private S3 server, on the loopback interface."""
    found = seaweed.find_programs()
    if found.returncode:
        pytest.skip(found.stderr)
    server = seaweed.Seaweed(Path(found.stdout.strip()), tmp_path)
    server.start()
    for variable in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in seaweed.variables(server.port).items():
        monkeypatch.setenv(variable, value)
    endpoint = f"http://{seaweed.HOST}:{server.port}"
    yield (
        f"--store=s3://{seaweed.BUCKET}/vllm",
        f"--store-endpoint={endpoint}",
        "--store-check-timeout=60",
    )
    server.kill()


def test_a_daemon_with_an_empty_disk_finds_the_checkpoints_in_the_store(
    model_folder, store_options
):
    prompt = tiny_models.prompt(600)
    with Daemon(*store_options) as daemon, Connected(model_folder(), daemon, **KERNELS) as engine:
        engine.ask(prompt, 1)
        eventually(lambda: daemon.stats()["store_publications"] == 2, "upload")
        daemon.kill()
        shutil.rmtree(daemon.folder / "states")
        daemon.start()
        eventually(lambda: engine.ask([5, 6], 1).cached, "new connection")
        assert engine.ask([*prompt, 5]).cached == 600


def test_an_engine_starts_without_its_daemon_and_finds_it_later(model_folder, daemon):
    prompt = tiny_models.prompt(9)
    daemon.kill()
    with Connected(model_folder(), daemon, **KERNELS) as engine:
        assert engine.ask(prompt).cached == 0
        daemon.start()
        eventually(lambda: engine.ask(prompt).cached == 8, "hit")


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        ({}, {"ulr": "x"}, 'no option "ulr"'),
        ({}, {"lookup_timeout": "2"}, "lookup_timeout is '2', but must be a number of seconds"),
        (
            {"enable_chunked_prefill": False, "enable_prefix_caching": False},
            {},
            "cannot go with --no-enable-chunked-prefill",
        ),
        ({}, {"url": "http://"}, "InvalidError.*http://"),
    ],
)
def test_what_is_not_supported_is_refused_at_the_start(
    model_folder, daemon, options, extra, message
):
    with pytest.raises(EngineError, match=message):
        Engine(model_folder(), kv_transfer_config=transfer_config(daemon, **extra), **options)
