"""Words for the process machine."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import msgspec

from durafold import Command, Reaction
from durafold.supervisor.process import problems
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.problems import AILMENTS, ending
from durafold.supervisor.process.rules import activation, family
from durafold.supervisor.process.state import Exit as LastExit
from durafold.supervisor.process.state import Process, Timing, phase
from durafold.supervisor.release.model import release
from durafold.supervisor.release.vocabulary import Releases
from durafold.words.amounts import counted, span
from durafold.words.base import Case, Data, Exit, Phrase, Run, Subject, Words, hold_up

_STARTS = {
    "restart": "a restart was asked for",
    "changed": "its config had changed, so it was to restart",
    "reboot": "the machine had been rebooted, so it was to start again",
    "files": "it was to start anew",
    "adopt": "it was to be adopted",
}
_STOPS = {
    "down": "the supervisor was going down",
    "removed": "it was no longer wanted",
    "reboot": "the machine had been rebooted, and it was not among those to start again",
    "scheduled": "it was to run only by its schedule from now on",
}


def exit_of(last: LastExit) -> Exit:
    text = ending(last.code, last.signal, last.kind)
    return Exit(last.kind, last.code, last.signal, last.at, text)


def _exited(data: Data) -> str:
    unseen = ", while there was neither owner nor guardian" if data.get("unattended") else ""
    how = ending(data["code"], data["signal"], data["kind"])
    return f"generation {data['generation']} {how}{unseen}"


def _hook_ended(data: Data) -> str:
    return f"its {data['hook']} hook " + (
        f"failed: {data['failure']}" if data["failure"] else "ended"
    )


def _ended(data: Data) -> str:
    lost = (
        f", and {data['lost_bytes']:,} bytes of its output were lost" if data["lost_bytes"] else ""
    )
    return f"nothing of it was left running{lost}"


class ProcessWords(Words):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "ProcessDeclared": "it was configured",
        "StartRequested": lambda data: _STARTS.get(data["reason"], "a start was asked for"),
        "StopRequested": lambda data: _STOPS.get(data["reason"], "a stop was asked for"),
        "RemovalDeferred": "it was to be removed once its run had ended",
        "LeftOut": "`up` named other processes",
        "FilesChanged": lambda data: (
            f"{data['file']} and {counted(data['others'], 'other file')} had changed"
            if data["others"]
            else f"{data['file']} had changed"
        ),
        "SpawnBegun": "generation {generation} was to be spawned",
        "AdoptionBegun": "pid {foreigner[child][pid]} was to become generation {generation}",
        "PortAssigned": "it got port {port}",
        "SpawnFailed": "generation {generation} could not be started: {error}",
        "SpawnAbandoned": "generation {generation} was never started",
        "ProcessStarted": "generation {generation} started as pid {pid}",
        "ProcessReady": "it was ready",
        "ProcessUnhealthy": lambda data: f"it {AILMENTS[data['ailment']]}: {data['detail']}",
        "SignalRequested": "{signal} was asked for",
        "SignalPassed": "it was sent {signal}",
        "ProcessSeenAgain": "pid {pid} was found still running",
        "QuietRequested": "it was to take no new work",
        "QuietLifted": "it was to take work again",
        "ProcessQuieted": lambda data: _hook_ended({**data, "hook": "quiet"}),
        "ActivationRequested": "it was to be active",
        "DeactivationRequested": "it was to be inactive",
        "ActivationBegun": "generation {generation} was to get its activate hook",
        "ProcessActivated": "it was activated",
        "DeactivationBegun": "generation {generation} was to get its quiet hook",
        "DeactivationEnded": lambda data: _hook_ended({**data, "hook": "quiet"}),
        "StopBegun": "generation {generation} began to stop",
        "DependentsStopped": lambda data: (
            "it had no dependent left to wait for"
            if data.get("requests_left")
            else "it had no dependent or request left to wait for"
        ),
        "HookEnded": _hook_ended,
        "SignalSent": "it was sent {signal}",
        "DescendantsSignalled": lambda data: (
            f"{data['signal']} went on to {counted(len(data['pids']), 'descendant')}"
        ),
        "OutOfMemory": lambda data: f"it {problems.describe_kills(data['kills'], data['detail'])}",
        "StopTimedOut": "it did not stop in time",
        "ProcessExited": _exited,
        "GenerationEnded": _ended,
        "RestartScheduled": lambda data: f"a restart was due in {span(data['delay'])}",
        "RestartDeferred": "the restart was due, once what it comes after was ready",
        "GaveUp": lambda data: f"it was given up after {counted(data['short_runs'], 'short run')}",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "AwaitDependencies": lambda data: f"{', '.join(data['names'])} to be ready",
        "ClaimPort": "port {port}, which another process may have yet to let go of",
        "ChoosePort": "a free port",
        "Spawn": "the spawn of generation {generation[number]}",
        "TakeOver": "the adoption of pid {foreigner[child][pid]}",
        "FindChild": "word of whether generation {generation[number]} was spawned",
        "Watch": "the exit of pid {child[pid]}, whenever that comes",
        "Check": lambda data: (
            f"its {data['probe']['kind']} probe "
            f"to {'pass' if data['purpose'] == 'ready' else 'fail'}, "
            f"tried every {span(data['probe']['interval'])}"
        ),
        "WatchMemory": "its memory to pass {limit:,} bytes",
        "WatchFiles": "a change to its files, whenever that comes",
        "PassSignal": "{signal} to be passed on",
        "AwaitDependents": "its dependents to stop and its requests to end",
        "AwaitRequests": "its requests to end",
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

    def stage(self, state: Process) -> str:
        return phase(state)

    def is_bad_news(self, event: str, json: bytes | msgspec.Raw) -> bool:
        if event not in ("ProcessExited", "HookEnded", "DeactivationEnded"):
            return event == "OutOfMemory"
        data = msgspec.json.decode(json)
        return data.get("kind") in ("error", "signal", "unknown") or bool(data.get("failure"))

    def reactions(self) -> list[Reaction]:
        from durafold.supervisor.process.reactions import reactions

        return reactions()

    def summary(self, case: Case) -> str:
        state: Process = case.state
        if (kills := problems.untold_kills(state)) is None:
            return self._standing(case)
        who = "it" if kills.generation == state.generation else "the one before"
        return f"{self._standing(case)}; {who} {problems.describe_kills(kills.count, kills.detail)}"

    def _standing(self, case: Case) -> str:
        state: Process = case.state
        run, stage = state.run, case.stage
        if stage == "running" and run and run.child:
            now = f"is running as pid {run.child.pid}, generation {state.generation}"
            now += f", and is {how}" if (how := activation.of(state)) else ""
            before = f"; the one before {_misfortune(state)}" if has_failed(state) else ""
            if state.changed_file and not state.automatic:
                now += f", started since {state.changed_file} changed"
            then = "; it is removed once this run has ended" * state.removal_owed
            return f"{now}{hold_up(case)}{before}{then}"
        if stage == "starting" and family.is_waiting(state):
            awaited = self._unmet(case) or state.policy.after
            return f"waits for {', '.join(awaited)}, and then starts"
        if stage == "starting":
            unready = f": pid {run.child.pid} is not ready yet" if run and run.child else ""
            before = f"; the one before {_misfortune(state)}" if _had_a_cause(state) else ""
            return f"is starting{unready}{hold_up(case)}{before}"
        if stage == "stopping" and run and run.over and (run.child or state.spawn_error):
            return f"{_misfortune(state)}, and is stopping what it left behind{hold_up(case)}"
        if stage == "stopping":
            fault = f": it {_misfortune(state)}" if state.fault else ""
            return f"is stopping{fault}{hold_up(case)}"
        if state.policy.schedule and state.spec and stage in ("stopped", "exited", "failed"):
            has_run = state.last_exit or state.spawn_error
            before = f"; the last one {_misfortune(state)}" if has_run else ""
            return f"is a scheduled task, and has no run under way{before}"
        if stage == "stopped" and state.left_out:
            return "is stopped: `up` named other processes"
        if stage == "stopped" and _is_on_demand(state):
            return "is stopped: it has autostart = false"
        if stage == "stopped":
            reasons = {"stopped": "a stop was asked for", "down": "the supervisor went down"}
            return (
                f"is stopped: {reasons[state.wanted] if state.spec else 'it is no longer wanted'}"
            )
        count, restart = state.short_runs, state.policy.restart
        runs = f", the last of {count} short runs in a row" if count > 1 else ""
        if stage == "backoff":
            return f"is waiting to restart: it {_misfortune(state)}{runs}"
        if stage == "failed":
            return f"has failed, and is not restarted: it {_misfortune(state)}{runs}"
        return f'{_misfortune(state)}, and is not restarted, since restart = "{restart}"'

    def _unmet(self, case: Case) -> list[str]:
        return family.unmet(case.log.states(process), case.state.policy.after)

    def related(self, case: Case) -> Iterator[Subject]:
        from durafold.supervisor.containment.model import scope_of  # Slow to import.

        key, awaited = case.subject.key, {wait.effect for wait in case.awaiting}
        if "AwaitDependencies" in awaited:
            yield from (Subject(process.name, it) for it in self._unmet(case))
        if "AwaitDependents" in awaited:
            leaving = family.leaving_dependents(case.log.states(process), key)
            yield from (Subject(process.name, it) for it in leaving)
        yield from filter(case.log.is_held_up, [Subject("cleanup", scope_of(key))])

    def run(self, case: Case) -> Run | None:
        """Of a process that runs again after a failure, the generation that failed."""
        state: Process = case.state
        failed = case.trouble and case.trouble.event.data.get("generation")
        generation = failed if isinstance(failed, int) else state.generation
        is_over = state.run is None or state.run.over
        has_ended = generation == state.generation - (not is_over)
        last = exit_of(state.last_exit) if state.last_exit and has_ended else None
        return Run(case.subject.key, generation, exit=last) if generation else None

    def hints(self, case: Case) -> Iterator[str]:
        if case.state.left_out:
            yield f"`durafold start {case.subject.key}` or a plain `durafold up` starts it."
        elif case.stage == "stopped" and _is_on_demand(case.state):
            yield f"`durafold start {case.subject.key}` starts it."
        if case.stage == "failed" and not family.is_managed(case.subject.key):
            yield f"`durafold start {case.subject.key}` tries again."
        if family.release_of(case.subject.key) and (id := _failed_successor(case)):
            yield f"In the latest deploy it failed: see `durafold why release {id}`."
        if case.log.is_held_up(Subject("output", case.subject.key)):
            yield f"Its output is held up: see `durafold why output {case.subject.key}`."

    def examples(self, state: Process) -> list[Command]:
        child, number = v.Child("realm", 1, 1), state.generation
        policies = [state.policy] if state.spec else _example_policies()
        return [
            *(v.Declare("spec", policy, "realm") for policy in policies),
            v.Declare("spec", policies[0], "realm", chosen=False),
            v.Adopt("spec", policies[0], v.Foreigner(child, None, None, None)),
            v.Signal("SIGHUP"),
            # Removal first, or its state looks familiar and the survey never sends it a Forget.
            *(v.Stop(reason) for reason in ("removed", "stop", "down")),
            v.NotePort(number, 1),
            v.NoteStarted(number, child, 0.0, v.Watcher(1, 1)),
            v.NoteSeen(number, v.Watcher(2, 1)),
            *(v.NoteNotStarted(number, error) for error in (None, "error")),
            v.NoteUnhealthy(number, "not_live", ""),
            *(v.NoteDependentsGone(number, requests_left) for requests_left in (False, True)),
            *(v.NoteHookEnded(number, hook, None) for hook in ("quiet", "activate")),
            *(v.SetActive(on) for on in (True, False) if activation.has_hook(state.policy)),
            *(v.NoteSignalled(number, signal, 1) for signal in ("SIGTERM", "SIGKILL")),
            *(v.NoteExited(number, code, at=1.0) for code in (0, 1)),
            v.NoteCleared(number),
            v.NoteFilesChanged(number, "app.py", 0),
        ]


def has_failed(state: Process) -> bool:
    """Whether its last generation failed, and nobody has asked for another start since."""
    if state.wanted != "up" or (state.run and not state.run.over and not state.automatic):
        return False
    last = state.last_exit
    ended_badly = last and (last.cause or last.kind not in ("clean", "requested"))
    return bool(ended_badly or state.fault or state.spawn_error)


def _is_on_demand(state: Process) -> bool:
    is_by_hand = not (state.policy.autostart or state.policy.schedule)
    return state.spec is not None and state.wanted == "down" and is_by_hand


def _had_a_cause(state: Process) -> bool:
    return has_failed(state) and state.last_exit is not None and state.last_exit.cause is not None


def _failed_successor(case: Case) -> str | None:
    """The latest release, if this process's namesake there is what failed its deploy."""
    key = case.subject.key
    history: Iterable[Releases] = case.log.states(release).values()
    for latest in (it for releases in history for it in releases.releases[-1:]):
        culprit = latest.failure and latest.failure.process
        if culprit and culprit != key and family.plain(culprit) == family.plain(key):
            return latest.id
    return None


def _misfortune(state: Process) -> str:
    if state.fault:
        return problems.describe(state.fault.ailment, state.fault.detail)
    if state.spawn_error or not state.last_exit:
        return f"could not be started ({state.spawn_error})"
    if cause := state.last_exit.cause:
        return problems.describe(cause.reason, cause.detail)
    return exit_of(state.last_exit).text


def _example_policies() -> list[v.Policy]:
    probe, hooks = v.Probe("tcp", "", 1.0, 1.0), (v.Hook("quiet", "", None),)
    return [
        v.Policy("never", hooks=(*hooks, v.Hook("activate", "", None))),
        v.Policy("never", watch=("./src",), ports=v.Ports(1, 2)),
        v.Policy("on-failure", backoff=v.Backoff(attempts=2), ports=v.Ports(1, 1)),
        v.Policy("never", task=True, autostart=False, schedule=Timing("@daily", "UTC")),
        v.Policy(
            hooks=hooks, ready=probe, live=probe, memory=1, after=("other",), has_dependents=True
        ),
    ]
