"""The spans and the durations of sends and attempts, through OpenTelemetry's API.

They carry names, keys and the classes of errors. Never give them a value or an error's text.

A send's span lasts until its commit, and names its first command. An attempt's includes the commit
of its result. Timers, sends and reactions have one too, except when a reaction says "not yet". Only
the outcome `failed` sets the error status. An effect that has no trace starts one with each
attempt.

With a parent-based sampler a request is recorded with all that follows from it, or not at all. A
backend that samples whole traces after a fixed wait sees a late attempt as a separate piece.
"""

import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from durafold.core.errors import Refused
from durafold.core.values import Command
from durafold.log.entry import Traced
from durafold.log.instances import Owed
from durafold.runtime.commit.batch import Name
from durafold.runtime.commit.request import Request
from durafold.runtime.effects.acting import ACTING
from durafold.runtime.telemetry import gauges
from durafold.runtime.telemetry.carrying import MOST_HOPS, Carrier, handing_on

log = logging.getLogger("durafold")

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_W3C = TraceContextTextMapPropagator()
_METRICS = getattr(metrics, "_internal", None)


class _Durations(NamedTuple):
    sends: metrics.Histogram
    attempts: metrics.Histogram


@functools.lru_cache(maxsize=1)
def _instruments(provider: metrics.MeterProvider) -> _Durations:
    """All of a process's engines share them."""
    meter = provider.get_meter("durafold")
    gauges.register(meter)
    histogram = functools.partial(
        meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_BOUNDS
    )
    return _Durations(
        histogram("durafold.send.duration", description="From a send until it is committed"),
        histogram("durafold.attempt.duration", description="Of an attempt, with its commit"),
    )


class Telemetry:
    """Of one engine. The application may set its providers before or after that opens."""

    def __init__(self) -> None:
        self.tracer = trace.get_tracer("durafold")
        self.durations = _instruments(metrics.get_meter_provider())
        self.watch, self.unwatch = gauges.watch, gauges.unwatch
        self._has_complained = False

    def is_on(self) -> bool:
        """The public getters search the environment at each call while there is no provider. If
        these names go away it is always on, which is slower and still right."""
        return (
            getattr(trace, "_TRACER_PROVIDER", True) is not None
            or getattr(_METRICS, "_METER_PROVIDER", True) is not None
        )

    def around(self, call: Callable[[Request], Any]) -> Callable[[Request], Any]:
        def send(request: Request) -> Any:
            if not self.is_on():
                return call(request)
            with self._sending(request):
                return call(request)

        return send

    def around_async(
        self, call: Callable[[Request], Awaitable[Any]]
    ) -> Callable[[Request], Awaitable[Any]]:
        async def send(request: Request) -> Any:
            with self._sending(request):
                return await call(request)

        return lambda request: send(request) if self.is_on() else call(request)

    @contextmanager
    def _sending(self, request: Request) -> Iterator[None]:
        labels: dict[str, str] = {}
        details: dict[str, str | int] = {}
        if request.sends:
            first = request.sends[0]
            labels["durafold.machine"], details["durafold.key"] = first.machine.name, first.key
            if type(first.command) is not Command:  # That of `read_and_send` is yet to be chosen.
                labels["durafold.command"] = first.command.__stored_name__
                details["durafold.commands"] = len(request.sends)
        span = self._start("send", labels, details, kind=SpanKind.PRODUCER)
        # A loop that goes through a handler's own sends has to be cut like any other.
        acting = ACTING.get()
        outer = acting.carrier.traced if acting and acting.carrier else None
        traced = _traced(span, outer.hops if outer else 0) or outer
        sending = _Recording(self, self.durations.sends, span, labels, traced)
        request.work, request.args = sending.commit, (request.work, *request.args)
        has_succeeded = False
        try:
            yield
            has_succeeded = True
        except Refused:
            sending.outcome = "refused"
            raise
        except Exception as error:
            sending.fail(type(error).__name__)
            raise
        finally:
            sending.end(has_succeeded)

    def attempt(self, name: Name, id: str, owed: Owed) -> Carrier:
        labels = {"durafold.machine": name[0], "durafold.effect": owed.effect}
        details: dict[str, str | int] = {
            "durafold.key": name[1],
            "durafold.attempt": owed.failures + 1,
            "durafold.idempotency_key": id,
        }
        parent, links, hops = context.Context(), [], 0
        if owed.traced is not None:
            stored = _W3C.extract({"traceparent": owed.traced.parent}, parent)
            if owed.traced.hops + owed.failures < MOST_HOPS:
                parent, hops = stored, owed.traced.hops
            else:
                links = [Link(trace.get_current_span(stored).get_span_context())]
        span = self._start(
            "attempt", labels, details, kind=SpanKind.CONSUMER, context=parent, links=links
        )
        traced = _traced(span, hops + 1) or handing_on(owed.traced)
        return _Recording(self, self.durations.attempts, span, labels, traced)

    def _start(
        self, verb: str, labels: dict[str, str], details: dict[str, str | int], **options: Any
    ) -> Span:
        title = " ".join([verb, *labels.values()])
        try:
            return self.tracer.start_span(title, attributes={**labels, **details}, **options)
        except Exception:
            self.complain()
            return trace.INVALID_SPAN

    def complain(self) -> None:
        """A faulty sampler or processor is no reason to fail a commit, or to stop the engine."""
        if not self._has_complained:
            self._has_complained = True
            log.exception("OpenTelemetry has raised, so spans or metrics will be missing")


class _Recording(Carrier):
    def __init__(
        self,
        telemetry: Telemetry,
        durations: metrics.Histogram,
        span: Span,
        labels: dict[str, str],
        traced: Traced | None,
    ) -> None:
        super().__init__(traced)
        self.outcome = "cancelled"
        self._telemetry, self._durations = telemetry, durations
        self._span, self._labels = span, labels
        self._context = trace.set_span_in_context(span, context.Context())
        self._began = time.perf_counter()

    def enter(self) -> None:
        context.attach(self._context)

    def fail(self, kind: str) -> None:
        self.outcome, self._labels["error.type"] = "failed", kind

    def end(self, has_succeeded: bool) -> None:
        labels = self._labels | {"durafold.outcome": "succeeded" if has_succeeded else self.outcome}
        try:
            self._durations.record(time.perf_counter() - self._began, labels, self._context)
            self._span.set_attributes(labels)
            if self.outcome == "failed":
                self._span.set_status(StatusCode.ERROR)
            self._span.end()
        except Exception:
            self._telemetry.complain()


def _traced(span: Span, hops: int) -> Traced | None:
    """Also of a span that is not sampled, or each of its effects would be sampled by itself."""
    it = span.get_span_context()
    if not it.is_valid:
        return None
    return Traced(f"00-{it.trace_id:032x}-{it.span_id:016x}-{it.trace_flags:02x}", hops)
