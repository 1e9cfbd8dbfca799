"""Models by name and from a config.json, in Python and in recurd-cli."""

import json
import math
import subprocess

import pytest

import recurd
from _recurd_programs import prefix

QWEN = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "linear_conv_kernel_dim": 3,
    "num_hidden_layers": 8,
    "head_dim": 256,
}
MAMBA2 = {"model_type": "mamba2", "hidden_size": 768, "num_hidden_layers": 24, "state_size": 96}
HYBRID = {"hidden_size": 512, "num_hidden_layers": 5, "head_dim": 128}
FLA = {"hidden_size": 512, "num_hidden_layers": 6, "num_heads": 4, "attn": None}
KINDS = ["linear_attention", "full_attention", "linear_attention"]

# Each gives: operator, layers, key and value heads, K, V, convolution, spare bytes.
CONFIGS = {
    "qwen_nested": (
        {"model_type": "qwen3_5", "text_config": QWEN | {"layer_types": KINDS}},
        "gated_delta_rule 2 2 6 32 48 3 0",
    ),
    "qwen_interval": (QWEN | {"full_attention_interval": 2}, "gated_delta_rule 4 2 6 32 48 3 0"),
    "qwen_default": (QWEN | {"layer_types": None}, "gated_delta_rule 6 2 6 32 48 3 0"),
    "kimi": (
        HYBRID | {"linear_attn_config": {"kda_layers": [1, 2, 4], "num_heads": 8, "head_dim": 64}},
        "kda 3 8 8 64 64 4 0",
    ),
    "mamba2": (MAMBA2 | {"time_step_limit": [0.0, math.inf]}, "mamba2 24 1 24 96 64 4 0"),
    "mamba_ssm": (
        {"d_model": 2560, "n_layer": 64, "ssm_cfg": {"layer": "Mamba2"}, "attn_layer_idx": [9]},
        "mamba2 63 1 80 128 64 4 0",
    ),
    "nemotron": (
        HYBRID
        | {"mamba_num_heads": 8, "mamba_head_dim": 80, "ssm_state_size": 16, "n_groups": 2}
        | {"hybrid_override_pattern": "M-M*-"},
        "mamba2 2 2 8 16 80 4 0",
    ),
    "bamba": (
        HYBRID
        | {"mamba_n_heads": 16, "mamba_d_head": "auto", "mamba_d_state": 32}
        | {"attn_layer_indices": [2]},
        "mamba2 4 1 16 32 64 4 0",
    ),
    "rwkv6": (FLA | {"model_type": "rwkv6", "head_size": 64}, "rwkv6 6 8 8 64 64 0 4096"),
    "rwkv7": (
        FLA | {"model_type": "rwkv7", "head_dim": 64, "value_dim": [512] * 6},
        "rwkv7 6 8 8 64 64 0 4096",
    ),
    "gla": (
        FLA | {"model_type": "gla", "expand_k": 0.5, "expand_v": 1.0, "attn": {"layers": [0]}},
        "gla 5 4 4 64 128 0 0",
    ),
    "product": (
        FLA
        | {"model_type": "gated_deltaproduct", "head_dim": 32, "expand_v": 2.0}
        | {"use_short_conv": True, "num_householder": 2},
        "gated_delta_product 6 4 4 32 64 4 0",
    ),
    # Keys that are left out have the defaults of the model's own library.
    "product_defaults": (
        FLA | {"model_type": "gated_deltaproduct", "head_dim": 32},
        "gated_delta_product 6 4 4 32 64 4 0",
    ),
    "deltanet_defaults": (
        {"model_type": "gated_deltanet", "expand_v": 1},
        "gated_delta_rule 21 6 6 256 256 4 0",
    ),
    "delta_net_defaults": ({"model_type": "delta_net"}, "gated_delta_rule 24 16 16 128 128 4 0"),
    "kda_defaults": ({"model_type": "kda"}, "kda 24 16 16 128 128 4 0"),
    "kda_no_conv": ({"model_type": "kda", "use_short_conv": False}, "kda 24 16 16 128 128 0 0"),
    "gla_defaults": (FLA | {"model_type": "gla"}, "gla 6 4 4 64 128 0 0"),
    "retnet_defaults": (FLA | {"model_type": "retnet"}, "simple_gla 6 4 4 128 256 0 0"),
    "rwkv6_defaults": ({"model_type": "rwkv6", "num_heads": 8}, "rwkv6 24 8 8 128 256 0 16384"),
    "two_kinds_of_attention": (
        {"model_type": "kda", "attn": [{"layers": [0, 5]}, {"layers": [9]}]},
        "kda 21 16 16 128 128 4 0",
    ),
    "rwkv7_defaults": (FLA | {"model_type": "rwkv7"}, "rwkv7 6 8 8 64 64 0 4096"),
    "rwkv7_by_heads": (
        FLA | {"model_type": "rwkv7", "head_dim": None},
        "rwkv7 6 4 4 128 128 0 4096",
    ),
    "mamba2_defaults": (MAMBA2 | {"num_heads": 24}, "mamba2 24 8 24 96 64 4 0"),
    "nemotron_defaults": (
        HYBRID
        | {"model_type": "nemotron_h", "mamba_num_heads": 8, "ssm_state_size": 16}
        | {"hybrid_override_pattern": "M*"},
        "mamba2 1 8 8 16 64 4 0",
    ),
    "falcon_defaults": (
        HYBRID
        | {"model_type": "falcon_h1", "mamba_n_heads": 8, "mamba_d_state": 16, "hidden_size": 256},
        "mamba2 5 1 8 16 128 4 0",
    ),
}


def summary(layers):
    sizes = ("key_heads", "value_heads", "key_dim", "value_dim", "conv_width", "spare_bytes")
    assert len(set(layers)) == 1
    return " ".join(map(str, [layers[0].op, len(layers), *(getattr(layers[0], s) for s in sizes)]))


def cli(*words):
    command = [prefix() / "bin/recurd-cli", "--json", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def test_the_known_models_have_their_real_sizes():
    def mib(name):
        layers = recurd.preset(name)
        return sum(4 * each.value_heads * each.key_dim * each.value_dim for each in layers) / 2**20

    assert [mib(name) for name in recurd.presets()] == [18, 48, 144, 180, 22.5, 40, 160, 32, 20]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Qwen/Qwen3.5-397B-A17B", "qwen3.5-397b"),
        (" QWEN3_5 0.8B ", "qwen3.5-0.8b"),
        ("moonshotai/Kimi-Linear-48B-A3B-Instruct", "kimi-linear-48b"),
        ("RWKV-7 2.9B", "rwkv7-2.9b"),
    ],
)
def test_a_name_may_be_typed_as_its_makers_do(typed, name):
    assert recurd.preset(typed) == recurd.preset(name)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_config_gives_its_recurrent_layers(family, tmp_path):
    config, want = CONFIGS[family]
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    for source in (config, tmp_path, str(tmp_path / "config.json")):
        assert summary(recurd.preset(source)) == want


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_may_be_saved_by_any_editor(encoding, tmp_path):
    config = MAMBA2 | {"_name_or_path": 'C:\\mod\u00e8les\\"NaN"\\', "limit": -math.inf}
    text = json.dumps(config, indent=1, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert recurd.preset(tmp_path) == recurd.preset(MAMBA2)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_a_config_that_is_not_utf8_is_refused(encoding, tmp_path):
    text = json.dumps(MAMBA2 | {"_name_or_path": "mod\u00e8les"}, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding)
    with pytest.raises(recurd.Error, match=r"config\.json: it is not UTF-8"):
        recurd.preset(tmp_path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("qwen3.5-10b", "not a file, a folder or a known model.*qwen3.5-9b"),
        ({"model_type": "llama"}, '"llama" has no layers that recurd knows'),
        ({"vocab": {}}, "no model_type"),
        ('{"model_type":\n}', "line 2"),
        (QWEN | {"linear_key_head_dim": None}, "linear_key_head_dim is missing"),
        (QWEN | {"linear_num_key_heads": 0}, "linear_num_key_heads must be a positive number"),
        (QWEN | {"linear_key_head_dim": 512}, "key_dim is 512"),
        (QWEN | {"layer_types": ["full_attention"]}, "0 recurrent layers"),
        (CONFIGS["rwkv7"][0] | {"value_dim": [512, 1024]}, "value_dim differs between layers"),
        ({"model_type": "kda", "use_short_conv": "no"}, "use_short_conv must be true or false"),
        (7, "source is of type int"),
    ],
)
def test_a_wrong_source_is_refused_with_its_cause(source, cause):
    with pytest.raises(recurd.Error, match=cause):
        recurd.preset(source)


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(recurd.Error, match=f"{tmp_path}/config.json: No such file"):
        recurd.preset(tmp_path)


def test_define_takes_a_source_or_a_mix(client, name):
    assert summary(client.define(name, QWEN).layers) == "gated_delta_rule 6 2 6 32 48 3 0"
    mixed = recurd.preset(QWEN, bare=True, state_type="bf16") + recurd.preset(CONFIGS["product"][0])
    client.define(f"{name}-mixed", mixed)
    layers = client.model(f"{name}-mixed").layers
    assert list(layers) == mixed
    assert (layers[0].conv_width, layers[0].state_type) == (0, "bfloat16")
    assert layers[-1].num_householder == 2


def test_the_cli_lists_defines_and_undefines(client, name, tmp_path):
    assert [row["model"] for row in cli("--url=ipc:///none", "presets")] == recurd.presets()
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    url = f"--url={client.url}"
    cli(url, "define", name, "--from", tmp_path, "--from=rwkv7-2.9b", "--revision=r2", "--bare")
    model = client.model(name)
    want = recurd.preset(QWEN, bare=True) + recurd.preset("rwkv7-2.9b", bare=True)
    assert (list(model.layers), model.revision) == (want, "r2")
    assert cli(url, "undefine", name) == {"undefined": name}
    assert "there is no --from" in json.dumps(cli(url, "define", name))
    with pytest.raises(recurd.NotFoundError):
        client.model(name)
