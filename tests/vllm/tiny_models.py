"""Folders with a small random model of each family, in sizes that vLLM's kernels accept."""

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
    return folder


def prompt(length, seed=0):
    return small_models.prompt(length, seed)[0].tolist()


def reference_logprobs(folder, prompt, reply):
    """What transformers gives for the tokens of `reply`, in fp32 and in one pass."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply].tolist()
