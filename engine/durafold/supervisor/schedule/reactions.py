"""Begins a scheduled task's runs, sees them end, and follows the config that is in force.

Neither `up` nor a deploy begins a run. A run waits for what its task comes after, and its retries
count as the same run. One that is under way at a deploy keeps the old release `stopping`, with that
release's own services and what the task comes after. One that was still waiting moves to the new
release. A process whose `schedule` is removed becomes an ordinary one, which `up` starts.
"""

import itertools
from collections.abc import Callable, Iterator

from durafold import Reaction, Reader, Retry, Send
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.owner import model as owners
from durafold.supervisor.process import problems
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Process, Timing, is_at_rest
from durafold.supervisor.release import model as releases
from durafold.supervisor.schedule import model as m
from durafold.supervisor.schedule.model import schedule


def reactions(is_present: Callable[[owners.Owner], bool] = lambda state: True) -> list[Reaction]:
    """`is_present` says whether the log's owner is the one that runs them.

    Until it has taken charge, it may have yet to apply a new config, or to hear of an exit.
    """

    def begin_run(effect: m.BeginRun, reader: Reader) -> list[Send] | None:
        supervisor = reader.state(owners.owner, owners.KEY)
        if not (is_present(supervisor) and supervisor.linked and supervisor.phase == "up"):
            return None
        return _begin(effect.slot, reader, supervisor)

    own = (begin_run, await_run, follow_config)
    return [Reaction(function, retry=Retry(max_delay=2.0)) for function in own]


def follow_config(effect: m.FollowConfig, reader: Reader) -> m.NoteConfig | None:
    _, timing = in_force(reader, reader.key)
    return None if timing == effect.timing else m.NoteConfig(timing)


def in_force(reader: Reader, name: str) -> tuple[str, Timing | None]:
    """The key of the process that a run would be of now, and its timing."""
    history = reader.state(releases.release, releases.KEY)
    members = history[history.active].members if history.active else ()
    for member in members:
        if member.name == name and member.policy.schedule:
            return _first_key(reader, family.scoped(name, history.active)), member.policy.schedule
    service = reader.state(process, key := _first_key(reader, name))
    return key, service.policy.schedule if service.spec and not service.removal_owed else None


def _first_key(reader: Reader, name: str) -> str:
    """A process that once had replicas may have kept its number."""
    return f"{name}#0" if reader.state(process, f"{name}#0").spec else name


def _begin(slot: float | None, reader: Reader, supervisor: owners.Owner) -> list[Send] | None:
    name, history = reader.key, reader.state(releases.release, releases.KEY)
    first, timing = in_force(reader, name)
    declared = reader.state(process, first)
    if timing is None or declared.spec is None or declared.policy.schedule is None:
        return None
    if family.release_of(first) and not history.staffed:
        return None  # It still has the rules of a release on trial.
    tracked = {run.process for run in reader.state(schedule, name).running}
    scopes = (None, *(it.id for it in history.releases if it.phase != "stopped"))
    # It may have run otherwise than by this schedule, as in an older release's config.
    others = (key for id in scopes for key in _keys(reader, family.scoped(name, id)))
    own = {key: reader.state(process, key) for key in sorted({*tracked, *others})}
    busy = [
        key
        for key, state in own.items()
        if not is_at_rest(state) or reader.state(cleanup, scope_of(key)).leftovers
    ]
    if tracked - {*busy} or any(_may_be_over(own[key], supervisor.epoch, slot) for key in busy):
        return None
    if len(busy) >= (m.MOST_AT_ONCE if timing.overlap else 1):
        return [Send(schedule, name, m.NoteBusy(slot, ", ".join(busy)))]
    spare = (f"{family.split(first)[0]}#{number}" for number in range(1, m.MOST_AT_ONCE))
    key = next(key for key in (first, *spare) if key not in busy)
    return [
        Send(schedule, name, m.NoteBegun(slot, key, reader.state(process, key).generation + 1)),
        Send(process, key, p.Declare(declared.spec, declared.policy, supervisor.realm)),
        Send(process, key, p.Start()),
    ]


def _keys(reader: Reader, name: str) -> Iterator[str]:
    """Those that its replicas may have."""
    yield from (name, f"{name}#0")
    for number in itertools.count(1):
        if reader.state(process, key := f"{name}#{number}").generation == 0:
            return
        yield key


def _may_be_over(state: Process, epoch: int, slot: float | None) -> bool:
    """Whether it is too soon to say that it is in the way.

    It may have ended while there was no owner. `restart` waits for the run that it has stopped.
    """
    if (run := state.run) is None:
        return False
    if run.over or run.watcher is None or run.watcher.epoch < epoch:
        return True
    return run.stopping is not None and slot is None


def await_run(effect: m.AwaitRun, reader: Reader) -> list[Send] | None:
    state = reader.state(process, effect.process)
    if not is_at_rest(state):
        return None
    is_removed_unstarted = state.spec is None and state.generation < effect.generation
    if is_removed_unstarted and (moved := _move(effect, reader)) != []:
        return moved
    sends = [Send(schedule, reader.key, _ending(effect, state))]
    if family.split(effect.process)[1]:  # It was declared for this run alone.
        sends.append(Send(process, effect.process, p.Stop("removed")))
    return sends


def _move(effect: m.AwaitRun, reader: Reader) -> list[Send] | None:
    """Hands a run that a deploy has removed unstarted to the active release. Empty if it can't."""
    own, (key, timing) = reader.state(schedule, reader.key), in_force(reader, reader.key)
    if own.phase != "on" or timing is None or key in (run.process for run in own.running):
        return []
    heir = reader.state(process, key)
    is_staffed = reader.state(releases.release, releases.KEY).staffed
    if heir.spec is None or (family.release_of(key) and not is_staffed):
        return None
    if not is_at_rest(heir):
        return []
    moved = m.NoteMoved(effect.number, key, heir.generation + 1)
    return [Send(schedule, reader.key, moved), Send(process, key, p.Start())]


def _ending(effect: m.AwaitRun, state: Process) -> m.NoteEnded:
    number, generation = effect.number, max(state.generation, effect.generation)
    exit = state.last_exit
    if state.spawn_error:
        return m.NoteEnded(number, generation, "failed", f"did not start: {state.spawn_error}")
    if exit is None or (state.wanted != "up" and exit.at < effect.began_at):
        return m.NoteEnded(number, generation, "stopped", "was stopped before it had started")
    if exit.cause:
        detail = problems.describe(exit.cause.reason, exit.cause.detail)
        return m.NoteEnded(number, generation, "failed", detail, exit)
    outcomes: dict[p.ExitKind, m.Outcome] = {"clean": "succeeded", "requested": "stopped"}
    detail = problems.ending(exit.code, exit.signal, exit.kind)
    return m.NoteEnded(number, generation, outcomes.get(exit.kind, "failed"), detail, exit)
