"""Folders with a small random model of each family, in sizes that vLLM's kernels accept."""

import functools
import json

import safetensors.torch
import small_models
import torch
import transformers

VOCABULARY = small_models.VOCABULARY

_ATTENTION = {"hidden_size": 128, "head_dim": 64, "num_key_value_heads": 1}
_DELTA = _ATTENTION | {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}

# What differs from the configs in small_models.
SIZES = {
    "qwen3_5_text": _DELTA | {"rope_parameters": _ROPE},
    "qwen3_next": _DELTA | {"mlp_only_layers": [0, 1, 2]},
    "olmo_hybrid": _DELTA | {"num_key_value_heads": 2, "linear_key_head_dim": 64},
    "kimi_linear": {
        "hidden_size": 128,
        "num_hidden_layers": 1,  # its kernels are the slowest to interpret
        "layer_types": ["linear_attention"],  # its other layers need kernels for MLA
        "mlp_layer_types": ["dense"],
        "linear_head_dim": 32,
    },
    "mamba2": {
        "hidden_size": 64,
        "head_dim": 32,
        "state_size": 32,
        "chunk_size": 64,
        # Along a run of one token a layer's output can pass through zero, and the norm would then
        # magnify bf16's rounding into errors of 0.6, in transformers too.
        "layer_norm_epsilon": 0.1,
    },
    "nemotron_h": _ATTENTION | {"mamba_head_dim": 32, "ssm_state_size": 32, "chunk_size": 64},
}

# Weights that transformers saves under other names than vLLM loads.
_RENAMED = {
    "olmo_hybrid": {
        ".attention_layer_norm": ".input_layernorm",
        ".feedforward_layer_norm": ".post_attention_layernorm",
    },
    "kimi_linear": {".block_sparse_moe": ".mlp"},
}


def make(folder, family="qwen3_5_text", seed=0, **changes):
    """Saves a model and a tokenizer with a chat template, and returns the folder."""
    sizes = small_models.CONFIGS[family] | SIZES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(
        family, **sizes, eos_token_id=2, tie_word_embeddings=False
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    small_models.randomize(model, seed).save_pretrained(folder)
    small_models.make_tokenizer(small_models.TEMPLATE).save_pretrained(folder)
    if family in _RENAMED:
        _rename_weights(folder / "model.safetensors", _RENAMED[family])
    if family == "kimi_linear":
        _describe_kimi_layers(folder / "config.json", config)
    return folder


def _rename_weights(path, new_names):
    weights = safetensors.torch.load(path.read_bytes())
    for old, new in new_names.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    safetensors.torch.save_file(weights, path)


def _describe_kimi_layers(path, config):
    """vLLM reads the fields of the model's makers, which transformers does not write."""
    count = config.num_hidden_layers
    fields = {
        "first_k_dense_replace": count,
        "kv_lora_rank": None,
        "head_dim": 64,
        "linear_attn_config": {
            "kda_layers": list(range(1, count + 1)),
            "full_attn_layers": [],
            "num_heads": config.linear_num_heads,
            "head_dim": config.linear_head_dim,
            "short_conv_kernel_size": config.linear_conv_kernel_dim,
        },
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def prompt(length, seed=0):
    return small_models.prompt(length, seed)[0].tolist()


@functools.cache
def _reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False
    )


def reference_logprobs(folder, prompt, reply):
    """What transformers gives for the tokens of `reply`, in fp32 and in one pass."""
    with torch.no_grad():
        logits = _reference(folder)(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply].tolist()
