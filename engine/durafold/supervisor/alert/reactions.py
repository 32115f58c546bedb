"""What counts as trouble in the other machines, and how that differs from what an alert knows.

Each name is in trouble, or well, or neither. One that is neither, such as a process that is
starting or a supervisor that is down, begins no incident and ends none.

A process counts by its name, with all its replicas and across releases. It has recovered once all
replicas have been ready for `backoff.reset_after` or, after crashes that were far apart, for as
long as those took. A task that is restarted must first keep failing, as in a crash loop. Stopping
or removing a process ends its incident. Trouble that is there when an alert is added is told at
once.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from durafold import PendingEffect, Reaction, Reader, replace
from durafold.supervisor.alert import vocabulary as v
from durafold.supervisor.alert.model import MOST_NAMES, STOPPED, alert, open_incidents
from durafold.supervisor.alert.vocabulary import Alert, Incident, Kind, Trouble
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import LAGGING, LITESTREAM_PREFIX
from durafold.supervisor.process import problems
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Process, is_at_rest, stage
from durafold.supervisor.release import model as releases
from durafold.supervisor.release import status as release_status
from durafold.supervisor.release.vocabulary import Release, Releases
from durafold.supervisor.schedule.model import Schedule, schedule

LOOP = 3
"""So many short runs in a row are a crash loop, and so many crashes within `LOOP_WITHIN`."""
LOOP_WITHIN = 600.0

_LONGEST_SUMMARY = 300

_Group = dict[str, Process]
"""By key, the processes that have one name."""


class Findings(NamedTuple):
    troubles: list[Trouble]
    outcome: Callable[[Incident], str | None]
    """Of an incident whose name is not in trouble: how it has ended, or None if it has not."""
    crashes: tuple[v.Crashes, ...] = ()


def report(state: Alert, kind: Kind, found: Findings) -> v.Report | None:
    """None if the alert knows all of it."""
    known, bad = open_incidents(state, kind), {it.name for it in found.troubles}
    seen = [it for it in found.troubles if it.name not in known][:MOST_NAMES]
    eased, returned = [], []
    for name, incident in known.items():
        outcome = None if name in bad else found.outcome(incident)
        is_over = incident.stage == "over"
        if outcome and incident.stage == "failing":
            eased.append(v.Relief(name, outcome))
        elif (incident.stage == "calming" and not outcome) or (is_over and name in bad):
            returned.append(name)
    # A crash is counted only together with the trouble that it makes.
    later = bad - known.keys() - {it.name for it in seen}
    crashes = [it for it in found.crashes if it.name not in later]
    news = v.Report(
        kind,
        tuple(replace(it, summary=it.summary[:_LONGEST_SUMMARY]) for it in seen),
        tuple(eased[:MOST_NAMES]),
        tuple(returned[:MOST_NAMES]),
        tuple(crashes),
    )
    return None if news == v.Report(kind) else news


def await_change(effect: v.AwaitChange, reader: Reader) -> v.Report | None:
    state, kind = reader.state(alert, reader.key), effect.kind
    if kind == "deploy":
        return report(state, kind, _deploys(reader.state(releases.release, releases.KEY)))
    if kind == "replication":
        return report(state, kind, _replicas(reader))
    return report(state, kind, _processes(reader, state, kind))


REACTIONS = [Reaction(await_change)]


# Processes and tasks.


def _processes(reader: Reader, known: Alert, kind: Kind) -> Findings:
    deployed = reader.state(releases.release, releases.KEY)
    groups = _groups(reader.states(process), deployed.active, tasks=kind == "task")
    counted = {it.name: it.times for it in known.crashes if it.kind == kind}
    stopped = {
        it.name: it.until - it.calm
        for it in known.incidents
        if (it.kind, it.outcome) == (kind, STOPPED)
    }
    troubles, crashes = [], []
    for name, group in groups.items():
        trouble = _failure(name, group)
        if _is_scheduled(group):
            trouble = _failed_run(name, reader.state(schedule, name), stopped.get(name)) or trouble
        last = _last_crash(group)
        if last and (times := _with_crash(counted.pop(name, ()), group[last])):
            crashes.append(v.Crashes(kind, name, times))
            if len(times) == LOOP and not trouble:
                trouble = _loop(name, last, group[last], calm=times[-1] - times[0])
        troubles += [trouble] if trouble else []
    crashes += (v.Crashes(kind, name, ()) for name in counted)
    members = deployed[deployed.active].members if deployed.active else ()

    def outcome(incident: Incident) -> str | None:
        if (group := groups.get(incident.name)) and _is_scheduled(group):
            state = reader.state(schedule, incident.name)
            # Resuming it does not take the stop back.
            if state.phase == "paused" or incident.name in stopped:
                return STOPPED
            return _later_success(incident, state)
        if group:
            return _recovery(group)
        is_coming = not releases.is_steady(deployed) or deployed.halted
        if is_coming and any(it.name == incident.name for it in members):
            return None
        return "is no longer run"

    return Findings(troubles, outcome, tuple(crashes))


@functools.lru_cache(maxsize=4096)
def _parts(key: str) -> tuple[str, str | None] | None:
    """The name and the release. A job's client and an instance see to their own processes."""
    if family.is_job(key) or key.startswith(LITESTREAM_PREFIX):
        return None
    return family.split(family.plain(key))[0], family.release_of(key)


def _groups(states: family.States, active: str | None, tasks: bool) -> dict[str, _Group]:
    """Of the releases only the active one counts: a failure in the next is a failed deploy."""
    groups: dict[str, _Group] = defaultdict(dict)
    for key, state in states.items():
        is_wanted = state.policy.task == tasks and state.spec
        if is_wanted and (parts := _parts(key)) and parts[1] in (None, active):
            groups[parts[0]][key] = state
    return groups


def _is_scheduled(group: _Group) -> bool:
    return next(iter(group.values())).policy.schedule is not None


def _failed_run(name: str, state: Schedule, stopped_at: float | None) -> Trouble | None:
    """A schedule stands by its last run, even one beside another or in an old release.

    `stopped_at` is when a `stop` ended its last incident, and so dealt with the runs before.
    """
    if state.last is None or state.last.outcome != "failed" or state.phase == "paused":
        return None
    if stopped_at is not None and (state.last.ended_at or 0.0) <= stopped_at:
        return None
    summary = f"the task {name} has failed: it {state.last.detail}"
    return Trouble(name, summary, process.name, state.last.process)


def _later_success(incident: Incident, state: Schedule) -> str | None:
    """The trouble may be with the retries of a run that is still under way."""
    last = state.last
    is_later = last and (not state.running or (last.ended_at or 0.0) >= incident.since)
    return "has succeeded" if last and last.outcome == "succeeded" and is_later else None


def _exit_time(item: tuple[str, Process]) -> float:
    return item[1].last_exit.at if item[1].last_exit else 0.0


def _has_crashed(state: Process) -> bool:
    last = state.last_exit
    return last is not None and (last.kind in ("error", "signal") or last.cause is not None)


def _failure(name: str, group: _Group) -> Trouble | None:
    for key, state in group.items():
        if not (state.short_runs or state.last_exit or state.spawn_error):
            continue
        # The count is that of the runs before the present one, which may have been a long one.
        if state.short_runs >= LOOP and stage(state) in ("backoff", "spawning", "starting"):
            return _loop(name, key, state)
        last, policy = state.last_exit, state.policy
        is_bad = _has_crashed(state) or (last is not None and last.kind == "unknown")
        has_ended = state.gave_up or (is_bad and stage(state) == "exited")
        if has_ended and not policy.schedule:
            what = f"the task {name} has failed" if policy.task else f"{name} is down for good"
            summary = f"{what}: it {_misfortune(state)}"
            return Trouble(name, summary, process.name, key, _calm(state))
    return None


def _loop(name: str, key: str, state: Process, calm: float = 0.0) -> Trouble:
    what = f"the task {name} keeps failing" if state.policy.task else f"{name} is in a crash loop"
    calm = 0.0 if state.policy.task else max(calm, _calm(state))
    return Trouble(name, f"{what}: it {_misfortune(state)}", process.name, key, calm)


def _calm(state: Process) -> float:
    return 0.0 if state.policy.task else state.policy.backoff.reset_after


def _last_crash(group: _Group) -> str | None:
    """The key of the last to have been restarted after a crash."""
    crashed = (it for it in group.items() if it[1].automatic and _has_crashed(it[1]))
    last = max(crashed, key=_exit_time, default=None)
    return last[0] if last else None


def _with_crash(times: tuple[float, ...], state: Process) -> tuple[float, ...] | None:
    """None if it does not count: replicas that crash together have crashed once."""
    assert state.last_exit is not None
    at = state.last_exit.at
    if times and at <= times[-1] + state.policy.backoff.reset_after:
        return None
    return (*(it for it in times if at < it + LOOP_WITHIN), at)[-LOOP:]


def _recovery(group: _Group) -> str | None:
    states = list(group.values())
    if all(it.wanted == "stopped" for it in states):
        return STOPPED
    wanted = [it for it in states if it.wanted != "stopped"]
    if states[0].policy.task:
        have_ended = (it.last_exit and it.last_exit.kind == "clean" for it in wanted)
        return "has succeeded" if all(have_ended) else None
    are_well = (
        (it.run and it.run.ready) or (is_at_rest(it) and family.is_met(it)) for it in wanted
    )
    return "has recovered" if all(are_well) else None


def _misfortune(state: Process) -> str:
    last = state.last_exit
    if state.spawn_error or last is None:
        return f"could not be started ({state.spawn_error})"
    if last.cause:
        return problems.describe(last.cause.reason, last.cause.detail)
    if last.signal:
        return f"was killed by {last.signal}"
    return "ended with an unknown status" if last.code is None else f"exited with code {last.code}"


# Deploys, replicas and parked effects.


def _deploys(state: Releases) -> Findings:
    """A failure stands until a later deploy, or a rollback that was asked for, has gone live."""
    live = next(filter(_was_made_live, reversed(state.releases)), None)
    standing = state.releases[state.releases.index(live) :] if live else state.releases
    troubles = [
        Trouble(it.id, summary, releases.release.name, it.id)
        for it in standing
        if (summary := _failed_deploy(it))
    ]

    def outcome(incident: Incident) -> str | None:
        if live and live.id == incident.name:
            return "has been deployed"
        if live is None or any(it.id == incident.name for it in standing):
            return None
        is_later = state.get(incident.name) or live.deployed_at >= incident.since
        return f"had failed, and {live.id} has been deployed since" if is_later else None

    return Findings(troubles, outcome)


def _was_made_live(it: Release) -> bool:
    return bool(it.turn) and it.phase != "starting" and it.means != "automatic" and not it.failure


def _failed_deploy(it: Release) -> str | None:
    if it.crash_loop:
        crash = release_status.summary(it.crash_loop.failure)
        return f"the deploy of {it.id} went live, and got into a crash loop: {crash}"
    if it.failure:
        what = "deploy of" if it.means in (None, "deploy") else "rollback to"
        return f"the {what} {it.id} has failed: {release_status.summary(it.failure)}"
    return None


def _replicas(reader: Reader) -> Findings:
    states, troubles = reader.states(instance), []
    for host, state in states.items():
        if state.trouble and state.setup:
            failure = state.trouble.failure
            how = "lags" if failure.code == LAGGING else "is failing"
            summary = f"the replication of {host} {how}: {failure.message}"
            troubles.append(Trouble(host, summary, instance.name, host))

    def outcome(incident: Incident) -> str:
        state = states.get(incident.name)
        return "is replicated again" if state and state.setup else "is no longer an instance here"

    return Findings(troubles, outcome)


def parked(effects: Iterable[PendingEffect]) -> Findings:
    """`retry` alone is no recovery: the effect that failed has to end."""
    troubles: dict[str, Trouble] = {}
    failing: set[str] = set()
    for it in effects:
        name = f"{it.machine} {it.key}"
        if it.parked:
            summary = f"{it.effect} of {name} is parked: {it.error}"
            troubles.setdefault(name, Trouble(name, summary, it.machine, it.key))
        elif it.failures:
            failing.add(name)
    return Findings(
        list(troubles.values()), lambda it: None if it.name in failing else "is no longer held up"
    )
