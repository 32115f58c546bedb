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
"""

from collections.abc import Iterator
from functools import reduce

from durafold import Context, Machine, Refused, replace
from durafold.kits.lifetimes import AT_ONCE
from durafold.supervisor.output import vocabulary as v
from durafold.supervisor.output.vocabulary import Output, OutputEvent, Session, Stream

MOST_SESSIONS = 1000
"""A crash loop behind a dead sink must not grow the state for ever. The oldest is given up."""
DRAINING_AT_ONCE = 4
"""Nor should it multiply the failing attempts: the other retired sessions wait their turn."""


def decide(state: Output, command: v.OutputCommand, ctx: Context) -> list[OutputEvent]:
    events = list(_take(state, command, ctx))
    after = reduce(evolve, events, state)
    done = [session for session in after.sessions if _is_done(session, after.route)]
    return events + [v.LogSessionForgotten(session.generation) for session in done]


def _take(state: Output, command: v.OutputCommand, ctx: Context) -> Iterator[OutputEvent]:
    match command:
        case v.Reroute(route) if route != state.route:
            yield v.RouteChanged(route)
        case v.Open(generation, at, stdout_key, stderr_key) if generation > state.generation:
            yield from (v.LogSessionRetired(it.generation) for it in _live(state))
            if len(state.sessions) >= MOST_SESSIONS:
                yield from _give_up(state.sessions[0], state.route)
            at = ctx.now if at is None else at
            yield v.LogSessionOpened(generation, ctx.new_id(), at, stdout_key, stderr_key)
        case v.Retire(generation, lost) if generation == state.generation and _live(state):
            if lost:
                yield v.GapRecorded(generation, None, "disk_full", 0, lost)
            yield v.LogSessionRetired(generation)
        case v.NoteUnattended(generation) if generation == state.generation and _live(state):
            yield v.GapRecorded(generation, None, "unattended", 0, None)
        case v.CommitOffset() if found := find(state, command.session, command.stream):
            yield from _commit(*found, command)
            yield from _note_retention(state, command.horizons)
        case v.NoteDelivered(id, name, offset) if found := find(state, id, name):
            session, stream = found
            if offset > stream.delivered:
                yield v.DeliveryAcknowledged(session.generation, name, offset)
        case v.Forget() if state.sessions:
            raise Refused("still_in_use", f"{ctx.key} has output that is yet to be passed on")
        case v.Forget() if not is_blank(state):
            yield v.OutputForgotten()


def is_blank(state: Output) -> bool:
    return state == Output()


def _commit(session: Session, stream: Stream, command: v.CommitOffset) -> Iterator[OutputEvent]:
    drained = command.drained and session.retired
    if stream.drained or command.offset < stream.offset or command.lines < stream.lines:
        return
    if command.offset > stream.offset or drained:
        for start, end in command.deleted:
            yield v.GapRecorded(session.generation, stream.name, "deleted", start, end)
        for start, end in command.dropped:
            yield v.GapRecorded(session.generation, stream.name, "disk_full", start, end)
        yield v.OffsetCommitted(
            session.generation, stream.name, command.offset, command.lines, drained
        )


def _note_retention(state: Output, horizons: tuple[v.Horizon, ...]) -> Iterator[OutputEvent]:
    known = {it.stream: (it.generation, it.offset) for it in state.horizons}
    for it in horizons:
        generation, offset = known.get(it.stream, (0, 0))
        if (it.generation, it.offset) > (generation, offset):
            start = offset if generation == it.generation else 0
            yield v.GapRecorded(it.generation, it.stream, "retention", start, it.offset)


def _give_up(session: Session, route: v.Route) -> Iterator[OutputEvent]:
    for stream in session.streams:
        if not stream.drained or _must_ship(stream, route):
            start = stream.offset if route.kind == "spool" else stream.delivered
            yield v.GapRecorded(session.generation, stream.name, "backlog", start, None)
    yield v.LogSessionForgotten(session.generation)


def find(state: Output, id: str, name: v.StreamName) -> tuple[Session, Stream] | None:
    for session in state.sessions:
        if session.id == id:
            return session, next(stream for stream in session.streams if stream.name == name)
    return None


def _live(state: Output) -> list[Session]:
    return [session for session in state.sessions[-1:] if not session.retired]


def _must_ship(stream: Stream, route: v.Route) -> bool:
    if route.kind == "python":
        return stream.delivered < stream.offset
    return route.kind == "http" and not (stream.drained and stream.delivered >= stream.offset)


def _is_done(session: Session, route: v.Route) -> bool:
    return all(it.drained and not _must_ship(it, route) for it in session.streams)


def evolve(state: Output, event: OutputEvent) -> Output:
    match event:
        case v.RouteChanged(route):
            return replace(state, route=route)
        case v.LogSessionOpened(generation, id, started_at, stdout_key, stderr_key):
            streams = (Stream("stdout", stdout_key), Stream("stderr", stderr_key))
            session = Session(generation, id, started_at, streams)
            sessions = (*state.sessions, session)
            return replace(state, generation=generation, sessions=sessions, opened_at=started_at)
        case v.OutputForgotten():
            return Output()
        case v.LogSessionForgotten(generation):
            kept = tuple(it for it in state.sessions if it.generation != generation)
            return replace(state, sessions=kept)
        case v.GapRecorded(generation, name, reason, _, end):
            if reason != "retention" or name is None or end is None:
                return state
            others = (it for it in state.horizons if it.stream != name)
            return replace(state, horizons=(*others, v.Horizon(name, generation, end)))
        case _:
            sessions = tuple(
                _evolve_session(it, event, state.route) if it.generation == event.generation else it
                for it in state.sessions
            )
            return replace(state, sessions=sessions)


def _evolve_session(
    session: Session,
    event: v.LogSessionRetired | v.OffsetCommitted | v.DeliveryAcknowledged,
    route: v.Route,
) -> Session:
    if isinstance(event, v.LogSessionRetired):
        return replace(session, retired=True)
    old = next(stream for stream in session.streams if stream.name == event.stream)
    if isinstance(event, v.DeliveryAcknowledged):
        new = replace(old, delivered=event.offset)
    else:
        delivered = event.offset if route.kind == "python" else old.delivered
        new = replace(
            old, offset=event.offset, lines=event.lines, drained=event.drained, delivered=delivered
        )
    return replace(session, streams=tuple(new if it is old else it for it in session.streams))


def pending(state: Output) -> list[v.Tail | v.Ship]:
    effects: list[v.Tail | v.Ship] = []
    for session in (*state.sessions[:-1][:DRAINING_AT_ONCE], *state.sessions[-1:]):
        for it in session.streams:
            source = v.Source(session.generation, session.id, session.started_at, it.name, it.key)
            shipping = _must_ship(it, state.route)
            if not it.drained and not (shipping and state.route.kind == "python"):
                effects.append(v.Tail(source, state.route, it.offset, it.lines, session.retired))
            if shipping:
                effects.append(v.Ship(source, state.route, it.delivered))
    return effects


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
