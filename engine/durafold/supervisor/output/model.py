"""The rules for the output of one process. The key is the process's.

Invariants:

- A generation has one log session, for good: a restart of the supervisor resumes it, and a session
  that has been forgotten is never opened again.
- Only the latest generation's session can be live. The others are retired, and drain beside it.
- An offset moves only forwards, and only on a report about its own session.
- A session is kept until all its output has been accepted, and delivered if there is an address
  or a function to deliver to; then it is forgotten. While any is kept, some effect is pending.
- A function that takes the spool's place gets what the spool still holds before any later line.
- The output as a whole is forgotten only while it has no session, and is erased only after that.

A restarted process is tailed while up to four earlier generations drain. `OffsetCommitted` is
recorded at most every 3 seconds for a stream, and once at its end, so an idle process adds no
events. A failed delivery moves no offset, and is retried after 1 s at first and 30 s at most.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Literal

from msgspec import Struct

from durafold import Command, Context, Effect, Event, Machine, Refused, State, replace
from durafold.kits.lifetimes import AT_ONCE

MOST_SESSIONS = 1000
"""A crash loop behind a dead sink must not grow the state for ever. The oldest is given up."""
DRAINING_AT_ONCE = 4
"""Nor should it multiply the failing attempts: the other retired sessions wait their turn."""

StreamName = Literal["stdout", "stderr"]
STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
GapReason = Literal["retention", "deleted", "disk_full", "unattended", "backlog"]
Stage = Literal["reading", "reading_and_shipping", "shipping", "done"]
"""Of a stream. Reading takes captured lines to the sink, and shipping empties the spool."""


class Route(Struct, frozen=True):
    """Where lines go. The address and the token are secrets, which only the handlers have."""

    kind: Literal["spool", "http", "python"] = "spool"
    revision: str = ""
    """Changes with any of the destination's settings."""


class Stream(Struct, frozen=True):
    name: StreamName
    key: str
    offset: int = 0
    """The sink has accepted every byte before this that was still there to be read."""
    lines: int = 0
    drained: bool = False
    """The sink has accepted the last line that there will ever be."""
    delivered: int = 0
    """Everything before this has left the host. The spool may know of more."""

    def stage(self, route: Route) -> Stage:
        if route.kind == "python" and self.delivered < self.offset:
            return "shipping"  # What the spool still holds comes before any later line.
        if not self.drained:
            return "reading_and_shipping" if route.kind == "http" else "reading"
        return "shipping" if route.kind == "http" and self.delivered < self.offset else "done"


class Session(Struct, frozen=True):
    """The log session of one generation."""

    generation: int
    id: str
    started_at: float
    streams: tuple[Stream, ...]
    retired: bool = False
    """The generation has ended, so its captured output is complete."""


class Horizon(Struct, frozen=True):
    """Retention has dropped all of a stream that came before this generation and offset."""

    stream: StreamName
    generation: int
    offset: int


class Output(State):
    route: Route = Route()
    generation: int = 0
    """The latest that has had a session."""
    sessions: tuple[Session, ...] = ()
    horizons: tuple[Horizon, ...] = ()
    opened_at: float = 0.0
    """When the latest generation was started, or failed to be."""
    stdout_key: str | None = None
    stderr_key: str | None = None
    """A job's own, which later sessions get in place of the config's."""


# Commands.


class Reroute(Command):
    route: Route


class ChooseKeys(Command):
    stdout_key: str | None
    stderr_key: str | None


class Open(Command):
    generation: int
    started_at: float | None = None
    stdout_key: str = "stdout"
    stderr_key: str = "stderr"


class Retire(Command):
    generation: int
    lost_bytes: int = 0


class NoteUnattended(Command):
    """The generation ended while nobody held its pipes, and what was in them went with it."""

    generation: int


class CommitOffset(Command):
    session: str
    stream: StreamName
    offset: int
    lines: int
    drained: bool = False
    deleted: tuple[tuple[int, int], ...] = ()
    """The ranges that were skipped because somebody had removed them."""
    horizons: tuple[Horizon, ...] = ()
    dropped: tuple[tuple[int, int], ...] = ()
    """Those that were skipped because the disk was full when they were written."""


class NoteDelivered(Command):
    session: str
    stream: StreamName
    offset: int


class Forget(Command):
    """Sent along with the process's, after which its generations are numbered from 1 again."""


# Events.


class RouteChanged(Event):
    route: Route


class StreamKeysChosen(Event):
    stdout_key: str | None
    stderr_key: str | None


class LogSessionOpened(Event):
    generation: int
    id: str
    started_at: float
    stdout_key: str
    stderr_key: str


class OffsetCommitted(Event):
    generation: int
    stream: StreamName
    offset: int
    lines: int
    drained: bool


class DeliveryAcknowledged(Event):
    generation: int
    stream: StreamName
    offset: int


class GapRecorded(Event):
    """Bytes `start` to `end` are gone; with `retention`, so is all of the stream before them.

    Without a `stream`, it is the generation's last `end` bytes, or an unknown number of them. For
    `backlog` the bytes are still there, but all from `start` on will never be delivered.
    """

    generation: int
    stream: StreamName | None
    reason: GapReason
    start: int
    end: int | None


class LogSessionRetired(Event):
    generation: int


class LogSessionForgotten(Event):
    generation: int


class OutputForgotten(Event):
    pass


# Effects.


class Source(Struct, frozen=True):
    """One stream of one log session."""

    generation: int
    session: str
    started_at: float
    stream: StreamName
    key: str


class Tail(Effect):
    """Pass the lines from `offset` on to the sink; if `final`, to the last byte."""

    source: Source
    route: Route
    offset: int
    lines: int
    final: bool


class Ship(Effect):
    """Drain the spool: over HTTP, or to the function that has taken its place."""

    source: Source
    route: Route
    delivered: int


OutputCommand = (
    Reroute | ChooseKeys | Open | Retire | NoteUnattended | CommitOffset | NoteDelivered | Forget
)
OutputEvent = (
    RouteChanged
    | StreamKeysChosen
    | LogSessionOpened
    | OffsetCommitted
    | DeliveryAcknowledged
    | GapRecorded
    | LogSessionRetired
    | LogSessionForgotten
    | OutputForgotten
)


def decide(state: Output, command: OutputCommand, ctx: Context) -> list[OutputEvent]:
    if _is_late(state, command):
        return []
    events = list(_events_of(state, command, ctx))
    after = reduce(evolve, events, state)
    done = [session for session in after.sessions if _is_done(session, after.route)]
    return events + [LogSessionForgotten(session.generation) for session in done]


def _is_late(state: Output, command: OutputCommand) -> bool:
    """Whether it is about a session that has since been opened, retired or forgotten."""
    match command:
        case Open(generation):
            return generation <= state.generation
        case Retire(generation) | NoteUnattended(generation):
            return generation != state.generation or not _live(state)
        case CommitOffset(session, stream) | NoteDelivered(session, stream):
            return find(state, session, stream) is None
    return False


def _events_of(state: Output, command: OutputCommand, ctx: Context) -> Iterator[OutputEvent]:
    match command:
        case Reroute(route) if route != state.route:
            yield RouteChanged(route)
        case ChooseKeys(out, err) if (out, err) != (state.stdout_key, state.stderr_key):
            yield StreamKeysChosen(out, err)
        case Open(generation, at, stdout_key, stderr_key):
            yield from (LogSessionRetired(session.generation) for session in _live(state))
            if len(state.sessions) >= MOST_SESSIONS:
                yield from _give_up(state.sessions[0], state.route)
            at = ctx.now if at is None else at
            keys = state.stdout_key or stdout_key, state.stderr_key or stderr_key
            yield LogSessionOpened(generation, ctx.new_id(), at, *keys)
        case Retire(generation, lost):
            if lost:
                yield GapRecorded(generation, None, "disk_full", 0, lost)
            yield LogSessionRetired(generation)
        case NoteUnattended(generation):
            yield GapRecorded(generation, None, "unattended", 0, None)
        case CommitOffset(id, name) if found := find(state, id, name):
            yield from _commit(*found, command)
            yield from _note_retention(state, command.horizons)
        case NoteDelivered(id, name, offset) if found := find(state, id, name):
            session, stream = found
            if offset > stream.delivered:
                yield DeliveryAcknowledged(session.generation, name, offset)
        case Forget() if state.sessions:
            raise Refused("still_in_use", f"{ctx.key} has output that is yet to be passed on")
        case Forget() if not is_blank(state):
            yield OutputForgotten()


def _commit(session: Session, stream: Stream, command: CommitOffset) -> Iterator[OutputEvent]:
    drained = command.drained and session.retired
    if stream.drained or command.offset < stream.offset or command.lines < stream.lines:
        return
    if command.offset > stream.offset or drained:
        for start, end in command.deleted:
            yield GapRecorded(session.generation, stream.name, "deleted", start, end)
        for start, end in command.dropped:
            yield GapRecorded(session.generation, stream.name, "disk_full", start, end)
        yield OffsetCommitted(
            session.generation, stream.name, command.offset, command.lines, drained
        )


def _note_retention(state: Output, horizons: tuple[Horizon, ...]) -> Iterator[OutputEvent]:
    known = {old.stream: (old.generation, old.offset) for old in state.horizons}
    for new in horizons:
        generation, offset = known.get(new.stream, (0, 0))
        if (new.generation, new.offset) > (generation, offset):
            start = offset if generation == new.generation else 0
            yield GapRecorded(new.generation, new.stream, "retention", start, new.offset)


def _give_up(session: Session, route: Route) -> Iterator[OutputEvent]:
    for stream in session.streams:
        if stream.stage(route) != "done":
            start = stream.offset if route.kind == "spool" else stream.delivered
            yield GapRecorded(session.generation, stream.name, "backlog", start, None)
    yield LogSessionForgotten(session.generation)


def find(state: Output, id: str, name: StreamName) -> tuple[Session, Stream] | None:
    for session in state.sessions:
        if session.id == id:
            return session, next(stream for stream in session.streams if stream.name == name)
    return None


def _live(state: Output) -> list[Session]:
    return [session for session in state.sessions[-1:] if not session.retired]


def _is_done(session: Session, route: Route) -> bool:
    return all(stream.stage(route) == "done" for stream in session.streams)


def evolve(state: Output, event: OutputEvent) -> Output:
    match event:
        case RouteChanged(route):
            return replace(state, route=route)
        case StreamKeysChosen(stdout_key, stderr_key):
            return replace(state, stdout_key=stdout_key, stderr_key=stderr_key)
        case LogSessionOpened(generation, id, started_at, stdout_key, stderr_key):
            streams = (Stream("stdout", stdout_key), Stream("stderr", stderr_key))
            session = Session(generation, id, started_at, streams)
            sessions = (*state.sessions, session)
            return replace(state, generation=generation, sessions=sessions, opened_at=started_at)
        case OutputForgotten():
            return Output()
        case LogSessionForgotten(generation):
            kept = tuple(it for it in state.sessions if it.generation != generation)
            return replace(state, sessions=kept)
        case GapRecorded(generation, name, reason, _, end):
            if reason != "retention" or name is None or end is None:
                return state
            others = (it for it in state.horizons if it.stream != name)
            return replace(state, horizons=(*others, Horizon(name, generation, end)))
        case _:
            sessions = tuple(
                _evolve_session(it, event, state.route) if it.generation == event.generation else it
                for it in state.sessions
            )
            return replace(state, sessions=sessions)


def _evolve_session(
    session: Session,
    event: LogSessionRetired | OffsetCommitted | DeliveryAcknowledged,
    route: Route,
) -> Session:
    if isinstance(event, LogSessionRetired):
        return replace(session, retired=True)
    old = next(stream for stream in session.streams if stream.name == event.stream)
    if isinstance(event, DeliveryAcknowledged):
        new = replace(old, delivered=event.offset)
    else:
        delivered = event.offset if route.kind == "python" else old.delivered
        new = replace(
            old, offset=event.offset, lines=event.lines, drained=event.drained, delivered=delivered
        )
    return replace(session, streams=tuple(new if it is old else it for it in session.streams))


def pending(state: Output) -> list[Tail | Ship]:
    effects: list[Tail | Ship] = []
    for session in (*state.sessions[:-1][:DRAINING_AT_ONCE], *state.sessions[-1:]):
        for stream in session.streams:
            stage, route = stream.stage(state.route), state.route
            source = Source(
                session.generation, session.id, session.started_at, stream.name, stream.key
            )
            if stage in ("reading", "reading_and_shipping"):
                effects.append(Tail(source, route, stream.offset, stream.lines, session.retired))
            if stage in ("shipping", "reading_and_shipping"):
                effects.append(Ship(source, route, stream.delivered))
    return effects


def is_blank(state: Output) -> bool:
    return state == Output()


def each_generation_has_one_session(state: Output) -> bool:
    numbers = [session.generation for session in state.sessions]
    return numbers == sorted(set(numbers)) and all(n <= state.generation for n in numbers)


def only_the_latest_session_is_live(state: Output) -> bool:
    return all(it.retired or it.generation == state.generation for it in state.sessions)


def only_a_retired_session_is_drained(state: Output) -> bool:
    return all(it.retired or not any(s.drained for s in it.streams) for it in state.sessions)


def a_session_is_kept_only_while_it_has_work(state: Output) -> bool:
    idle = any(_is_done(session, state.route) for session in state.sessions)
    return not idle and bool(state.sessions) == bool(pending(state))


output = Machine(
    "output",
    Output,
    decide,
    evolve,
    pending,
    invariants=[
        each_generation_has_one_session,
        only_the_latest_session_is_live,
        only_a_retired_session_is_drained,
        a_session_is_kept_only_while_it_has_work,
    ],
    final=is_blank,
    retain=AT_ONCE,
)
