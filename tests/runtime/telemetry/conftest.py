import pytest


class Sdk:
    """The real SDK, exporting to memory. Providers are global, so each test puts them back."""

    def __init__(self, monkeypatch):
        pytest.importorskip("opentelemetry.sdk", reason="needs opentelemetry-sdk")
        self._monkeypatch = monkeypatch
        monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", None)
        monkeypatch.setattr("opentelemetry.metrics._internal._METER_PROVIDER", None)
        monkeypatch.setattr("durafold.runtime.telemetry.gauges._open", {})

    def start(
        self,
    ):
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self._monkeypatch.setattr(trace, "_TRACER_PROVIDER", self.provider)
        self._monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", meters)
        self.span = self.provider.get_tracer("app").start_as_current_span
        return self

    def spans(self, prefix=""):
        found = [it for it in self.exporter.get_finished_spans() if it.name.startswith(prefix)]
        return sorted(found, key=lambda it: it.start_time)

    def lineage(self, span):
        """The names from its trace's root down to it."""
        by_id = {it.context.span_id: it for it in self.spans()}
        return [*(self.lineage(by_id[span.parent.span_id]) if span.parent else ()), span.name]

    def points(self, name, *labels):
        """Collects once, and gives a metric's points by the values of those attributes."""
        data = self.reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else ()
        return {
            tuple(point.attributes.get(f"durafold.{it}") for it in labels): point
            for scope in scopes
            for metric in scope.metrics
            if metric.name == name
            for point in metric.data.data_points
        }

    def gauge(self, name, *labels):
        return {key: it.value for key, it in self.points(name, *labels).items()}


@pytest.fixture
def idle_sdk(monkeypatch):
    return Sdk(monkeypatch)


@pytest.fixture
def sdk(idle_sdk):
    return idle_sdk.start()
