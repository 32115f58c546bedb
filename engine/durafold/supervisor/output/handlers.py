"""The output machine's handlers. They move lines and report how far they came."""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple, Protocol

import trio

from durafold import Attempt, AttemptFailed, Engine, Error, Handler, Retry, replace
from durafold.os import inotify
from durafold.supervisor import layout
from durafold.supervisor.output import model, segments
from durafold.supervisor.output.captured import Captured
from durafold.supervisor.output.lines import Origin, Position
from durafold.supervisor.output.model import find, output
from durafold.supervisor.output.sinks import Function, Recipient, Sink, Sinks, SpoolSink

_MOST_DELETED_RANGES = 16
_GONE = inotify.DELETE_SELF | inotify.MOVE_SELF | inotify.ONESHOT
# Before Linux 6.5 a splice is no MODIFY, but the guardian closes the file after each.
_WRITTEN = inotify.CLOSE_WRITE | _GONE
_FALLBACK_POLL = 1.0


class Pace(NamedTuple):
    commit: float = 3.0
    """Seconds between a live stream's events, at least."""
    gather: float = 0.25
    """How long lines are left to gather when somebody is waiting for them."""
    retry: Retry = Retry(delay=1.0, max_delay=30.0)


class Destination(Protocol):
    """Where lines go now. `durafold.supervisor.output.wiring.Outputs` is the real one."""

    def route(self) -> model.Route | None: ...
    def function(self) -> Function: ...
    def receiver(self) -> Recipient: ...


class _Watch:
    def __init__(self) -> None:
        self.fired = trio.Event()
        self.waiters = 0


class Changes:
    """Lets tasks sleep until something is written in a folder, at no cost while nothing is."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._notifier: inotify.Inotify | None = None
        self._watches: dict[int, _Watch] = {}

    @contextlib.contextmanager
    def watch(self, folder: str) -> Iterator[Callable[[], Awaitable[None]]]:
        """Gives a wait that ends with the first change since now, or earlier."""
        try:
            notifier, number = self._add(folder)
        except OSError:  # The user's quota of watches is used up.
            notifier = None
        if notifier is None:
            yield lambda: trio.sleep(_FALLBACK_POLL)
            return
        watch = self._watches.setdefault(number, _Watch())
        watch.waiters += 1
        try:
            yield watch.fired.wait
        finally:
            watch.waiters -= 1
            if not watch.waiters and self._watches.get(number) is watch:
                del self._watches[number]
                notifier.remove(number)

    def _add(self, folder: str) -> tuple[inotify.Inotify, int]:
        """On the folder or, until that is made, on the nearest one above it."""
        if self._notifier is None:
            self._notifier = inotify.Inotify()
            self._nursery.start_soon(self._listen, self._notifier)
        path, below, events = folder, None, _WRITTEN
        while path and not os.path.isdir(path):
            path, below, events = os.path.dirname(path), path, inotify.CREATE | _GONE
        number = self._notifier.add(path or ".", events)
        if below and os.path.isdir(below):
            raise FileExistsError(below)  # Made just now, unseen: look again shortly.
        return self._notifier, number

    async def _listen(self, notifier: inotify.Inotify) -> None:
        with contextlib.closing(notifier):
            while True:
                await trio.lowlevel.wait_readable(notifier.descriptor)
                fired = notifier.fired()
                for number in list(self._watches) if inotify.OVERFLOW in fired else fired:
                    if watch := self._watches.pop(number, None):
                        watch.fired.set()


def handlers(destination: Destination, changes: Changes, pace: Pace) -> list[Handler]:
    sinks = Sinks()
    unreported: dict[model.Source, tuple[model.Ship, Exception]] = {}
    """Failures that followed progress. An attempt reports only one, so the next effect fails."""

    def reroute(effect: model.Tail | model.Ship) -> model.Reroute | None:
        """The settings are stored before the log hears of them, and a crash can come between."""
        route = destination.route()
        if route is None and effect.route.kind != "spool":
            raise AttemptFailed("the settings of [output] are gone: run `durafold up`")
        return None if route is None or route == effect.route else model.Reroute(route)

    def spool(source: model.Source, attempt: Attempt, engine: Engine) -> SpoolSink:
        found = find(engine.state(output, attempt.key), source.session, source.stream)
        stream = found[1] if found else model.Stream(source.stream, source.key)
        committed = Position(stream.offset, stream.lines)
        return sinks.spool(_origin(source, attempt), committed, stream.delivered)

    async def tail(
        effect: model.Tail, attempt: Attempt, engine: Engine
    ) -> model.CommitOffset | model.Reroute:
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

    async def ship(
        effect: model.Ship, attempt: Attempt, engine: Engine
    ) -> model.NoteDelivered | model.Reroute:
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

        def is_drained(state: model.Output) -> bool:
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
        return model.NoteDelivered(source.session, source.stream, removed)

    # No limit on concurrency: most of them only wait. `Sinks` bounds the work.
    return [
        Handler(function, retry=pace.retry, concurrency=None, interruptible=True)
        for function in (tail, ship)
    ]


def _origin(source: model.Source, attempt: Attempt) -> Origin:
    return Origin(
        attempt.key, source.generation, source.session, source.started_at, source.stream, source.key
    )


async def _feed(
    effect: model.Tail, captured: Captured, sink: Sink, changes: Changes, pace: Pace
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


def _report(
    effect: model.Tail, captured: Captured, to: Position, drained: bool
) -> model.CommitOffset:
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
    horizons = tuple(model.Horizon(it, *horizon[it]) for it in model.STREAMS if it in horizon)
    holes = tuple(deleted[:_MOST_DELETED_RANGES])
    return model.CommitOffset(
        source.session, source.stream, *to, drained, holes, horizons, tuple(dropped)
    )


async def _empty(
    effect: model.Ship,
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
