"""Gives the replicas their turns, and judges how each has come up."""

from collections.abc import Callable

from durafold import Reaction, Reader, Retry, Send
from durafold.supervisor.owner import model as owners
from durafold.supervisor.process import problems
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.supervisor.process.reactions import replicas
from durafold.supervisor.process.rules import activation, family
from durafold.supervisor.process.state import Process, is_at_rest, phase
from durafold.supervisor.release import model as releases
from durafold.supervisor.restart import model as m
from durafold.supervisor.restart.model import Failure, Roll, Turn, restart


def reactions(is_present: Callable[[owners.Owner], bool] = lambda state: True) -> list[Reaction]:
    """`is_present` says whether the log's owner is the one that runs them.

    Until it has seen a child again, the log vouches for one that may have ended.
    """

    def judge(step: int, reader: Reader, move_on: "_Step") -> list[Send] | None:
        supervisor, state = (
            reader.state(owners.owner, owners.KEY),
            reader.state(restart, reader.key),
        )
        if why := _why_to_cancel(reader, supervisor):
            return _end(reader, step, "cancelled", Failure("start_failed", why))
        if not (is_present(supervisor) and supervisor.linked):
            return None
        for turn in (*state.watched, *state.turns):
            if failure := _failure(turn, reader.state(process, turn.key), turn in state.turns):
                return _end(reader, step, "failed", failure)
        return move_on(state, reader, supervisor.epoch)

    def take_turn(effect: m.TakeTurn, reader: Reader) -> list[Send] | None:
        return judge(effect.step, reader, _take_turn)

    def await_turn(effect: m.AwaitTurn, reader: Reader) -> list[Send] | None:
        return judge(effect.step, reader, _await_turn)

    return [Reaction(it, retry=Retry(max_delay=2.0)) for it in (take_turn, await_turn)]


_Step = Callable[[Roll, Reader, int], list[Send] | None]


def _why_to_cancel(reader: Reader, supervisor: owners.Owner) -> str | None:
    if supervisor.phase != "up":
        return "the supervisor was told to go down"
    if id := family.release_of(reader.key):
        known = reader.state(releases.release, releases.KEY).get(id)
        if known is None or known.phase not in ("starting", "active"):
            return f"the release {id} was replaced"
    return None


def _take_turn(state: Roll, reader: Reader, epoch: int) -> list[Send] | None:
    for name in state.behind:
        if m.is_rolling(earlier := reader.state(restart, name)):
            return None
        if earlier.failure:
            what = f"it comes after {family.plain(name)}, whose restart did not go through"
            return _end(reader, state.step, "failed", Failure("start_deferred", what))
    # One that was stopped meanwhile stays so.
    states = {key: reader.state(process, key) for key in state.left}
    left = {key: it for key, it in states.items() if it.spec and it.wanted == "up"}
    if not left:
        return _end(reader, state.step, "done")
    if any(it.run and it.run.ready and not family.is_met(it, epoch) for it in left.values()):
        return None
    for name in next(iter(left.values())).policy.after:
        for other in replicas(reader, name):
            if not family.is_met(other, epoch):
                return _await_dependency(state, reader, name, other)
    keys = [key for key, it in left.items() if not family.is_met(it)] or [next(iter(left))]
    turns = tuple(Turn(key, left[key].generation + 1) for key in keys)
    restarts = (Send(process, key, p.Restart()) for key in keys)
    return [Send(restart, reader.key, m.NoteTurn(state.step, turns)), *restarts]


def _await_dependency(state: Roll, reader: Reader, name: str, other: Process) -> list[Send] | None:
    """A replica that works is not stopped while it could not start again."""
    shown = name
    if family.is_waiting(other):
        states = reader.states(process)
        keys = (key for key, it in states.items() if family.split(key)[0] == name)
        found = next(filter(None, (family.obstacle(states, key) for key in keys)), None)
        shown, other = (found, states[found]) if found else (name, other)
    if not is_at_rest(other) and phase(other) != "backoff":
        return None
    what = f"it comes after {family.plain(shown)}, which is {phase(other)}"
    return _end(reader, state.step, "failed", Failure("start_deferred", what))


def _await_turn(state: Roll, reader: Reader, epoch: int) -> list[Send] | None:
    states = {turn: reader.state(process, turn.key) for turn in state.turns}
    for turn, it in states.items():
        if it.spec is None:
            continue  # `scale` or the config has removed it.
        if it.wanted != "up":
            what = f"{family.plain(turn.key)} was told to stop while it was starting"
            return _end(reader, state.step, "cancelled", Failure("start_failed", what))
        if family.is_waiting(it):
            for name in it.policy.after:
                for other in replicas(reader, name):
                    if not family.is_met(other):
                        return _await_dependency(state, reader, name, other)
        if it.generation < turn.generation or not family.is_met(it, epoch):
            return None
        if it.run and activation.is_owed(it):
            return None
    has_probe = all(it.policy.ready for it in states.values())
    return [Send(restart, reader.key, m.NoteReady(state.step, has_probe))]


def _failure(turn: Turn, state: Process, is_starting: bool) -> Failure | None:
    """Why the generation of that turn is of no use, if that is known by now."""
    run, exit, name = state.run, state.last_exit, family.plain(turn.key)
    if state.wanted != "up" or state.generation < turn.generation:
        return None
    is_replaced = state.generation > turn.generation or state.start_owed
    if is_replaced and not state.automatic:
        return None  # Somebody has asked for another.
    if state.spawn_error:
        what = f"{name} did not start: {state.spawn_error}"
        return Failure(state.spawn_code or "start_failed", what, Turn(turn.key, state.generation))
    if state.fault:
        what = problems.describe(state.fault.ailment, state.fault.detail)
        return Failure("not_ready", f"{name} {what}", turn)
    if exit is None or (run and not run.over and not is_replaced):
        return None
    if exit.kind == "clean" and (not is_starting or family.is_met(state)):
        return None
    if exit.cause:
        what = problems.describe(exit.cause.reason, exit.cause.detail)
    else:
        what = problems.ending(exit.code, exit.signal, exit.kind)
    return Failure("not_ready", f"{name} {what}", turn)


def _end(
    reader: Reader, step: int, outcome: m.Outcome, failure: Failure | None = None
) -> list[Send]:
    return [Send(restart, reader.key, m.NoteEnd(step, outcome, failure))]
