"""Which processes `start`, `stop`, `restart` and `signal` mean, and what they send. It is pure."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from durafold import Refused, Send
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.rules.family import States
from durafold.supervisor.process.state import Process, Timing, is_at_rest
from durafold.supervisor.restart import model as restarts
from durafold.supervisor.schedule import model as schedules
from durafold.supervisor.schedule.model import schedule

Verb = Literal["start", "stop", "restart", "signal"]


class Choice(NamedTuple):
    keys: list[str]
    """Without those of `scheduled`."""
    scheduled: dict[str, Timing]
    """By name. Their runs are begun by their schedules, and may be in any release."""


def everything(states: States, active: str | None, verb: Verb) -> dict[str, list[str]]:
    """By name, what `--all` means. It sets no work going that `up` would not, and repeats none."""

    def is_meant(state: Process) -> bool:
        policy, has_succeeded = state.policy, state.policy.task and family.is_met(state)
        if policy.schedule:
            return verb in ("stop", "signal") or (verb == "start" and not state.removal_owed)
        match verb:
            case "start":
                was_started = state.wanted != "down" and not policy.task
                return (
                    (policy.autostart or was_started) and not has_succeeded and policy.scaled != 0
                )
            case "stop":
                return state.wanted != "down" and not has_succeeded
            case "restart":
                return state.wanted == "up" and not policy.task
            case "signal":
                return is_alive(state)

    return {
        name: meant
        for name, keys in family.replicas(states).items()
        if family.release_of(name) in (None, active)
        if (meant := [key for key in keys if is_meant(states[key])])
    }


def choose(states: States, active: str | None, meant: Mapping[str, list[str]]) -> Choice:
    """`meant` has the keys of each name. A release or a number in one means just that run."""
    keys: list[str] = []
    scheduled = {}
    for given, own in meant.items():
        first = states[own[0]]
        is_current = family.release_of(own[0]) in (None, active) and not first.removal_owed
        if first.policy.schedule and is_current and "#" not in given:
            scheduled[name_of(own[0])] = first.policy.schedule
        else:
            keys += own
    others = (key for key in dict.fromkeys(keys) if name_of(key) not in scheduled)
    return Choice(list(others), scheduled)


def name_of(key: str) -> str:
    """As in the config."""
    return family.split(family.plain(key))[0]


def of_tasks(states: States, names: Collection[str]) -> list[str]:
    """The keys of those scheduled tasks that are declared, in any release."""
    return [key for key, it in states.items() if it.spec and name_of(key) in names] if names else []


def is_alive(state: Process) -> bool:
    return state.run is not None and state.run.child is not None and not state.run.over


def stop(states: States, choice: Choice) -> list[Send]:
    pauses = (Send(schedule, name, schedules.Pause()) for name in choice.scheduled)
    return [*pauses, *_to_each([*choice.keys, *_runs(states, choice)], v.Stop())]


def start(states: States, choice: Choice, run_now: bool) -> list[Send]:
    return [*_to_each(_unscheduled(states, choice), v.Start()), *_resume(choice, run_now)]


def restart(states: States, choice: Choice) -> list[Send]:
    keys = _unscheduled(states, choice)
    rolls = rolling(states, keys)
    in_turn = {key for begin in rolls.values() for key in begin.keys}
    return [
        *_to_each((key for key in keys if key not in in_turn), v.Restart()),
        *(Send(restarts.restart, name, begin) for name, begin in rolls.items()),
        *_to_each(_runs(states, choice), v.Stop()),
        *_resume(choice, run_now=True),
    ]


def rolling(states: States, keys: Iterable[str]) -> dict[str, restarts.Begin]:
    """By name: the processes with several replicas to restart, and those that come after them."""
    groups, following = defaultdict(list), defaultdict(set)
    for key in keys:
        if states[key].wanted == "up" and not (states[key].policy.task or family.is_managed(key)):
            groups[family.split(key)[0]].append(key)
    for key, state in states.items():
        for name in state.policy.after if state.spec else ():
            following[name].add(family.split(key)[0])
    behind: dict[str, set[str]] = {name: set() for name, own in groups.items() if len(own) > 1}
    for name in (ahead := list(behind)):  # The list grows, by each name at most once.
        for other in _nearest(following, name, groups):
            if other not in behind:
                ahead.append(other)
            behind.setdefault(other, set()).add(name)
    return {
        name: restarts.Begin(tuple(groups[name]), tuple(sorted(earlier)))
        for name, earlier in behind.items()
    }


def _nearest(following: Mapping[str, set[str]], name: str, among: Collection[str]) -> set[str]:
    """Those that come after it, with none of the others in between."""
    seen, ahead = {name}, [name]
    while ahead:
        fresh = following.get(ahead.pop(), set()) - seen
        seen |= fresh
        ahead += (it for it in fresh if it not in among)
    return {it for it in seen if it in among and it != name}


def _unscheduled(states: States, choice: Choice) -> list[str]:
    for key in choice.keys:
        if states[key].policy.schedule:
            fix = f"its schedule begins its runs: name just {name_of(key)}"
            raise Refused("bad_request", f"{key} can only be stopped or signalled, since {fix}")
    return choice.keys


def _runs(states: States, choice: Choice) -> list[str]:
    return [key for key in of_tasks(states, choice.scheduled) if not is_at_rest(states[key])]


def _resume(choice: Choice, run_now: bool) -> list[Send]:
    sends = []
    for name, timing in choice.scheduled.items():
        sends.append(Send(schedule, name, schedules.Resume(timing, unpause=True)))
        sends += [Send(schedule, name, schedules.RunNow())] if run_now else []
    return sends


def _to_each(keys: Iterable[str], command: v.UserCommand) -> list[Send]:
    return [Send(process, key, command) for key in keys]
