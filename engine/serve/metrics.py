"""What /metrics reports. The names after `headrace:` are vLLM's where it has one."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..common.outputs import RequestOutput
from ..core.engine import Engine

_SECONDS = [round(base * 10.0**power, 4) for power in range(-3, 3) for base in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"headrace:{name}", text, labels, registry=self.registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"headrace:{name}_seconds", text, buckets=_SECONDS, registry=self.registry)

        self.responses = counter("http_responses", "Completion requests by status. 499 is a disconnect.", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._cached = counter("prefix_cache_hits", "Those of them that were reused.")
        self._first = histogram("time_to_first_token", "From reaching the engine's queue to the first token.")
        self._each = histogram("request_time_per_output_token", "A request's mean, after its first token.")
        self._whole = histogram("e2e_request_latency", "From reaching the engine's queue to the last token.")

    def finished(self, result: RequestOutput, longest: int) -> None:
        """`longest` counts the tokens of its longest output."""
        self._prompt.inc(len(result.prompt_token_ids))
        self._cached.inc(result.num_cached_tokens)
        first = result.metrics.first_token_latency
        whole = result.metrics.latency or 0
        self._whole.observe(whole)
        if first is not None:
            self._first.observe(first)
            if longest > 1:
                self._each.observe((whole - first) / (longest - 1))

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.loop.stats()
        for kind, name, text, value in (
            (GaugeMetricFamily, "num_requests_running", "Sequences in the batch.", stats.running),
            (GaugeMetricFamily, "num_requests_waiting", "Sequences in the queue.", stats.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The share of pages in use, 0 to 1.", stats.cache_usage),
            (CounterMetricFamily, "generation_tokens", "Tokens generated.", self._engine.loop.generated_tokens),
            (CounterMetricFamily, "num_preemptions", "Sequences that gave up their memory.", stats.preemptions),
            (CounterMetricFamily, "recomputed_tokens", "Tokens that were computed again.", stats.recomputed_tokens),
            (CounterMetricFamily, "compiles", "Programs compiled or loaded.", stats.compiles),
            (CounterMetricFamily, "spec_decode_num_drafts", "Runs of drafted tokens.", stats.drafts),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Tokens drafted.", stats.draft_tokens),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Those accepted.", stats.accepted_tokens),
        ):
            yield kind(f"headrace:{name}", text, value)
        name = "headrace:spec_decode_num_accepted_tokens_per_pos"
        by_position = CounterMetricFamily(name, "Accepted tokens by their place in the run.", labels=["position"])
        for position, count in enumerate(stats.accepted_tokens_per_position):
            by_position.add_metric([str(position)], count)
        yield by_position
