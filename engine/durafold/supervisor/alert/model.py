"""The rules for one `[alert.NAME]`: what has gone wrong, and what its receiver has been told.

Each incident has a stage:

    failing <-> calming -> over
       ^--------------------'      until its recovery notice has been composed

Invariants:

- Every incident gets one alert and, once it is over, one recovery notice, however short it was.
- A name is in at most one message of the outbox. So its messages arrive in order, and no recovery
  comes before its alert. Messages about other names don't wait for it.
- A message keeps its id until it has been delivered.
- What is owed to the receiver is in the outbox, or has a timer, or waits for the outbox.

A storm is damped in two ways. What goes wrong together shares a message, and messages of one kind
come ever more slowly. And a name that relapses must stay well for ever longer to be recovered.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import assert_never

from durafold import Context, Machine, Timer, replace
from durafold.supervisor.alert import vocabulary as v
from durafold.supervisor.alert.vocabulary import Alert, AlertEvent, Incident, Kind, Status

GATHER = 1.0
"""How long a message waits for other names to join it."""
GAPS = (5.0, 15.0, 30.0)
"""The least time to the next message of a kind and status, after one, two and more recent ones."""
RECENT = 300.0

CALMS = (0.0, 30.0, 300.0, 1800.0)
"""The least calm of an incident, by its relapses."""
RELAPSE_WITHIN = 3600.0

STOPPED = "was stopped"
"""An outcome. A task's is kept, since its failed run is still its last when it is resumed."""

MOST_NAMES = 200
"""Of a message, and of each list in a report."""
MOST_MESSAGES = 8
"""In the outbox. While it is full, incidents gather."""

_Batches = dict[tuple[Kind, Status], list[Incident]]


# What a state means.


def open_incidents(state: Alert, kind: Kind) -> dict[str, Incident]:
    """By name, those whose recovery notice has yet to be composed."""
    return {it.name: it for it in state.incidents if it.kind == kind and it.told != "resolved"}


def owed(incident: Incident) -> Status | None:
    if incident.told is None:
        return "firing"
    return "resolved" if (incident.told, incident.stage) == ("firing", "over") else None


def _batches(state: Alert) -> _Batches:
    """What could be put in a message now."""
    batches: _Batches = {}
    if len(state.outbox) < MOST_MESSAGES:
        busy = {(it.kind, it.name) for message in state.outbox for it in message.incidents}
        for it in state.incidents:
            if (status := owed(it)) and (it.kind, it.name) not in busy:
                batches.setdefault((it.kind, status), []).append(it)
    return batches


def _due_at(state: Alert, kind: Kind, status: Status, batch: list[Incident]) -> float:
    gathered = GATHER + min(it.since if status == "firing" else it.until for it in batch)
    earlier = [it.at for it in state.recent if (it.kind, it.status) == (kind, status)]
    return max(gathered, earlier[-1] + GAPS[len(earlier) - 1]) if earlier else gathered


# Decide.


def decide(state: Alert, command: v.AlertCommand, ctx: Context) -> list[AlertEvent]:
    events = list(_take(state, command, ctx))
    state = reduce(evolve, events, state)
    while event := _next_step(state, ctx, hurry=isinstance(command, v.Flush)):
        events.append(event)
        state = evolve(state, event)
    return events


def _take(state: Alert, command: v.AlertCommand, ctx: Context) -> Iterator[AlertEvent]:
    match command:
        case v.Configure(on) if on != state.on:
            yield v.AlertConfigured(on) if on else v.AlertRemoved()
        case v.Report() if command.kind in state.on:
            yield from _record(state, command, ctx)
        case v.NoteDelivered(id) if any(it.id == id for it in state.outbox):
            yield v.MessageDelivered(id)


def _record(state: Alert, report: v.Report, ctx: Context) -> Iterator[AlertEvent]:
    kind = report.kind
    stages = {name: it.stage for name, it in open_incidents(state, kind).items()}
    if report.crashes:
        yield v.CrashesCounted(report.crashes)
    if new := {it.name: it for it in report.seen if it.name not in stages}:
        yield v.TroubleSeen(kind, tuple(new.values()), ctx.new_id(), ctx.now)
    unwell = [*(it.name for it in report.seen), *report.returned]
    if again := tuple(name for name in unwell if stages.get(name) in ("calming", "over")):
        yield v.TroubleReturned(kind, again)
    if eased := tuple(it for it in report.eased if stages.get(it.name) == "failing"):
        yield v.TroubleEased(kind, eased, ctx.now)


def _next_step(state: Alert, ctx: Context, hurry: bool) -> AlertEvent | None:
    if calmed := [it for it in state.incidents if it.stage == "calming" and it.until <= ctx.now]:
        kind = calmed[0].kind
        return v.TroubleEnded(kind, _names(it for it in calmed if it.kind == kind))
    for (kind, status), batch in _batches(state).items():
        left = _due_at(state, kind, status, batch) - ctx.now
        # A longer wait than any gap means that the clock was set back.
        if hurry or not 0 < left <= GAPS[-1] + GATHER:
            return v.MessageComposed(ctx.new_id(), kind, status, _names(batch), ctx.now)
    return None


def _names(incidents: Iterable[Incident]) -> tuple[str, ...]:
    return tuple(it.name for it in incidents)[:MOST_NAMES]


# Evolve.


def evolve(state: Alert, event: AlertEvent) -> Alert:
    match event:
        case v.AlertConfigured(on):
            kept = tuple(it for it in state.incidents if it.kind in on)
            return replace(state, on=on, incidents=kept)
        case v.AlertRemoved():
            return Alert()
        case v.CrashesCounted(crashes):
            latest = {(it.kind, it.name): it for it in (*state.crashes, *crashes)}.values()
            return _reported(replace(state, crashes=tuple(it for it in latest if it.times)))
        case v.TroubleSeen():
            return _reported(_with_new(state, event))
        case v.TroubleEased(kind, reliefs, at):
            outcomes = {it.name: it.outcome for it in reliefs}

            def calming(it: Incident) -> Incident:
                return replace(it, stage="calming", until=at + it.calm, outcome=outcomes[it.name])

            return _reported(_changed(state, kind, outcomes, calming))
        case v.TroubleReturned(kind, names):
            return _reported(_changed(state, kind, names, _failing))
        case v.TroubleEnded(kind, names):
            return _changed(state, kind, names, lambda it: replace(it, stage="over"))
        case v.MessageComposed():
            return _with_message(state, event)
        case v.MessageDelivered(id):
            return replace(state, outbox=tuple(it for it in state.outbox if it.id != id))
    assert_never(event)


def _reported(state: Alert) -> Alert:
    return replace(state, round=state.round + 1)


def _failing(incident: Incident) -> Incident:
    return replace(incident, stage="failing", until=0.0, outcome="")


def _changed(
    state: Alert, kind: Kind, names: Iterable[str], change: Callable[[Incident], Incident]
) -> Alert:
    named = {(kind, name) for name in names}
    incidents = (change(it) if (it.kind, it.name) in named else it for it in state.incidents)
    return replace(state, incidents=tuple(incidents))


def _with_new(state: Alert, seen: v.TroubleSeen) -> Alert:
    known = {
        (it.kind, it.name): it
        for it in state.incidents
        if it.told != "resolved"
        or seen.at < it.until + RELAPSE_WITHIN
        or (it.kind, it.outcome) == ("task", STOPPED)
    }
    for position, trouble in enumerate(seen.troubles):
        last = known.pop((seen.kind, trouble.name), None)
        is_recent = last and (last.told != "resolved" or seen.at < last.until + RELAPSE_WITHIN)
        relapses = min(last.relapses + 1, len(CALMS) - 1) if last and is_recent else 0
        id, calm = f"{seen.id}.{position}", max(trouble.calm, CALMS[relapses])
        known[seen.kind, trouble.name] = Incident(id, seen.kind, trouble, seen.at, calm, relapses)
    return replace(state, incidents=tuple(known.values()))


def _with_message(state: Alert, event: v.MessageComposed) -> Alert:
    kind, status, names = event.kind, event.status, set(event.names)
    state = _changed(state, kind, names, lambda it: replace(it, told=status))
    incidents = tuple(it for it in state.incidents if it.kind == kind and it.name in names)
    recent = [it for it in state.recent if event.at < it.at + RECENT]
    alike = [it for it in recent if (it.kind, it.status) == (kind, status)]
    alike = [*alike, v.Composed(kind, status, event.at)][-len(GAPS) :]
    return replace(
        state,
        outbox=(*state.outbox, v.Message(event.message, kind, status, event.at, incidents)),
        recent=(*(it for it in recent if (it.kind, it.status) != (kind, status)), *alike),
    )


# Pending.


def pending(state: Alert) -> list[v.AwaitChange | v.Deliver | Timer]:
    # A parked effect is in no state, so no reaction can see it. The owner reports those.
    looks = [v.AwaitChange(kind, state.round) for kind in state.on if kind != "parked"]
    deliveries = [v.Deliver(it.id, it.kind, it.status) for it in state.outbox]
    times = [it.until for it in state.incidents if it.stage == "calming"]
    times += (_due_at(state, *about, batch) for about, batch in _batches(state).items())
    return [*looks, *deliveries, *([Timer(min(times), v.Advance())] if times else [])]


# Invariants.


def a_name_has_one_incident(state: Alert) -> bool:
    return len({(it.kind, it.name) for it in state.incidents}) == len(state.incidents)


def a_name_is_in_one_message(state: Alert) -> bool:
    names = [(it.kind, it.name) for message in state.outbox for it in message.incidents]
    return len(set(names)) == len(names) and len(state.outbox) <= MOST_MESSAGES


def only_what_is_over_is_resolved(state: Alert) -> bool:
    return all(it.stage == "over" for it in state.incidents if it.told == "resolved")


def nothing_that_is_owed_is_left(state: Alert) -> bool:
    moving = any(isinstance(it, (v.Deliver, Timer)) for it in pending(state))
    return moving or not any(owed(it) or it.stage == "calming" for it in state.incidents)


alert = Machine(
    "alert",
    Alert,
    decide,
    evolve,
    pending,
    invariants=[
        a_name_has_one_incident,
        a_name_is_in_one_message,
        only_what_is_over_is_resolved,
        nothing_that_is_owed_is_left,
    ],
)
