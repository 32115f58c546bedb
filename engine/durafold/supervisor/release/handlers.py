"""The release machine's handlers. They wait, and send what crew.py says."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import trio

from durafold import Attempt, Engine, Handler, Retry, Send, replace
from durafold.kits.cleanup.model import cleanup
from durafold.os.processes import identity
from durafold.supervisor import layout
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.output import segments
from durafold.supervisor.output.model import output
from durafold.supervisor.process import forgetting
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.process.state import Process
from durafold.supervisor.proxy.program.routes import DEFAULT
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import KEY, pending, release
from durafold.supervisor.release.rules import steps

_RETRY = Retry(max_delay=2.0)
_LOOK_AGAIN = 0.1


class Traffic(Protocol):
    """What the handlers ask of the proxy. Each returns at once if there is none."""

    async def in_force(self, name: str) -> None: ...
    async def drained(self, group: str) -> None: ...
    async def cut(self, group: str) -> None: ...


def handlers(traffic: Traffic, probe_errors: dict[str, str | None]) -> list[Handler]:
    realm = identity.realm()

    async def await_stage(effect: v.AwaitStage, attempt: Attempt, engine: Engine) -> list[Send]:
        while True:
            state, states = engine.state(release, KEY), engine.states(process)
            if v.AwaitStage(effect.release, effect.stage) not in pending(state):
                await trio.sleep_forever()  # It is being cancelled.
            verdict = steps.advance(state, states, realm, time.time())
            if isinstance(verdict, v.Failure):
                probe = verdict.probe or probe_errors.get(verdict.process or "")
                return [steps.note(v.NoteFailure(effect.release, replace(verdict, probe=probe)))]
            if verdict:
                return verdict
            with trio.move_on_after(_LOOK_AGAIN):
                await any_change(engine, family.of_release(states, effect.release))

    async def switch(effect: v.Switch, attempt: Attempt) -> v.NoteSwitched:
        await traffic.in_force(DEFAULT)
        return v.NoteSwitched(effect.release)

    async def staff(effect: v.Staff, attempt: Attempt, engine: Engine) -> list[Send]:
        sends = steps.staff(engine.state(release, KEY), engine.states(process), realm)
        return [steps.note(v.NoteStaffed(effect.release)), *sends]

    async def await_singletons(
        effect: v.AwaitSingletons, attempt: Attempt, engine: Engine
    ) -> v.NoteSingletonsGone:
        active = engine.state(release, KEY)[effect.release]
        await _gone(engine, lambda states: steps.rivals(active, states))
        states = engine.states(process)
        former = (key for key in states if family.release_of(key) != effect.release)
        await _closed(engine, [key for key in former if states[key].policy.role == "singleton"])
        return v.NoteSingletonsGone(effect.release)

    async def quieten(effect: v.Quieten, attempt: Attempt, engine: Engine) -> list[Send]:
        sends = steps.quieten(engine.states(process), effect.release)
        return [steps.note(v.NoteQuieted(effect.release)), *sends]

    async def await_drained(effect: v.AwaitDrained, attempt: Attempt) -> v.NoteDrained:
        await traffic.drained(effect.release)
        return v.NoteDrained(effect.release)

    async def dismiss(effect: v.Dismiss, attempt: Attempt, engine: Engine) -> list[Send]:
        await traffic.cut(effect.release)
        sends = steps.dismiss(engine.states(process), effect.release)
        return [steps.note(v.NoteDismissed(effect.release)), *sends]

    async def await_clients(effect: v.AwaitClients, attempt: Attempt, engine: Engine) -> list[Send]:
        await _gone(engine, lambda states: steps.clients(states, effect.release))
        sends = steps.close(engine.states(process), effect.release)
        return [steps.note(v.NoteClientsGone(effect.release)), *sends]

    async def await_stopped(
        effect: v.AwaitStopped, attempt: Attempt, engine: Engine
    ) -> v.NoteStopped:
        await _gone(engine, lambda states: family.of_release(states, effect.release))
        await _closed(engine, _keys_of(effect.release, engine.states(process)))
        return v.NoteStopped(effect.release)

    async def discard(effect: v.Discard, attempt: Attempt, engine: Engine) -> v.NoteDiscarded:
        keys = _keys_of(effect.release, {*segments.listing(layout.OUTPUT), *engine.states(process)})
        for key in sorted(keys):
            await engine.wait(output, key, lambda state: not state.sessions)
            await forgetting.delete_output(key)
            probe_errors.pop(key, None)
        if sends := [send for key in sorted(keys) for send in forgetting.forget(engine, key)]:
            await engine.send_all(sends, cause=f"effect:{attempt.idempotency_key}")
        return v.NoteDiscarded(effect.release)

    arriving = (await_stage, switch, staff, await_singletons)
    leaving = (quieten, await_drained, dismiss, await_clients, await_stopped, discard)
    return [Handler(it, retry=_RETRY, concurrency=None) for it in (*arriving, *leaving)]


async def any_change(engine: Engine, seen: Mapping[str, Process]) -> None:
    async def watch(key: str) -> None:
        await engine.wait(process, key, lambda state: state != seen[key])
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for key in seen:
            nursery.start_soon(watch, key)
        await trio.sleep_forever()


def _keys_of(id: str, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if family.release_of(key) == id]


async def _gone(engine: Engine, present: Callable[[family.States], Iterable[str]]) -> None:
    """From one snapshot: a second look might see the end already, and wait for more."""
    while keys := list(present(states := engine.states(process))):
        await any_change(engine, {key: states[key] for key in keys})


async def _closed(engine: Engine, keys: list[str]) -> None:
    """Something may be alive in a cgroup that has failed to close."""
    for key in keys:
        if engine.state(cleanup, scope_of(key)).leftovers:
            await engine.wait(cleanup, scope_of(key), lambda scope: not scope.leftovers)
