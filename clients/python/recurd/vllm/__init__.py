"""recurd's plug-in for vLLM: the kernels, and the connector.

    vllm serve MODEL --additional-config '{"recurd_kernels": true}' \\
        --kv-transfer-config '{"kv_connector": "RecurdConnector", "kv_role": "kv_both"}'

vLLM calls `register` in each of its processes, before it knows the flags. So `register` only hooks
two steps of an engine's start, and without a flag both hooks do nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

from recurd.vllm import _settings

__all__ = ["register"]


def register() -> None:
    """The entry point in `vllm.general_plugins`. It is safe under any release of vLLM."""
    from vllm.config import VllmConfig

    VllmConfig.__post_init__ = _then_check(VllmConfig.__post_init__)
    if not _settings.is_supported_release():
        return

    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.platforms import current_platform

    name = _settings.CONNECTOR
    KVConnectorFactory.register_connector(name, "recurd.vllm.connector", name)
    current_platform.update_block_size_for_backend = functools.partial(
        _size_blocks, current_platform.update_block_size_for_backend
    )


def _then_check(complete: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(complete)
    def complete_and_check(config: Any) -> None:
        _settings.check_release(config)
        complete(config)
        _settings.check_kernels(config)

    return complete_and_check


def _size_blocks(size_blocks: Callable[[Any], None], config: Any) -> None:
    """A worker sizes its blocks after it has built the model, and before it first runs it."""
    if not _settings.wants_kernels(config):
        size_blocks(config)
        return

    from recurd.vllm import _layers, _pages

    _layers.replace_kernels(config)
    with _pages.counting_rings(config):
        size_blocks(config)
