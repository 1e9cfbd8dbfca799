"""Names the engine's models in the daemon by all that shapes a state, apart from the request.

That is every rank's weights, the model's config, the caches' types and vLLM's release. Each rank's
state depends on the other ranks' weights, so all ranks share one digest, and add their number to
it.
"""

import hashlib
import json
from typing import Any

import torch
from vllm.distributed import get_tp_group

from recurd._conversations.weights import fingerprint
from recurd._layer import Layer
from recurd.vllm._settings import RELEASE
from recurd.vllm.connector._messages import Identity


def identify(config: Any, runner: Any, layers: list[Layer], nonce: str = "") -> Identity:
    """Every rank must call this together. It reads all the weights once, on their device."""
    everything: dict[str, Any] = {"settings": _settings(config), "nonce": nonce}
    for role, model in (("model", runner.get_model()), ("draft", runner.get_draft_model())):
        if model is not None:
            tensors = model.state_dict(prefix=f"{role}.")
            everything |= {name: _as_it_lies(each) for name, each in tensors.items()}
    digests, group = [fingerprint(everything)], get_tp_group()
    if group.world_size > 1:
        own, digests = digests[0], digests * group.world_size
        torch.distributed.all_gather_object(digests, own, group=group.cpu_group)

    digest = hashlib.blake2b("".join(digests).encode(), digest_size=16).hexdigest()
    names = tuple(f"vllm/{digest}/{rank}" for rank in range(group.world_size))
    return Identity(names, tuple(layers))


def _as_it_lies(value: Any) -> Any:
    """A transposed weight would be copied to be read, and vLLM leaves little memory for that."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        return None
    return value if value.is_contiguous() else value.permute(value.dim_order())


def _settings(config: Any) -> str:
    model, cache, media = config.model_config, config.cache_config, None
    if model.multimodal_config is not None:
        media = [
            getattr(model.multimodal_config, name)
            for name in ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
        ]
    described = json.dumps(_without_origin(model.hf_config.to_dict()), sort_keys=True, default=str)
    # Such a rotary embedding chooses its factors by the length that vLLM was started with.
    longest = model.max_model_len if "longrope" in described else None
    types = (model.dtype, cache.cache_dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype)
    return repr((RELEASE, described, longest, model.quantization, types, media))


def _without_origin(settings: dict[Any, Any]) -> dict[str, Any]:
    """A model's checkpoints still serve it after its folder has moved."""
    return {
        str(name): _without_origin(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name not in ("_name_or_path", "_commit_hash", "transformers_version")
    }
