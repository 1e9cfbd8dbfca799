"""The connector's half in one of vLLM's workers: it starts the planned transfers, and polls them.

librecurd runs the transfers on its own threads, after the work that is on the model's stream. One
that is overdue is cancelled. Every planned transfer is reported once, whether it worked, failed or
never began, and only when it no longer touches the cache.
"""

import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank

import recurd
from recurd.vllm.connector import _hooks
from recurd.vllm.connector._draft_stops import DraftStops
from recurd.vllm.connector._groups import Groups
from recurd.vllm.connector._identity import identify
from recurd.vllm.connector._link import Link
from recurd.vllm.connector._memory import Memory
from recurd.vllm.connector._messages import Identity, Load, Plan, Report, Store
from recurd.vllm.connector._metrics import Recorder
from recurd.vllm.connector._options import Options


class _Running:
    """A load or a store. It has no transfer if it could not begin."""

    def __init__(self, tokens_saved: int = 0) -> None:
        self.transfer: recurd.Transfer | None = None
        self.began = time.monotonic()
        self.tokens_saved = tokens_saved
        self.outcome = "skipped"
        self.is_read = False

    def has_let_go(self) -> bool:
        return self.transfer is None or self.transfer.source_done()


class WorkerHalf:
    _memory: Memory
    _link: Link

    def __init__(self, config: Any, options: Options, groups: Groups, recorder: Recorder) -> None:
        self._config, self._options = config, options
        self._groups, self._recorder = groups, recorder
        self._loads: dict[str, _Running] = {}
        self._stores: dict[int, _Running] = {}
        self._report = Report()
        self._weights_were_replaced = False

    @property
    def identity(self) -> Identity:
        return self._link.identity

    def bind(self, caches: dict[str, torch.Tensor]) -> None:
        self._memory = Memory(self._config, self._groups, caches)

    def start(self) -> None:
        """vLLM has captured its graphs, so other threads may now use the GPU."""
        from vllm.v1.worker.worker_base import WorkerBase

        self._runner = _hooks.caller(WorkerBase).model_runner
        self._rank = get_tensor_model_parallel_rank()
        _hooks.wrap(self._runner, "on_target_weights_replaced", self._note_new_weights)
        if self._config.speculative_config and self._config.scheduler_config.async_scheduling:
            DraftStops(self._runner)
        identity = identify(self._config, self._runner, self._memory.layers())
        self._link = Link(self._options, identity, self._describe)
        self._link.open(wait=True)

    def close(self) -> None:
        if hasattr(self, "_link"):
            self.wait_for_stores()
            self._link.close()

    @torch.inference_mode()
    def carry_out(self, plan: Plan) -> None:
        if plan.after_reset or self._weights_were_replaced:
            self._identify_again(is_cache_empty=plan.after_reset)
        # Stores come first, because a load may have been given a block that one is copied from.
        if plan.stores:
            self._memory.assemble(plan.stores)
            for store in plan.stores:
                self._stores[store.id] = running = _Running()
                self._begin(running, self._put, store)
        if plan.loads:
            self._memory.clear(plan.loads)
            for load in plan.loads:
                saved = len(load.prefix.tokens) - load.start if self._rank == 0 else 0
                self._loads[load.request_id] = running = _Running(saved)
                self._begin(running, self._fetch, load)

    def take_ended_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and those of them whose loads failed."""
        ended = {key for key, load in self._loads.items() if self._has_ended("load", load)}
        return ended, {key for key in ended if self._loads.pop(key).outcome != "done"}

    def take_report(self) -> Report | None:
        self._poll_stores()
        report = self._report
        if not (report.read or report.ended or report.late or report.identity):
            return None
        self._report = Report()
        return report

    def wait_for_stores(self) -> None:
        while self._poll_stores():
            time.sleep(0.001)

    def _describe(self, models: list[recurd.Model]) -> recurd.Tensors:
        return self._memory.tensors(models[self._rank])

    def _begin(self, running: _Running, call: Callable[..., Any], job: Load | Store) -> None:
        if not (models := self._link.models):
            return
        prefix, address = job.prefix, self._memory.address(job.place)
        try:
            running.transfer = call(
                models[self._rank], job, salt=prefix.salt, context=prefix.context, **address
            )
        except recurd.Error as error:
            running.outcome = "failed"
            self._link.report(error)

    def _put(self, model: recurd.Model, store: Store, **keywords: Any) -> recurd.Transfer:
        publish = self._options.publish and self._link.has_store
        return model.put(store.prefix.tokens, self._link.tensors, publish=publish, **keywords)

    def _fetch(self, model: recurd.Model, load: Load, **keywords: Any) -> recurd.Transfer:
        return model.fetch(load.prefix.tokens, self._link.tensors, start=load.start, **keywords)

    def _poll_stores(self) -> bool:
        """Returns whether any is left."""
        for store_id, store in list(self._stores.items()):
            has_ended = self._has_ended("store", store)
            if not store.is_read and store.has_let_go():
                store.is_read = True
                self._report.read[store_id] = 1
            if has_ended:
                self._report.ended[store_id] = 1
                del self._stores[store_id]
            elif time.monotonic() - store.began > self._options.lag_limit:
                self._report.late.add(store_id)
        return bool(self._stores)

    def _has_ended(self, operation: str, running: _Running) -> bool:
        transfer = running.transfer
        if transfer is None:
            self._recorder.add(operation, running.outcome)
            return True
        try:
            if transfer.done():
                moved = transfer.wait()
                running.outcome = "done"
                self._recorder.add(
                    operation, "done", moved.seconds, moved.bytes, running.tokens_saved
                )
                return True
            if time.monotonic() - running.began < self._options.transfer_timeout:
                return False
            transfer.cancel()
            if not transfer.source_done():
                return False
            raise TimeoutError(f"a {operation} took more than {self._options.transfer_timeout:g} s")
        except (recurd.Error, TimeoutError) as error:
            running.outcome = "failed"
            self._link.report(error)
            self._recorder.add(operation, "failed")
            return True

    def _note_new_weights(self, notify: Callable[[], None]) -> None:
        self._weights_were_replaced = True
        notify()

    def _identify_again(self, *, is_cache_empty: bool) -> None:
        """States that vLLM has kept from other weights get a name that no other engine has."""
        self._weights_were_replaced = False
        nonce = "" if is_cache_empty else uuid.uuid4().hex
        identity = identify(self._config, self._runner, self._memory.layers(), nonce)
        if identity != self.identity:
            self._link.close()
            self._link = Link(self._options, identity, self._describe)
            self._link.open(wait=False)
            self._report.identity = identity
