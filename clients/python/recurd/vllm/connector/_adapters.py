"""Names each LoRA adapter by the contents of its files, which a thread reads.

A name or a path would not do, because checkpoints outlive the engine, and the files may be replaced
meanwhile. If they are replaced while the engine runs, vLLM may have either version in memory. That
adapter then has no digest, and so no checkpoints, until it is loaded again.
"""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from vllm.logger import init_logger
from vllm.lora.utils import get_adapter_absolute_path

logger = init_logger("vllm.recurd")

_Versions = list[tuple[Path, int, int]]


class Adapters:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "recurd-adapters")
        self._first_seen: dict[int, tuple[_Versions, str]] = {}

    def digest(self, adapter: Any) -> Future[str | None]:
        """Call this whenever vLLM may load the adapter."""
        return self._thread.submit(self._digest, adapter)

    def forget(self, adapter_id: int) -> None:
        self._thread.submit(self._first_seen.pop, adapter_id, None)

    def _digest(self, adapter: Any) -> str | None:
        try:
            files = sorted(Path(get_adapter_absolute_path(adapter.lora_path)).glob("adapter_*"))
            versions = [(each, each.stat().st_mtime_ns, each.stat().st_size) for each in files]
            if adapter.load_inplace or adapter.lora_int_id not in self._first_seen:
                self._first_seen[adapter.lora_int_id] = (versions, _hash_files(files))
        except Exception as error:  # of the disk or of a model hub; vLLM will report it too
            logger.warning_once("recurd: no checkpoints for an adapter: %s", str(error))
            return None
        first_versions, digest = self._first_seen[adapter.lora_int_id]
        return digest if files and versions == first_versions else None


def _hash_files(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        digest.update(f"{path.name} {path.stat().st_size}\n".encode())
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    return digest.hexdigest()
