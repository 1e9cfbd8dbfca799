"""What identifies a transformers model: its weights and config, and apart from those its adapters.

The revision covers the base model, so that it is the same whichever PEFT adapters are loaded. The
active adapters have a fingerprint of their own, which is context: they may change between calls.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from recurd._conversations.weights import Watch, fingerprint

_HELD_BY_DAEMON = ("conv1d.weight", "conv1d.bias", ".A_log", ".dt_bias", ".D")
_WRAPPED = ("base_layer", "original_module")  # under which PEFT keeps the module that it replaces

# These say where a model came from or what a call returns, and shape no state.
_INERT_SETTINGS = {
    *("_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("output_router_logits", "pad_token_id", "bos_token_id", "eos_token_id"),
}


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        str(name): _settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _INERT_SETTINGS
    }


def _is_adapter_layer(module: Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _own_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    """A dynamic rotary embedding rewrites its `inv_freq` as it runs, but keeps the original."""
    for tensors in (module._parameters, module._buffers):
        for name, tensor in tensors.items():
            if tensor is not None and f"original_{name}" not in tensors:
                yield name, tensor


class _Contents:
    """One walk over a model, under the names that it would have without adapters."""

    def __init__(self, model: Module) -> None:
        self.base: dict[str, Any] = {}
        self.modules: dict[str, Module] = {}
        self.adapter_layers: list[tuple[str, Any]] = []
        self._visit("", model)

    def _visit(self, prefix: str, module: Module) -> None:
        if _is_adapter_layer(module):
            self.adapter_layers.append((prefix, module))
            for name in _WRAPPED:
                if (wrapped := module._modules.get(name)) is not None:
                    return self._visit(prefix, wrapped)
        self.modules[prefix] = module
        for name, tensor in _own_tensors(module):
            self.base[prefix + name] = tensor
        for name, child in module._modules.items():
            if child is not None:
                self._visit(f"{prefix}{name}.", child)

    def active_adapters(self) -> dict[str, Any]:
        """The tensors and the settings of the adapters that a forward pass would apply."""
        found: dict[str, Any] = {}
        for place, layer in self.adapter_layers:
            prefix = place
            while prefix in found:  # adapter layers can wrap each other
                prefix += "inner."
            active = [] if layer.disable_adapters else list(layer.active_adapters)
            if active or layer.merged_adapters:
                found[prefix] = repr((type(layer).__name__, active, layer.merged_adapters))
            if not active:
                continue
            for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
                path = name.split(".")
                if path[0] not in _WRAPPED and not set(path).isdisjoint(active):
                    found[prefix + name] = tensor
            for name, table in vars(layer).items():  # such as LoRA's `scaling`
                if isinstance(table, dict) and not name.startswith("_"):
                    found |= {f"{prefix}{name}.{x}": table[x] for x in active if x in table}
        return found


class Identity:
    """It holds no tensor of the model between calls, so that a model can still be moved."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = self._read_config()
        self._watch = Watch(_Contents(model).base, _HELD_BY_DAEMON)
        self._adapters_watch: Watch | None = None
        self._adapters = ""

    def _read_config(self) -> str:
        return json.dumps(_settings(self._model.config.to_dict()), sort_keys=True, default=str)

    def revision(self) -> str:
        """Some quantised modules keep their scales where only a state_dict shows them."""
        contents = _Contents(self._model)
        everything = contents.base | {"config": self._config}
        for prefix, module in contents.modules.items():
            module._save_to_state_dict(everything, prefix, keep_vars=True)
        return fingerprint(everything)

    def inspect(self, *, thorough: bool) -> str | None:
        """The fingerprint of the active adapters, or "". None if the base model has changed."""
        contents = _Contents(self._model)
        if thorough and self._read_config() != self._config:
            return None
        if not self._watch.matches(contents.base, thorough=thorough):
            return None
        if not (active := contents.active_adapters()):
            return ""
        if not (self._adapters_watch and self._adapters_watch.matches(active, thorough=thorough)):
            self._adapters_watch, self._adapters = Watch(active), fingerprint(active)
        return self._adapters


def unsupported_adapters(model: Module) -> str | None:
    """Names what PEFT has set up for this one call, if no fingerprint of a batch could cover it."""
    wrapper = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None)
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        return "prompt tuning"
    for module in model.modules() if hasattr(model, "peft_config") else []:
        for hook in module._forward_pre_hooks.values():
            for name in ("adapter_names", "alora_offsets"):
                if getattr(hook, "keywords", {}).get(name) is not None:
                    return name
    return None
