"""What an instance waits for in other machines: its two processes, and their cgroups."""

from collections.abc import Mapping

from durafold import Reaction, Reader, Retry, Send
from durafold.kits.cleanup.model import Scope, cleanup
from durafold.supervisor.containment.model import scope_of, why_stuck
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import APP_PREFIX, LITESTREAM_PREFIX, Failure, Wait
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process.model import process
from durafold.supervisor.process.state import Process
from durafold.supervisor.process.vocabulary import Stop


def await_app(effect: v.AwaitApp, reader: Reader) -> v.StepReport | None:
    cycle, key = effect.stint, APP_PREFIX + reader.key
    app = reader.state(process, key)
    assert cycle.wait is not None
    if cycle.wait.realm and cycle.wait.realm != reader.state(owner, KEY).realm:
        return v.NoteRebooted(cycle.id)
    if not is_ready_or_ended(app):
        return None
    if app.run:
        return v.NoteAwake(cycle.id, cycle.wait.socket)
    ended = Failure("not_ready", f"the app {how_it_ended(app)}: see `durafold logs {key}`")
    return v.NoteFailed(cycle.id, cycle.step, spawn_failure(app, "the app") or ended)


def watch_app(effect: v.WatchApp, reader: Reader) -> v.NoteAppEnded | None:
    app = reader.state(process, APP_PREFIX + reader.key)
    if app.run and app.run.ready:
        return None
    return v.NoteAppEnded(effect.stint.id, f"the app {how_it_ended(app)}")


def stop_app(effect: v.StopApp, reader: Reader) -> v.NoteDone | list[Send] | None:
    """Tells the app to stop, and waits for its cgroup too: a descendant may still be writing."""
    cycle, host = effect.stint, reader.key

    def stop(prefix: str, wait: Wait) -> list[Send]:
        return [
            Send(process, prefix + host, Stop("removed")),
            Send(instance, host, v.NoteWaiting(cycle.id, cycle.step, wait)),
        ]

    if cycle.wait is None:
        return stop(APP_PREFIX, Wait("stopped"))
    key = APP_PREFIX + host
    if has_ended(reader.state(process, key)) and not reader.state(cleanup, scope_of(key)).leftovers:
        return v.NoteDone(cycle.id, cycle.step)
    # `down` does not wait for such a cgroup, and must not leave Litestream running.
    gives_up = _is_stuck(reader, host) and reader.state(instance, host).suspended
    if gives_up and cycle.wait.until == "stopped":
        return stop(LITESTREAM_PREFIX, Wait("closed"))
    return None


REACTIONS = tuple(
    Reaction(function, retry=Retry(max_delay=5.0)) for function in (await_app, watch_app, stop_app)
)


def is_ready_or_ended(state: Process) -> bool:
    return state.run.ready if state.run else not state.start_owed


def has_ended(state: Process) -> bool:
    return not (state.run or state.start_owed)


def spawn_failure(state: Process, who: str) -> Failure | None:
    if state.spawn_error and state.run is None:
        code = state.spawn_code or "start_failed"
        return Failure(code, f"{who} did not start: {state.spawn_error}")
    return None


def how_it_ended(state: Process) -> str:
    if state.fault:
        ailment = {"not_ready": "did not get ready", "not_live": "stopped answering"}
        return f"{ailment.get(state.fault.ailment, 'outgrew its limit')}: {state.fault.detail}"
    exit = state.last_exit if state.run is None or state.run.over else None
    how = exit and (exit.signal or (exit.code is not None and f"exit code {exit.code}"))
    return f"ended with {how}" if how else "ended"


def stuck(host: str, scopes: Mapping[str, Scope]) -> Failure | None:
    """A cgroup that has failed to close holds up every step: something in it may be writing."""
    for key in (APP_PREFIX + host, LITESTREAM_PREFIX + host):
        scope = scopes.get(scope_of(key))
        if scope and (why := why_stuck(scope)):
            return Failure("cleanup_pending", f"{key}: {why}")
    return None


def _is_stuck(reader: Reader, host: str) -> bool:
    names = (scope_of(prefix + host) for prefix in (APP_PREFIX, LITESTREAM_PREFIX))
    return stuck(host, {name: reader.state(cleanup, name) for name in names}) is not None


def is_parked(reader: Reader, host: str) -> bool:
    """Whether `down` may go on without this instance.

    One whose cgroup does not close counts once both of its processes have been told to stop. `down`
    reports it, and the next `up` finishes the park.
    """
    if reader.state(instance, host).stint is None:
        return True
    keys = APP_PREFIX + host, LITESTREAM_PREFIX + host
    return _is_stuck(reader, host) and not any(reader.state(process, key).spec for key in keys)


def first_unparked(reader: Reader) -> str | None:
    """The host of an instance that `down` has to wait for, or None."""
    awake = (host for host, state in reader.states(instance).items() if state.stint)
    return next((host for host in awake if not is_parked(reader, host)), None)
