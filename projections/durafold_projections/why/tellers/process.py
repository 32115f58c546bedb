"""Words for the process machine."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.process import problems, state
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.release.model import release
from durafold.supervisor.release.vocabulary import Releases
from durafold_projections.text.counting import counted
from durafold_projections.why.explanation import Exit, Run, Subject
from durafold_projections.why.teller import Case, Data, Phrase, Teller, hold_up, span

_STARTS = {
    "restart": "a restart was asked for",
    "changed": "its config had changed, so it was to restart",
    "reboot": "the machine had been rebooted, so it was to start again",
    "adopt": "it was to be adopted",
}
_STOPS = {"down": "the supervisor was going down", "removed": "it was no longer wanted"}
_AILMENTS = {
    "not_ready": "never got ready",
    "not_live": "failed its liveness probe",
    "memory": "went over its memory limit",
}


def ending(code: int | None, signal: str | None, kind: str) -> str:
    if signal is None and code is None:
        return "ended, and its exit status is unknown"
    how = f"was {'ended' if kind == 'requested' else 'killed'} by {signal}"
    return (how if signal else f"exited with code {code}") + (", as asked" * (kind == "requested"))


def exit_of(last: state.Exit) -> Exit:
    text = ending(last.code, last.signal, last.kind)
    return Exit(last.kind, last.code, last.signal, last.at, text)


def _exited(it: Data) -> str:
    unseen = ", while there was neither owner nor guardian" if it.get("unattended") else ""
    return f"generation {it['generation']} {ending(it['code'], it['signal'], it['kind'])}{unseen}"


def _hook_ended(it: Data) -> str:
    return f"its {it['hook']} hook " + (f"failed: {it['failure']}" if it["failure"] else "ended")


def _ended(it: Data) -> str:
    lost = f", and {it['lost_bytes']:,} bytes of its output were lost" if it["lost_bytes"] else ""
    return f"nothing of it was left running{lost}"


class OfProcess(Teller):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "ProcessDeclared": "it was configured",
        "StartRequested": lambda it: _STARTS.get(it["reason"], "a start was asked for"),
        "StopRequested": lambda it: _STOPS.get(it["reason"], "a stop was asked for"),
        "SpawnBegun": "generation {generation} was to be spawned",
        "AdoptionBegun": "pid {foreigner[child][pid]} was to become generation {generation}",
        "PortAssigned": "it got port {port}",
        "SpawnFailed": "generation {generation} could not be started: {error}",
        "SpawnAbandoned": "generation {generation} was never started",
        "ProcessStarted": "generation {generation} started as pid {pid}",
        "ProcessReady": "it was ready",
        "ProcessUnhealthy": lambda it: f"it {_AILMENTS[it['ailment']]}: {it['detail']}",
        "SignalRequested": "{signal} was asked for",
        "SignalPassed": "it was sent {signal}",
        "ProcessSeenAgain": "pid {pid} was found still running",
        "QuietRequested": "it was to take no new work",
        "QuietLifted": "it was to take work again",
        "ProcessQuieted": lambda it: _hook_ended({**it, "hook": "quiet"}),
        "StopBegun": "generation {generation} began to stop",
        "DependentsStopped": "it had no dependent or request left to wait for",
        "HookEnded": _hook_ended,
        "SignalSent": "it was sent {signal}",
        "DescendantsSignalled": lambda it: (
            f"{it['signal']} went on to {counted(len(it['pids']), 'descendant')}"
        ),
        "OutOfMemory": lambda it: f"it {problems.describe_kills(it['kills'], it['detail'])}",
        "StopTimedOut": "it did not stop in time",
        "ProcessExited": _exited,
        "GenerationEnded": _ended,
        "RestartScheduled": lambda it: f"a restart was due in {span(it['delay'])}",
        "RestartDeferred": "the restart was due, once what it comes after was ready",
        "GaveUp": lambda it: f"it was given up after {counted(it['short_runs'], 'short run')}",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "AwaitDependencies": lambda it: f"{', '.join(it['names'])} to be ready",
        "ChoosePort": "a free port",
        "Spawn": "the spawn of generation {generation[number]}",
        "TakeOver": "the adoption of pid {foreigner[child][pid]}",
        "FindChild": "word of whether generation {generation[number]} was spawned",
        "Watch": "the exit of pid {child[pid]}, whenever that comes",
        "Check": lambda it: (
            f"its {it['probe']['kind']} probe to {'pass' if it['purpose'] == 'ready' else 'fail'}, "
            f"tried every {span(it['probe']['interval'])}"
        ),
        "WatchMemory": "its memory to pass {limit:,} bytes",
        "PassSignal": "{signal} to be passed on",
        "AwaitDependents": "its dependents to stop and its requests to end",
        "RunHook": "its {hook[name]} hook to end",
        "SendSignal": "{signal} to be sent",
        "SignalTop": "{signal} to be sent",
        "SignalOrphans": "any descendant to lose its parent, and get {signal}",
        "Clear": "the last descendant of generation {generation[number]} to be gone",
    }
    timers: ClassVar[Mapping[str, str]] = {
        "EndBackoff": "the restart",
        "Escalate": "the stop's timeout, and SIGKILL",
    }

    def summary(self, case: Case) -> str:
        it: state.Process = case.state
        if (kills := problems.untold_kills(it)) is None:
            return self._standing(case)
        who = "it" if kills.generation == it.generation else "the one before"
        return f"{self._standing(case)}; {who} {problems.describe_kills(kills.count, kills.detail)}"

    def _standing(self, case: Case) -> str:
        it: state.Process = case.state
        run, phase = it.run, case.trail.stage
        if phase == "running" and run and run.child:
            now = f"is running as pid {run.child.pid}, generation {it.generation}"
            before = f"; the one before {_misfortune(it)}" if has_failed(it) else ""
            return f"{now}{hold_up(case)}{before}"
        if phase == "starting" and family.is_waiting(it):
            return f"waits for {', '.join(self._unmet(case) or it.policy.after)}, and then starts"
        if phase == "starting":
            unready = f": pid {run.child.pid} is not ready yet" if run and run.child else ""
            before = f"; the one before {_misfortune(it)}" if _had_a_cause(it) else ""
            return f"is starting{unready}{hold_up(case)}{before}"
        if phase == "stopping":
            return f"is stopping{f': it {_misfortune(it)}' if it.fault else ''}{hold_up(case)}"
        if phase == "stopped":
            why = {"stopped": "a stop was asked for", "down": "the supervisor went down"}[it.wanted]
            return f"is stopped: {why if it.spec else 'it is no longer wanted'}"
        runs = f", the last of {it.short_runs} short runs in a row" if it.short_runs > 1 else ""
        if phase == "backoff":
            return f"is waiting to restart: it {_misfortune(it)}{runs}"
        if phase == "failed":
            return f"has failed, and is not restarted: it {_misfortune(it)}{runs}"
        return f'{_misfortune(it)}, and is not restarted, since restart = "{it.policy.restart}"'

    def _unmet(self, case: Case) -> list[str]:
        return family.unmet(case.log.states(process), case.state.policy.after)

    def related(self, case: Case) -> Iterator[Subject]:
        key, awaited = case.subject.key, {it.effect for it in case.awaiting}
        if "AwaitDependencies" in awaited:
            yield from (Subject(process.name, it) for it in self._unmet(case))
        if "AwaitDependents" in awaited:
            leaving = family.leaving_dependents(case.log.states(process), key)
            yield from (Subject(process.name, it) for it in leaving)
        yield from filter(case.log.is_held_up, [Subject("cleanup", scope_of(key))])

    def run(self, case: Case) -> Run | None:
        """Of a process that runs again after a failure, the generation that failed."""
        it: state.Process = case.state
        failed = case.trouble and case.trouble.events[0].data.get("generation")
        generation = failed if isinstance(failed, int) else it.generation
        is_over = it.run is None or it.run.over
        has_ended = generation == it.generation - (not is_over)
        last = exit_of(it.last_exit) if it.last_exit and has_ended else None
        return Run(case.subject.key, generation, exit=last) if generation else None

    def hints(self, case: Case) -> Iterator[str]:
        if case.trail.stage == "failed" and not family.is_managed(case.subject.key):
            yield f"`durafold start {case.subject.key}` tries again."
        if family.release_of(case.subject.key) and (id := _failed_successor(case)):
            yield f"In the latest deploy it failed: see `durafold why release {id}`."
        if case.log.is_held_up(Subject("output", case.subject.key)):
            yield f"Its output is held up: see `durafold why output {case.subject.key}`."


def has_failed(it: state.Process) -> bool:
    """Whether its last generation failed, and nobody has asked for another start since."""
    if it.wanted != "up" or (it.run and not it.run.over and not it.automatic):
        return False
    last = it.last_exit
    ended_badly = last and (last.cause or last.kind not in ("clean", "requested"))
    return bool(ended_badly or it.fault or it.spawn_error)


def _had_a_cause(it: state.Process) -> bool:
    return has_failed(it) and it.last_exit is not None and it.last_exit.cause is not None


def _failed_successor(case: Case) -> str | None:
    """The latest release, if this process's namesake there is what failed its deploy."""
    key = case.subject.key
    history: Iterable[Releases] = case.log.states(release).values()
    for latest in (it for releases in history for it in releases.releases[-1:]):
        culprit = latest.failure and latest.failure.process
        if culprit and culprit != key and family.plain(culprit) == family.plain(key):
            return latest.id
    return None


def _misfortune(it: state.Process) -> str:
    if it.fault:
        return problems.describe(it.fault.ailment, it.fault.detail)
    if it.spawn_error or not it.last_exit:
        return f"could not be started ({it.spawn_error})"
    if cause := it.last_exit.cause:
        return problems.describe(cause.reason, cause.detail)
    return exit_of(it.last_exit).text
