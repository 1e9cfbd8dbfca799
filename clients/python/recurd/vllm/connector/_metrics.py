"""The connector's figures, on their way to vLLM's log and to its Prometheus metrics.

Each half records an event for each look-up, load and store. vLLM carries the events to its front
end with a step's output.
"""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_OUTCOMES = {
    "lookup": ("hit", "miss", "failed", "skipped"),
    "load": ("done", "failed", "skipped"),
    "store": ("done", "failed", "skipped"),
}

_Event = tuple[str, str, float, int, int]
"""The operation, its outcome, its seconds, the bytes that moved, and the tokens that it saved."""


class Stats(KVConnectorStats):  # type: ignore[misc]
    @property
    def events(self) -> list[_Event]:
        events: list[_Event] = self.data.get("events", [])
        return events

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.events

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats({"events": self.events + other.events})

    def reduce(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        for operation, outcome, seconds, _, tokens in self.events:
            sums[f"{operation}_{outcome}"] += 1
            sums[f"{operation}_us"] += round(seconds * 1e6)
            sums["tokens_saved"] += tokens
        return dict(sorted(sums.items()))


class Recorder:
    def __init__(self) -> None:
        self._events: list[_Event] = []

    def add(
        self, operation: str, outcome: str, seconds: float = 0, moved: int = 0, tokens: int = 0
    ) -> None:
        self._events.append((operation, outcome, seconds, moved, tokens))

    def take(self) -> Stats | None:
        events, self._events = self._events, []
        return Stats({"events": events}) if events else None


class PrometheusMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = self._labelnames
        self._operations = self._counter_cls(
            name="vllm:recurd_operations",
            documentation="recurd's look-ups, loads and stores, by outcome.",
            labelnames=[*labels, "operation", "outcome"],
        )
        self._seconds = self._histogram_cls(
            name="vllm:recurd_operation_seconds",
            documentation="The time of recurd's look-ups, loads and stores that succeeded.",
            labelnames=[*labels, "operation"],
            buckets=_BUCKETS_SECONDS,
        )
        self._bytes = self._counter_cls(
            name="vllm:recurd_moved_bytes",
            documentation="Bytes that were loaded from recurd, or stored in it.",
            labelnames=[*labels, "operation"],
        )
        self._tokens = self._counter_cls(
            name="vllm:recurd_saved_tokens",
            documentation="Tokens that were loaded from recurd instead of being computed.",
            labelnames=labels,
        )
        # A series that begins at 0 lets a rate see its first event.
        for engine in self.per_engine_labelvalues.values():
            self._tokens.labels(*engine)
            for operation, outcomes in _OUTCOMES.items():
                for outcome in outcomes:
                    self._operations.labels(*engine, operation, outcome)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for operation, outcome, seconds, moved, tokens in Stats(transfer_stats_data).events:
            self._operations.labels(*engine, operation, outcome).inc()
            self._tokens.labels(*engine).inc(tokens)
            if seconds:
                self._seconds.labels(*engine, operation).observe(seconds)
            if moved:
                self._bytes.labels(*engine, operation).inc(moved)
