"""Reads recurd's flags from vLLM's config, and refuses what they cannot go with.

The checks run while the config is built, so a refusal comes before any weight is loaded.
"""

from typing import Any

from recurd._errors import UnsupportedError

RELEASE = "0.36.0"
"""The plug-in replaces private methods and reads private layouts, so it knows one release."""

KERNELS = "recurd_kernels"
CONNECTOR = "RecurdConnector"


def _installed_release() -> str:
    import vllm

    return str(vllm.__version__).partition("+")[0]


def is_supported_release() -> bool:
    return _installed_release() == RELEASE


def wants_kernels(config: Any) -> bool:
    extra = getattr(config, "additional_config", None)
    value = extra.get(KERNELS, False) if isinstance(extra, dict) else False
    if not isinstance(value, bool):
        raise UnsupportedError(f"{KERNELS} is {value!r}, but must be true or false, without quotes")
    return value


def connector_of(config: Any) -> str | None:
    return getattr(config.kv_transfer_config, "kv_connector", None)


def check_release(config: Any) -> None:
    flag = KERNELS if wants_kernels(config) else connector_of(config)
    if flag in (KERNELS, CONNECTOR) and not is_supported_release():
        raise UnsupportedError(
            f"{flag} needs vLLM {RELEASE}, but this is vLLM {_installed_release()}; "
            f"install vllm=={RELEASE}"
        )


def check_kernels(config: Any) -> None:
    if not wants_kernels(config):
        return

    from vllm import envs
    from vllm.platforms import current_platform

    # On vLLM's other platforms the layers go round the methods that recurd replaces.
    platform = type(current_platform)
    if platform.__module__.startswith("vllm.") and not current_platform.is_cuda():
        raise UnsupportedError(f"{KERNELS} needs vLLM on CUDA, but it runs on {platform.__name__}")
    for is_set, setting, cause in (
        (config.cache_config.use_replayssm, "--use-replayssm", "recurd defers writes itself"),
        (config.kernel_config.monokernel, "--monokernel", "it replaces the same layers"),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", "recurd picks kernels by the batch"),
    ):
        if is_set:
            raise UnsupportedError(
                f"{KERNELS} cannot go with {setting}, because {cause}; drop one of the two"
            )
