"""The connector's options, and the settings of vLLM that it refuses at the start."""

import dataclasses
import math
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from recurd._errors import InvalidError, UnsupportedError
from recurd.vllm._settings import CONNECTOR


@dataclasses.dataclass(frozen=True)
class Options:
    """What `kv_connector_extra_config` may hold. Times are in seconds."""

    url: str | None = None
    token_file: str | None = None
    tls_ca: str | None = None
    publish: bool = True
    prompt_margin: int = 1
    lookup_timeout: float = 2.0
    transfer_timeout: float = 20.0

    @classmethod
    def of(cls, config: Any) -> "Options":
        given = config.kv_transfer_config.kv_connector_extra_config
        defaults = dataclasses.asdict(cls())
        for name, value in given.items():
            if name not in defaults:
                raise InvalidError(
                    f'{CONNECTOR} has no option "{name}"; its options are {", ".join(defaults)}'
                )
            if wanted := _objection(value, defaults[name]):
                raise InvalidError(f"{CONNECTOR}'s {name} is {value!r}, but must be {wanted}")
        return cls(**given)

    @property
    def lag_limit(self) -> float:
        """While a store has taken longer than this, the daemon is behind and gets no new ones."""
        return self.transfer_timeout / 10


def _objection(value: object, default: object) -> str | None:
    """Says what the value must be, if it is not of the default's kind."""
    if default is None:
        return None if isinstance(value, str | None) else "a string"
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    is_positive = type(value) in (int, float) and 0 < value < math.inf  # type: ignore[operator]
    if isinstance(default, int):
        return None if is_positive and isinstance(value, int) else "a whole number above 0"
    return None if is_positive else "a number of seconds above 0"


def unsupported(setting: str, cause: str) -> UnsupportedError:
    return UnsupportedError(f"{CONNECTOR} cannot go with {setting}, because {cause}")


def refuse_unsupported(config: Any) -> None:
    parallel, platform = config.parallel_config, type(current_platform)
    is_whole = "it needs each layer's tokens whole, at every rank"
    cuts_prompts = "it ends and resumes a prefill at any token"
    for is_set, setting, cause in (
        (
            platform.__module__.startswith("vllm.") and not current_platform.is_cuda(),
            platform.__name__,
            "it knows only the cache layouts that vLLM has on CUDA",
        ),
        (config.model_config.runner_type != "generate", "--runner pooling", "it serves generation"),
        (parallel.pipeline_parallel_size > 1, "--pipeline-parallel-size", is_whole),
        (parallel.decode_context_parallel_size > 1, "--decode-context-parallel-size", is_whole),
        (parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size", is_whole),
        (
            parallel.distributed_executor_backend == "external_launcher",
            "--distributed-executor-backend external_launcher",
            "the ranks' schedulers would not see a hit at the same step",
        ),
        (
            not config.scheduler_config.enable_chunked_prefill,
            "--no-enable-chunked-prefill",
            cuts_prompts,
        ),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", cuts_prompts),
        (config.cache_config.use_replayssm, "--use-replayssm", "it cannot read those states"),
        (
            config.aux_output_config.enabled,
            "--enable-return-routed-experts",
            "vLLM would then shorten a hit, to a position that has no state",
        ),
    ):
        if is_set:
            raise unsupported(setting, cause)
