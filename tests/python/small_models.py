"""A small transformers model of each family, with random weights, and a tokenizer."""

import functools

import tokenizers
import torch
import transformers

VOCABULARY = 97
_BASE = {"vocab_size": VOCABULARY, "hidden_size": 32, "pad_token_id": 0, "bos_token_id": 1}
_ATTENTION = _BASE | {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 48}
_KINDS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DELTA = (
    _ATTENTION
    | _KINDS
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
    }
)
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_QWEN_MOE = _DELTA | _EXPERTS | {"head_dim": 16, "shared_expert_intermediate_size": 16}
_MAMBA = _ATTENTION | {
    "mamba_n_heads": 4,
    "mamba_d_state": 12,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
}

CONFIGS = {
    "qwen3_5_text": _DELTA | {"head_dim": 16},
    "qwen3_next": _QWEN_MOE,
    "mamba2": _BASE
    | {
        "num_hidden_layers": 2,
        "num_heads": 4,
        "head_dim": 16,
        "state_size": 12,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "qwen3_5_moe_text": _QWEN_MOE,
    "olmo_hybrid": _DELTA,
    "kimi_linear": _ATTENTION
    | _KINDS
    | _EXPERTS
    | {
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "bamba": _MAMBA | {"num_hidden_layers": 3, "attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA | _KINDS | {"num_local_experts": 2, "shared_intermediate_size": 16},
    "falcon_h1": _MAMBA | {"num_hidden_layers": 2, "mamba_d_ssm": 64, "ssm_in_multiplier": 0.7},
    "nemotron_h": _ATTENTION
    | {
        "hybrid_override_pattern": "M*M-",
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 12,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "zamba2": _ATTENTION
    | {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "mamba"],
        "n_mamba_heads": 4,
        "mamba_d_state": 12,
        "adapter_rank": 4,
        "chunk_size": 16,
    },
}
MAIN_FAMILIES = list(CONFIGS)[:3]


def randomize(model, seed=0):
    """Large weights and slow decay, so that what a model says depends on its state."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.data = 0.3 * noise - 3
        elif name.endswith(("dt_bias", "conv1d.bias")):
            weight.data = 0.2 * noise
        elif weight.dim() > 1:
            weight.data = noise * weight.shape[-1] ** -0.5
    model.generation_config.eos_token_id = None
    return model.eval()


def build(family, seed=0):
    config = transformers.AutoConfig.for_model(
        family, **CONFIGS[family], eos_token_id=2, tie_word_embeddings=False
    )
    torch.manual_seed(seed)
    return randomize(transformers.AutoModelForCausalLM.from_config(config), seed)


def build_multimodal():
    """An image of 64 patches takes 16 tokens, whose id is 99."""
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    config = transformers.Qwen3_5Config(
        text_config=CONFIGS["qwen3_5_text"] | {"vocab_size": 100},
        vision_config=vision | {"out_hidden_size": 32, "patch_size": 2},
        image_token_id=99,
    )
    torch.manual_seed(0)
    model = randomize(transformers.Qwen3_5ForConditionalGeneration(config))
    model.generation_config.suppress_tokens = [99]
    return model


@functools.cache
def unchanged(family, device="cpu"):
    return build(family).to(device)


def prompt(length, seed=0, rows=1):
    return torch.randint(
        3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed)
    )


def greedy(model, ids, count=8, **keywords):
    if "attention_mask" not in keywords:
        keywords["attention_mask"] = torch.ones_like(ids)
    return model.generate(ids, max_new_tokens=count, do_sample=False, **keywords)


TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def make_tokenizer(template):
    symbols = ["<pad>", "<start>", "<end>", *map(chr, range(33, 33 + VOCABULARY - 3))]
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<end>", pad_token="<pad>", chat_template=template
    )


def make_folder(folder, family, template):
    make_tokenizer(template).save_pretrained(folder)
    build(family).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)
