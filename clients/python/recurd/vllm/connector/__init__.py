"""vLLM's KV connector for recurd: it stores checkpoints, and resumes requests at the longest match.

vLLM makes one connector in its scheduler and one in each worker. The scheduler's half looks prompts
up and decides what to store. It sends a `Plan` with each step, and the workers' half starts those
transfers and reports their ends. Neither half waits for the daemon. Whatever goes wrong with the
daemon or a transfer is a miss: vLLM computes those tokens itself.

This module only maps vLLM's interface to the two halves.
"""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from recurd.vllm.connector._groups import Groups
from recurd.vllm.connector._messages import Identity, Plan, Report
from recurd.vllm.connector._metrics import PrometheusMetrics, Recorder, Stats
from recurd.vllm.connector._options import Options, refuse_unsupported
from recurd.vllm.connector._scheduler import SchedulerHalf
from recurd.vllm.connector._worker import WorkerHalf

__all__ = ["RecurdConnector"]

_SOURCES = {"device": CacheHitSource.HOST, "host": CacheHitSource.HOST, "disk": CacheHitSource.DISK}


class RecurdConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    scheduler: SchedulerHalf
    worker: WorkerHalf

    requires_kv_delivery = False  # a checkpoint that is not stored is only a later miss
    has_unordered_loads = False  # a load begins after the work on the model's stream
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        refuse_unsupported(vllm_config)
        options, groups = Options.of(vllm_config), Groups(kv_cache_config)
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        self._recorder = Recorder()
        if role == KVConnectorRole.SCHEDULER:
            self.scheduler = SchedulerHalf(vllm_config, options, groups, self._recorder)
        else:
            self.worker = WorkerHalf(vllm_config, options, groups, self._recorder)

    def shutdown(self) -> None:
        (self.scheduler if self.role == KVConnectorRole.SCHEDULER else self.worker).close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self.scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata(self, metadata: dict[int, Identity]) -> None:
        self.scheduler.use(metadata[0])

    def on_new_request(self, request: Any) -> None:
        self.scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return True

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self.scheduler.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        source = _SOURCES.get(self.scheduler.tier(request), CacheHitSource.EXTERNAL_UNSPECIFIED)
        return {source: num_external_tokens} if num_external_tokens else {}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self.scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta is not None:
            self.scheduler.take(connector_output.kv_connector_worker_meta)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self.scheduler.finish(request)
        return False, None  # a store holds the blocks that it reads by itself

    def has_pending_push_work(self) -> bool:
        return self.scheduler.stores.any_pending()

    def has_pending_block_frees(self) -> bool:
        return self.scheduler.stores.frees_blocks_soon()

    def reset_cache(self) -> bool:
        return self.scheduler.erase()

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.worker.bind(kv_caches)

    def on_kv_cache_ready(self) -> None:
        self.worker.start()

    def get_handshake_metadata(self) -> Identity:
        return self.worker.identity

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        """This is vLLM's only call that comes before a step has written to any block."""
        self.worker.carry_out(kv_connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended, failed = self.worker.take_ended_loads()
        return KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def build_connector_worker_meta(self) -> Report | None:
        return self.worker.take_report()

    # vLLM requires these four, but no transfer takes place inside a forward pass.

    def start_load_kv(self, forward_context: Any, **keywords: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    # Metrics

    def get_kv_connector_stats(self) -> Stats | None:
        return self._recorder.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> PrometheusMetrics:
        return PrometheusMetrics(*arguments)
