"""The connector's half in vLLM's scheduler: it follows each request, and plans the transfers.

A request is looked up when it arrives, and waits for the answer without holding up others. On a
hit, vLLM allocates blocks, and the request waits again while the workers load them. The workers
start a store before the step after the one that made its state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.logger import init_logger

import recurd
from recurd.vllm._settings import CONNECTOR, connector_of
from recurd.vllm.connector import _hooks
from recurd.vllm.connector._adapters import Adapters
from recurd.vllm.connector._checkpoints import Checkpoints
from recurd.vllm.connector._groups import Groups
from recurd.vllm.connector._link import Link
from recurd.vllm.connector._lookup import Lookup
from recurd.vllm.connector._messages import Identity, Load, Place, Plan, Report
from recurd.vllm.connector._metrics import Recorder
from recurd.vllm.connector._options import Options, unsupported
from recurd.vllm.connector._prompts import Prompt, has_plain_tokens
from recurd.vllm.connector._stores import Stores

logger = init_logger("vllm.recurd")


@dataclass
class _Tracked:
    prompt: Prompt
    lookup: Lookup | None = None  # from when it waits for admission, until it is admitted
    tier: str = ""
    has_stops: bool = False


class SchedulerHalf:
    stores: Stores
    _link: Link

    def __init__(self, config: Any, options: Options, groups: Groups, recorder: Recorder) -> None:
        self._config, self._options = config, options
        self._groups, self._recorder = groups, recorder
        self._adapters = Adapters()
        self._requests: dict[str, _Tracked] = {}
        self._loads: list[Load] = []
        self._was_reset = False

    def bind(self, manager: Any) -> None:
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.engine.core import EngineCore, EngineCoreProc

        core, scheduler = _hooks.caller(EngineCore), _hooks.caller(Scheduler)
        if (outer := connector_of(core.vllm_config)) != CONNECTOR:
            raise unsupported(str(outer), "it must be the only connector")
        self._manager, self._executor = manager, core.model_executor
        self._steps_by_itself = isinstance(core, EngineCoreProc)
        ranks = self._config.parallel_config.tensor_parallel_size
        self.stores = Stores(manager, self._groups, ranks, self._may_store, self._recorder)
        self._checkpoints = Checkpoints(
            scheduler, self._groups, self.stores, self._options.prompt_margin
        )

        _hooks.wrap(scheduler, "_get_local_prefix_cache_hit", self._reuse_cached_kv)
        _hooks.wrap(manager, "reset_prefix_cache", self._reset_after_stores)
        _hooks.wrap(core, "add_lora", self._add_adapter)
        _hooks.wrap(core, "remove_lora", self._remove_adapter)

    def use(self, identity: Identity) -> None:
        old = getattr(self, "_link", None)
        if old is None or old.identity != identity:
            self._link = Link(self._options, identity)
            self._link.open(wait=old is None)
            if old is not None:
                old.close()

    def close(self) -> None:
        if hasattr(self, "_link"):
            self._link.close()

    # A request's life

    def add(self, request: Any) -> None:
        if has_plain_tokens(request):
            adapter = request.lora_request and self._adapters.digest(request.lora_request)
            tracked = self._requests[request.request_id] = _Tracked(Prompt(request, adapter))
            self._match(tracked)

    def tokens_to_load(self, request: Any, local: int) -> int | None:
        """`local` tokens are in vLLM's own cache. None means that the look-up has not ended."""
        if (tracked := self._requests.get(request.request_id)) is None:
            return 0
        if (match := self._match(tracked)) is None:
            return None
        if not tracked.has_stops:
            tracked.has_stops = True
            if self._may_store():
                self._checkpoints.choose_stops(tracked.prompt, match)
        return max(match - local, 0)

    def tier(self, request: Any) -> str:
        return self._requests[request.request_id].tier

    def admit(self, request: Any, blocks: Any, count: int) -> None:
        """vLLM has allocated the request's blocks, and wants `count` tokens loaded into them."""
        tracked = self._requests.get(request.request_id)
        if tracked is None or tracked.lookup is None:
            return
        position, tracked.tier = tracked.lookup.position, tracked.lookup.tier
        tracked.lookup = None  # after a preemption, there may be a longer match
        if count:
            assert position is not None
            prefix = tracked.prompt.prefix(position)
            assert prefix is not None
            tables, index = blocks.get_block_ids(), (position - 1) // self._groups.state_block_size
            place = Place(
                {group: tables[group][index] for group in self._groups.states},
                {
                    g: tables[g][: -(-position // x.block_size)]
                    for g, x in self._groups.pages.items()
                },
            )
            self._loads.append(Load(request.request_id, prefix, place, position - count))

    def plan(self, step: Any) -> Plan:
        plan = Plan(self.stores.take_unsent(), self._loads)
        self._loads = []
        if plan.loads or step.total_num_scheduled_tokens:  # else the weights may be asleep
            plan.after_reset, self._was_reset = self._was_reset, False
        self._checkpoints.follow(step)
        return plan

    def take(self, report: Report) -> None:
        self.stores.take_report(report)
        if report.identity is not None:
            self.use(report.identity)

    def finish(self, request: Any) -> None:
        tracked = self._requests.pop(request.request_id, None)
        self._checkpoints.finish(request, tracked.prompt if tracked else None)
        # An engine in its caller's process takes no step until the next request comes.
        if not self._steps_by_itself and (unsent := self.stores.take_unsent()):
            self._executor.collective_rpc(_carry_out, args=(Plan(unsent), False))

    def erase(self) -> bool:
        self._end_stores()
        for tracked in self._requests.values():
            tracked.lookup = None
        try:
            self._link.erase()
        except recurd.Error as error:
            logger.error("recurd: the checkpoints were not erased: %s", error)
            return False
        return True

    # Look-ups and stores

    def _match(self, tracked: _Tracked) -> int | None:
        may_load = self._config.kv_transfer_config.is_kv_consumer
        if not may_load or tracked.prompt.request.skip_reading_external_kv:
            return 0
        if tracked.lookup is None:
            tracked.lookup = Lookup(tracked.prompt, self._options.lookup_timeout, self._recorder)
        return tracked.lookup.poll(self._link, self.stores)

    def _may_store(self) -> bool:
        return bool(self._config.kv_transfer_config.is_kv_producer and self._link.models)

    def _end_stores(self) -> None:
        if self.stores.any_pending():
            self._executor.collective_rpc(_carry_out, args=(Plan(self.stores.take_unsent()), True))
            self.stores.forget_all()

    # Wrappers around vLLM's methods

    def _reuse_cached_kv(self, find: Callable[..., Any], request: Any, limit: int | None) -> Any:
        """vLLM's own hit ends where it has a state. Under a longer match, all its KV is of use."""
        _, local, junction, _ = found = find(request, limit)
        tracked = self._requests.get(request.request_id)
        if tracked is None or (match := self._match(tracked) or 0) <= local:
            return found
        blocks, local, _, lacks_state = self._manager.get_computed_blocks_for_connector(
            request, match - 1
        )
        return blocks, local, junction, lacks_state

    def _reset_after_stores(self, reset: Callable[[], bool]) -> bool:
        """vLLM refuses to reset its own cache while a store holds a block."""
        self._end_stores()
        is_empty = reset()
        self._was_reset |= is_empty
        return is_empty

    def _add_adapter(self, add: Callable[[Any], bool], adapter: Any) -> bool:
        self._adapters.digest(adapter)
        return add(adapter)

    def _remove_adapter(self, remove: Callable[[int], bool], adapter_id: int) -> bool:
        self._adapters.forget(adapter_id)
        return remove(adapter_id)


def _carry_out(_: Any, plan: Plan, wait: bool) -> None:
    """Runs in each worker, between steps."""
    worker = get_kv_transfer_group().worker
    worker.carry_out(plan)
    if wait:
        worker.wait_for_stores()
