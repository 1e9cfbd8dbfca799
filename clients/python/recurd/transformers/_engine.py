"""Puts a model on recurd by replacing some of its methods, and undoes that.

`use` identifies the weights, defines the recurd model and returns an `Engine`. It raises
UnsupportedError, and changes nothing, if the model has no recurrent layer that recurd can run.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any, cast

import torch

from recurd import _checks
from recurd._client import Client, Model
from recurd._conversations.conversation import Conversation
from recurd._conversations.route import PathChoice, Route
from recurd._conversations.turn import Durability, NewAttachments, Prompt, Turn
from recurd._errors import ConflictError, InvalidError, UnsupportedError
from recurd.transformers import _forward, _generate, _mixers, _prompt, _training
from recurd.transformers._cache import Cache, check_ids
from recurd.transformers._identity import Identity
from recurd.transformers._session import Session

_ABSENT = object()
_NOT_FOR_A_TURN = (*_forward.CACHE_NAMES, "inputs_embeds", "position_ids", "streamer")


@_checks.signatures
class Engine:
    """From `use`. `hf_model` is the model that was given."""

    def __init__(self, session: Session) -> None:
        self.hf_model = session.model
        self._session = session
        self._replaced: list[tuple[object, str, object]] = []
        self._close_route = weakref.finalize(session, session.route.close)
        self._install()

    @property
    def model(self) -> Model:
        """The recurd model."""
        return self._session.route.model

    @property
    def path(self) -> str:
        """Either "attached" or "inline"."""
        return self._session.route.path

    def __repr__(self) -> str:
        return f"<recurd.transformers.Engine of model {self.model.name!r} on {self._session.route}>"

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives the model its own layers back. Named sequences stay in the daemon."""
        with self._session.route.lock:
            while self._replaced:
                owner, name, former = self._replaced.pop()
                if former is _ABSENT:
                    del vars(owner)[name]
                else:
                    vars(owner)[name] = former
            self._session.conversations.clear()
            self._close_route()

    def cache(self, ids: Iterable[str] | str, *, salt: str | None = None) -> Cache:
        """The cache for a batch, with a conversation for each row, which is begun or resumed.

        What these rows store is found only by prompts with the same `salt`, which they then keep.
        """
        _checks.optional_text("salt", salt)
        conversations = self._session.conversations
        with self._session.call():
            cache = Cache(self._session, [conversations.open(id, salt) for id in check_ids(ids)])
            conversations.remember(cache._rows)
            return cache

    def turn(
        self,
        id: str,
        prompt: Prompt,
        max_new_tokens: int,
        *,
        salt: str | None = None,
        on_token: Callable[[int], object] | None = None,
        attachments: NewAttachments = None,
        durability: Durability = "disk",
        publish: bool = False,
        **settings: Any,
    ) -> list[int]:
        """Replies to a whole conversation, reading as little of it as it can, and saves it.

        Returns the new tokens, which `on_token` gets as they come. `prompt` may be a function of
        the saved attachments, and `attachments` one of the reply. `settings` go to `generate`, as
        do images. With no `durability` the turn ends in a checkpoint.
        """
        if refused := [name for name in _NOT_FOR_A_TURN if name in settings]:
            raise InvalidError(f"turn() takes no {refused[0]}: use cache() and generate() for that")
        if {settings.get("num_beams", 1), settings.get("num_return_sequences", 1)} != {1}:
            raise InvalidError("turn() makes one reply: use cache() and generate() for beams")
        if not torch.as_tensor(settings.pop("attention_mask", 1)).all():
            raise InvalidError("turn() takes one conversation, without padding")
        generate = functools.partial(self._reply, settings)
        return Turn(
            self._session.conversations,
            generate,
            id,
            prompt,
            max_new_tokens,
            salt,
            on_token,
            attachments,
            durability,
            publish,
        ).take()

    def _reply(
        self,
        settings: dict[str, Any],
        conversation: Conversation,
        tokens: list[int],
        count: int,
        emit: Callable[[int], None],
    ) -> None:
        model, cache = self.hf_model, Cache(self._session, [conversation])
        _forward.can_run(self._session, cache)
        ids = torch.tensor([tokens], device=model.device)
        keywords = settings | {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": count,
            "num_beams": 1,
            "num_return_sequences": 1,
            "streamer": _Streamer(emit),
        }
        if (types := settings.get("mm_token_type_ids")) is not None:  # a resumed reply is text
            missing = len(tokens) - types.shape[1]
            keywords["mm_token_type_ids"] = torch.nn.functional.pad(types, (0, missing))
        config = keywords.pop("generation_config", None)
        model.generate.run(cache, config, (), keywords, may_edit=True)

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def _wrap(self, name: str, wrapper: Callable[..., Any], *args: Any) -> None:
        own = getattr(self.hf_model, name)
        self._replace(self.hf_model, name, functools.partial(wrapper, own, *args))

    def _install(self) -> None:
        session, model = self._session, self.hf_model
        for layer, (mixer, family) in enumerate(session.mixers):
            ours = functools.partial(family.forward, mixer)
            without_step = functools.partial(_training.forward, mixer, family, mixer.forward)
            forward = functools.partial(_mix, session, layer, ours, without_step)
            self._replace(mixer, "forward", forward)
        running: list[_forward.Generation] = []
        for module in {model, model.base_model}:
            self._replace(module, "forward", _forward.Forward(session, module.forward, running))
        session.reader = functools.partial(_read, model.base_model.forward)
        if hasattr(model, "generate"):
            self._replace(model, "generate", _generate.Generate(session, model.generate))
            self._wrap("_get_stopping_criteria", _generate.get_stopping_criteria, running)
            if model.forward.needs_alias:
                self._wrap("_prepare_cache_for_generation", _generate.prepare_cache)
        self._replace(model, "_is_stateful", False)  # or transformers would refuse to speculate


class _Streamer:
    """Passes on what `generate` streams, but for the prompt, which comes first."""

    def __init__(self, emit: Callable[[int], None]) -> None:
        self._emit, self._has_prompt = emit, False

    def put(self, ids: torch.Tensor) -> None:
        for token in ids.flatten().tolist() if self._has_prompt else []:
            self._emit(token)
        self._has_prompt = True

    def end(self) -> None:
        pass


def _read(forward: _forward.Forward, conversation: Conversation, tokens: list[int]) -> None:
    start = len(conversation.history)
    forward.read_alone(conversation, _prompt.Prompt(tokens, start), start + len(tokens), None)


def _mix(
    session: Session,
    layer: int,
    ours: Callable[..., Any],
    without_step: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if session.step is None:
        return without_step(*args, **kwargs)
    hidden = args[0] if args else kwargs["hidden_states"]
    return ours(hidden, functools.partial(session.step.advance, layer))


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
    the weights and the config, so that no others resume these states. `keep_bytes` bounds the KV
    that stays in this process for caches that have been dropped.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "base_model"):
        raise _checks.wrong_type("model", model, "a transformers model")
    if hasattr(model, "get_base_model"):  # PEFT's wrapper, which calls the model within
        model = cast(Any, model).get_base_model()
    if isinstance(vars(model).get("forward"), _forward.Forward):
        raise ConflictError("the model is on recurd already: close its engine first")
    keep_bytes = _checks.size("keep_bytes", keep_bytes)
    mixers = _mixers.find(model)
    devices = {weight.device for mixer, _ in mixers for weight in mixer.parameters()}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise UnsupportedError(
            f"the recurrent layers are on {', '.join(sorted(map(str, devices)))}, but must be on "
            "the CPU or on one GPU"
        )
    layers = [_mixers.as_layer(mixer, family) for mixer, family in mixers]
    identity = Identity(model)
    if revision is None:
        revision = identity.revision()
    if name is None:
        stem = PurePath(model.name_or_path).name[:48] or model.config.model_type
        name = f"{stem}@{revision[:48]}"
    route = Route(
        client,
        name,
        layers,
        revision=revision,
        deterministic=deterministic,
        device=devices.pop(),
        path=path,
    )
    return Engine(Session(model, route, identity, keep_bytes))
