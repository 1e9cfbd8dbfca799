"""Puts a model on recurd by giving some of its modules another `forward`, and undoes that."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any, cast

import torch

from recurd import _checks, _route
from recurd._client import Client
from recurd._errors import ConflictError, Error, UnsupportedError
from recurd._route import PathChoice, Route
from recurd.transformers import _forward, _generate, _mixers
from recurd.transformers._cache import Cache, check_ids
from recurd.transformers._conversation import Conversation
from recurd.transformers._step import Step

_ABSENT = object()
_RECORD_BYTES = 1 << 14  # so that the number of conversations kept is bounded too


@_checks.signatures
class Engine:
    """From `use`. `model` is the recurd model, and `path` is "attached" or "inline"."""

    def __init__(self, hf_model: Any, route: Route, keep_bytes: int) -> None:
        self.hf_model = hf_model
        self.model = route.model
        self.path = route.path
        self._route = route
        self._keep_bytes = keep_bytes
        self._attends = any(hasattr(each, "is_causal") for each in hf_model.get_decoder().modules())
        self._kept: collections.OrderedDict[str, Conversation] = collections.OrderedDict()
        self._step: Step | None = None  # of the forward pass that is running
        self._generation: _forward.Generation | None = None
        self._replaced: list[tuple[object, str, object]] = []
        self._close_route = weakref.finalize(self, route.close)

    def __repr__(self) -> str:
        return f"<recurd.transformers.Engine of model {self.model.name!r} on {self._route}>"

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives the model its own layers back. Named sequences stay in the daemon."""
        while self._replaced:
            owner, name, former = self._replaced.pop()
            if former is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = former
        self._kept.clear()
        self._close_route()

    def cache(self, ids: Iterable[str] | str, *, salt: str | None = None) -> Cache:
        """The cache for a batch, with a sequence for each row, which is created or resumed.

        What these rows store is found only by prompts with the same `salt`.
        """
        with self._route.hold():
            self._route.settle()
            rows = [self._find(id, salt) for id in check_ids(ids)]
            cache = Cache(self, rows)
            self._remember(rows)
            return cache

    def _temporary_cache(self, size: int) -> Cache:
        rows = [Conversation.open(self._route, None, self._attends, None) for _ in range(size)]
        return Cache(self, rows)

    def _find(self, id: str, salt: str | None) -> Conversation:
        kept = self._kept.get(id)
        if kept is None or not kept.is_in_step():
            return Conversation.open(self._route, id, self._attends, salt)
        kept.salt = kept.salt if salt is None else salt
        return kept

    def _remember(self, rows: Iterable[Conversation]) -> None:
        """A dropped cache's KV stays here for a while, and then goes to the daemon."""
        for row in rows:
            self._kept[row.sequence.id] = row
            self._kept.move_to_end(row.sequence.id)
        room = self._keep_bytes
        for row in list(reversed(self._kept.values())):
            if not row.caches and (room := room - row.nbytes() - _RECORD_BYTES) < 0:
                self._forget(row)
                with contextlib.suppress(Error):  # without room there, generate() reads it again
                    if row.tokens and row.is_in_step():
                        row.store(None, durable=False)

    def _forget(self, row: Conversation) -> None:
        self._kept.pop(row.sequence.id, None)

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def _install(self, mixers: list[tuple[torch.nn.Module, _mixers.Family]]) -> None:
        model = self.hf_model
        for layer, (mixer, family) in enumerate(mixers):
            forward = functools.partial(family.forward, mixer)
            self._replace(
                mixer, "forward", functools.partial(_mix, self, layer, forward, mixer.forward)
            )
        for module in {model, model.base_model}:
            self._replace(module, "forward", _forward.Forward(self, module.forward))
        if hasattr(model, "generate"):
            self._replace(model, "generate", _generate.Generate(self, model.generate))
            if model.forward.needs_alias:
                prepare = functools.partial(
                    _generate.prepare_cache, model._prepare_cache_for_generation
                )
                self._replace(model, "_prepare_cache_for_generation", prepare)
        self._replace(model, "_is_stateful", False)  # or transformers would refuse to speculate


def _mix(
    engine: Engine,
    layer: int,
    ours: Callable[..., Any],
    own: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if engine._step is None:
        return own(*args, **kwargs)
    hidden = args[0] if args else kwargs["hidden_states"]
    return ours(hidden, functools.partial(engine._step.advance, layer))


@_checks.signature
def use(
    model: Any,
    client: Client,
    name: str | None = None,
    *,
    revision: str | None = None,
    path: PathChoice = "auto",
    deterministic: bool = False,
    keep_bytes: int = 1 << 30,
) -> Engine:
    """Routes a transformers model's recurrent layers through recurd, until the engine is closed.

    Call it once the model has its device, type and weights. `revision` defaults to a fingerprint of
    the weights, so that no other weights resume these states. `keep_bytes` bounds the KV that stays
    in this process for caches that have been dropped.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "base_model"):
        raise _checks.wrong_type("model", model, "a transformers model")
    if hasattr(model, "get_base_model"):  # PEFT's wrapper, which calls the model within
        model = cast(Any, model).get_base_model()
    if isinstance(vars(model).get("forward"), _forward.Forward):
        raise ConflictError("the model is on recurd already: close its engine first")
    keep_bytes = _checks.integer("keep_bytes", keep_bytes, 0, _checks.INT64_MAX)
    mixers = _mixers.find(model)
    devices = {weight.device for mixer, _ in mixers for weight in mixer.parameters()}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise UnsupportedError(
            f"the recurrent layers are on {', '.join(sorted(map(str, devices)))}, but must be on "
            "the CPU or on one GPU"
        )
    if revision is None:
        revision = _route.fingerprint(model.named_parameters())
    if name is None:
        name = (
            f"{PurePath(model.name_or_path).name[:48] or model.config.model_type}@{revision[:48]}"
        )
    layers = [family.describe(mixer) for mixer, family in mixers]
    defined = _route.define(client, name, layers, revision, deterministic)
    engine = Engine(model, Route(defined, devices.pop(), path), keep_bytes)
    engine._install(mixers)
    return engine
