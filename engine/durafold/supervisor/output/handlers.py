"""The output machine's handlers. They move lines and report how far they came."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import NamedTuple, Protocol

import trio

from durafold import Attempt, AttemptFailed, Engine, Error, Handler, Retry, replace
from durafold.supervisor import layout
from durafold.supervisor.output import segments
from durafold.supervisor.output import vocabulary as v
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.output.changes import Changes
from durafold.supervisor.output.lines import Origin, Position
from durafold.supervisor.output.model import find, output
from durafold.supervisor.output.python_sink import Function
from durafold.supervisor.output.sinks import Recipient, Sink, Sinks, SpoolSink

_MOST_DELETED_RANGES = 16


class Pace(NamedTuple):
    commit: float = 3.0
    """Seconds between a live stream's events, at least."""
    gather: float = 0.25
    """How long lines are left to gather when somebody is waiting for them."""
    retry: Retry = Retry(delay=1.0, max_delay=30.0)


class Destination(Protocol):
    """Where lines go now. `durafold.supervisor.output.wiring.Outputs` is the real one."""

    def route(self) -> v.Route | None: ...
    def function(self) -> Function: ...
    def receiver(self) -> Recipient: ...


def handlers(destination: Destination, changes: Changes, pace: Pace) -> list[Handler]:
    sinks = Sinks()
    unreported: dict[v.Source, tuple[v.Ship, Exception]] = {}
    """Failures that followed progress. An attempt reports only one, so the next effect fails."""

    def reroute(effect: v.Tail | v.Ship) -> v.Reroute | None:
        """The settings are stored before the log hears of them, and a crash can come between."""
        route = destination.route()
        if route is None and effect.route.kind != "spool":
            raise AttemptFailed("the settings of [output] are gone: run `durafold up`")
        return None if route is None or route == effect.route else v.Reroute(route)

    def spool(source: v.Source, attempt: Attempt, engine: Engine) -> SpoolSink:
        found = find(engine.state(output, attempt.key), source.session, source.stream)
        stream = found[1] if found else v.Stream(source.stream, source.key)
        committed = Position(stream.offset, stream.lines)
        return sinks.spool(_origin(source, attempt), committed, stream.delivered)

    async def tail(effect: v.Tail, attempt: Attempt, engine: Engine) -> v.CommitOffset | v.Reroute:
        if command := reroute(effect):
            return command
        origin = _origin(effect.source, attempt)
        spooling = spool(effect.source, attempt, engine)
        sink: Sink = spooling
        if effect.route.kind == "python":
            done = max(Position(effect.offset, effect.lines), spooling.spool.delivered())
            sink = sinks.function(origin, done, destination.function())
        captured = Captured(layout.output_folder(attempt.key, origin.generation), origin.stream)
        if drained := await _feed(effect, captured, sink, changes, pace):
            sinks.release(origin)
        return _report(effect, captured, sink.accepted, drained)

    async def ship(effect: v.Ship, attempt: Attempt, engine: Engine) -> v.NoteDelivered | v.Reroute:
        if command := reroute(effect):
            return command
        source, sink = effect.source, spool(effect.source, attempt, engine)
        heir, failure = unreported.pop(source, (None, None))
        if failure and heir == effect:
            raise failure
        origin, drained = _origin(source, attempt), trio.Event()

        def recipient() -> Recipient:
            if effect.route.kind == "http":
                return destination.receiver()
            return sinks.function(origin, Position(0, 0), destination.function())

        def is_drained(state: v.Output) -> bool:
            found = find(state, source.session, source.stream)
            return found is None or found[1].drained or effect.route.kind == "python"

        async def await_drained() -> None:
            with contextlib.suppress(Error):  # The engine has ended, and is cancelling us.
                await engine.wait(output, attempt.key, is_drained)
                drained.set()
                sink.wake()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(await_drained)
            failure = await _empty(effect, attempt, sink, recipient, drained, pace)
            nursery.cancel_scope.cancel()
        removed = sink.spool.index.removed
        if failure and removed <= effect.delivered:
            raise failure
        if failure:
            unreported[source] = replace(effect, delivered=removed), failure
        elif sink.spool.is_empty():
            sinks.release(origin)
        return v.NoteDelivered(source.session, source.stream, removed)

    # No limit on concurrency: most of them only wait. `Sinks` bounds the work.
    return [
        Handler(function, retry=pace.retry, concurrency=None, interruptible=True)
        for function in (tail, ship)
    ]


def _origin(source: v.Source, attempt: Attempt) -> Origin:
    return Origin(
        attempt.key, source.generation, source.session, source.started_at, source.stream, source.key
    )


async def _feed(
    effect: v.Tail, captured: Captured, sink: Sink, changes: Changes, pace: Pace
) -> bool:
    """Returns when there is an offset to commit and it is time to: True if it is the last."""
    due = trio.current_time() + pace.commit
    gather = pace.commit if effect.route.kind == "spool" else pace.gather
    seen, more = sink.accepted.offset, False

    def is_ahead() -> bool:
        return sink.accepted.offset > effect.offset

    # A backlog earns more time, or a flood would be read only in the pauses between gatherings.
    while not (is_ahead() and trio.current_time() >= due + (pace.commit if more else 0)):
        if not more and not effect.final:
            with trio.move_on_at(due if is_ahead() else math.inf):
                await _await_growth(captured, seen, changes, gather)
        seen = captured.end()
        try:
            more = await sink.take(effect.final)
        except Exception:
            if not is_ahead():
                raise
            await trio.sleep_until(due)  # What it did accept is committed before the failure is.
            return False
        if effect.final and not more:
            return True
    return False


async def _await_growth(captured: Captured, seen: int, changes: Changes, gather: float) -> None:
    while True:
        with changes.watch(captured.folder) as change:
            if captured.end() <= seen:
                await change()
        await trio.sleep(gather)
        if captured.end() > seen:
            return


def _report(effect: v.Tail, captured: Captured, to: Position, drained: bool) -> v.CommitOffset:
    source, spans = effect.source, captured.spans()
    # Read after the spans: retention moves it before it deletes.
    horizon = segments.horizon(os.path.dirname(captured.folder))
    generation, offset = horizon.get(source.stream, (0, 0))
    position = max(effect.offset, offset if generation == source.generation else 0)
    deleted, dropped = [], []
    for start, end in spans if generation <= source.generation else ():
        if position < start <= to.offset:
            full_from = segments.dropped_from(segments.path(captured.folder, source.stream, start))
            if full_from is not None:
                dropped.append((max(position, full_from), start))
                if position < full_from:
                    deleted.append((position, full_from))
            # A hole before an empty segment is what a full disk cost at the generation's end, and
            # is in the log already.
            elif start < end:
                deleted.append((position, start))
        position = max(position, end)
    horizons = tuple(v.Horizon(it, *horizon[it]) for it in v.STREAMS if it in horizon)
    holes = tuple(deleted[:_MOST_DELETED_RANGES])
    return v.CommitOffset(
        source.session, source.stream, *to, drained, holes, horizons, tuple(dropped)
    )


async def _empty(
    effect: v.Ship,
    attempt: Attempt,
    sink: SpoolSink,
    recipient: Callable[[], Recipient],
    drained: trio.Event,
    pace: Pace,
) -> Exception | None:
    """Delivers until the stream's end, or until delivery begins or ceases to fail.

    The spool keeps each acknowledgement, so a healthy receiver costs no events. One at each such
    turn gives the next failure a fresh effect, and with it a fresh backoff.
    """
    due = trio.current_time() + pace.commit

    def is_ahead() -> bool:
        return sink.spool.index.removed > effect.delivered

    while not (attempt.number > 1 and is_ahead()):
        if not sink.spool.is_empty():
            try:
                await sink.ship(recipient())
            except Exception as error:
                if is_ahead():
                    await trio.sleep_until(due)
                return error
        elif drained.is_set():
            break
        else:
            await sink.filled.wait()
    return None
