"""Carries out `deploy` and `rollback`, and the releases' part of `up`, `down` and `scale`."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import trio

from durafold import Engine, Reader, Record, Refused, Send, replace
from durafold.os.processes import identity
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.control.requests import ProcessRequest
from durafold.supervisor.owner.model import KEEP_UP
from durafold.supervisor.process import declaring, roster, specs
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.vocabulary import Process
from durafold.supervisor.release import choosing, model, plans, refusals, rules
from durafold.supervisor.release import status as release_status
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.handlers import exits_recorded
from durafold.supervisor.release.model import KEY, release
from durafold.supervisor.release.requests import DeployRequest, Request
from durafold.supervisor.waiting import next_event

T = TypeVar("T")

HALT = Send(release, KEY, v.Halt())

_LAST_WORDS_PATIENCE = 1.0


def prepare_up(
    engine: Engine, plan: Plan, names: Sequence[str] = ()
) -> Callable[[Reader], list[Send]]:
    """Stores the specs. The function gives what `up` makes of the config's processes.

    With `names`, it starts only those and what they come after.
    """
    choosing.require_known(plan, names)
    realm, now, folder = identity.realm(), time.time(), plan.releases.folder
    services = plans.services(plan)
    stored = declaring.store(services)
    renewal = None
    if _takes_config_folder(plan, engine.state(release, KEY), engine.states(process), now):
        renewal = v.UseConfigFolder(folder, plans.members(plan, v.INITIAL, folder))

    def declare(reader: Reader) -> list[Send]:
        state, states = reader.state(release, KEY), reader.states(process)
        commands: list[v.UserCommand] = []
        if state.releases or plans.has_members(plan):
            commands.append(v.SetRules(plans.rules(plan)))
        if renewal and _takes_config_folder(plan, state, states, now):
            commands.append(renewal)
        renewed = renewal in commands
        serving = state.get(state.active)
        if renewal and renewed:
            serving = v.Release(v.INITIAL, folder, None, renewal.members, "active", "", now)
        only = choosing.needed(plan, names, state, serving, states)
        if serving and only != state.only:
            commands.append(v.Choose(only))
            state = replace(state, only=only)
        if state.active and rules.needs_staff(state, states, realm):
            commands.append(v.Resume())
        # A name that moves to or from a release stays where it is until the next deploy.
        live = (known for known in state.releases if known.phase in ("starting", "active"))
        taken = set() if renewed else {member.name for known in live for member in known.members}
        held = declaring.held_back(services, states, realm)
        declared = {
            name: replace(stored[name], chosen=rules.chosen(only, name))
            for name in stored
            if name not in taken and name not in held
        }
        sends = roster.apply(
            states, declared, spare=held | (plan.services.keys() - services.keys())
        )
        if v.Resume() in commands and not (renewed or state.halted or model.is_deploying(state)):
            # After a reboot the processes come back by themselves, so a task that is to run again
            # must be owed from the first commit on. No other release can become active meanwhile.
            sends += rules.staff(state, states, realm)
        return [*sends, *(Send(release, KEY, command) for command in commands)]

    return declare


def _takes_config_folder(plan: Plan, state: v.Releases, states: family.States, now: float) -> bool:
    """Before the first deploy, `up` also applies changes if there is nothing to protect."""
    if model.is_deploying(state) or state.active not in (None, v.INITIAL):
        return False
    if state.active is None:
        return plans.has_members(plan)
    members = (service for service in plan.services.values() if service.policy.role != "service")
    if not state.halted and any(member.spec.has_broken_env_file for member in members):
        return False  # A release that runs is not traded for one that can't start.
    broken = any(_is_broken(own, now) for own in family.of_release(states, v.INITIAL).values())
    return state.halted or broken or state[v.INITIAL].path != plan.releases.folder


async def settled(engine: Engine) -> None:
    """Returns once the active release's processes are declared."""
    await engine.wait(release, KEY, model.is_steady)


async def reach(engine: Engine, request: ProcessRequest) -> None:
    """Comes before a request that names a process, which a release may have yet to declare."""
    while refusals.must_wait(request, state := engine.state(release, KEY), engine.states(process)):
        await engine.wait(release, KEY, lambda now: now != state)
    if why := refusals.why_out_of_reach(request, state, engine.states(process)):
        raise Refused("not_running", f"{request.name[:200]} {why}")


def keys_of_up(engine: Engine) -> list[str]:
    """The services' and the active release's: `up` does not wait for a drain or a deploy."""
    ours, keys = (None, engine.state(release, KEY).active), engine.states(process)
    return [key for key in keys if family.release_of(key) in ours and not family.is_managed(key)]


def awaiting_deploy(engine: Engine, plan: Plan) -> list[str]:
    state = engine.state(release, KEY)
    return plans.changes(plan, state[state.active]) if state.active else []


def scale(reader: Reader, name: str, count: int, realm: str) -> tuple[str, list[Send]]:
    """The name that is meant, and what scales it."""
    states, active = reader.states(process), reader.state(release, KEY).active
    name = roster.qualify(states, name, active)
    sends = roster.scale(states, name, count, realm)
    if (id := family.release_of(name)) is None:
        return name, sends
    if id != active:
        raise Refused("bad_request", f"{name} can't be scaled: {id} is not the active release")
    return name, [*sends, Send(release, KEY, v.RequireActive(id))]


def digests_of(state: v.Releases) -> set[str | None]:
    """A release on record keeps its specs, so that it can be rolled back to."""
    members = [member for known in state.releases for member in known.members]
    errands = (digest for member in members for digest in roster.errands_of(member.policy))
    return {*(member.spec for member in members), *errands}


class Deployer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._queue = trio.Lock()  # Only for fairness: the machine admits one deploy at a time.

    @property
    def state(self) -> v.Releases:
        return self._engine.state(release, KEY)

    @property
    def _states(self) -> Mapping[str, Process]:
        return self._engine.states(process)

    async def perform(self, request: Request, cause: str) -> Status:
        engine = self._engine
        if not model.asked_by(self.state, request.id):
            async with self._queue:
                await engine.wait(release, KEY, lambda state: not model.is_deploying(state))
                if isinstance(request, DeployRequest):
                    await self._begin_deploy(request, cause)
                else:
                    await self._begin_rollback(request, cause)

        def is_over(state: v.Releases) -> bool:
            own = model.asked_by(state, request.id)
            return not own or own.phase != "starting"

        state = await engine.wait(release, KEY, is_over)
        own = model.asked_by(state, request.id)
        if own and own.failure:
            serving = f"{state.active} is still active" if state.active else "no release is active"
            raise await self._refusal(
                "deploy_failed", f"{own.id} failed, and {serving}", own.failure
            )
        if own:
            await self._await_singletons(own)
        else:  # It may repeat one whose command was killed.
            await settled(engine)
        assert state.active is not None
        shown = own or state[state.active]
        done: Status = {"changed": own is not None}
        if isinstance(request, DeployRequest):
            await self._start_held_back(request.plan, cause)
            done["awaiting_deploy"] = [] if own else awaiting_deploy(engine, request.plan)
        shown = self.state.get(shown.id) or shown
        return done | {"release": release_status.row(self.state, shown, self._states)}

    async def _begin_rollback(self, request: Request, cause: str) -> None:
        target = model.rollback_target(self.state, request.release)
        _require_folder(target.path)
        if target.id != self.state.active:
            _require_env_files(target)
        roll_back = Send(release, KEY, v.RollBack(request.id, target.id))
        await self._engine.send_all([KEEP_UP, roll_back], cause=cause)

    async def _begin_deploy(self, request: DeployRequest, cause: str) -> None:
        plan, path, revision = request.plan, request.path, request.revision
        _require_folder(path)
        if self.state.active is None and not plans.has_members(plan):
            raise Refused(
                "bad_request",
                "there is nothing to deploy, since every process is a service: in durafold.toml, "
                'give one a policy, such as "proxied"',
            )
        id = request.release or plans.choose_id(self.state, plan, path, revision)
        with specs.until_committed():
            members = () if id == self.state.active else plans.members(plan, id, path)
            stored = declaring.store(_missing(self._states, plans.services(plan)))

            def deploy(reader: Reader) -> list[Send]:
                states = reader.states(process)
                missing = _missing(states, stored)
                begin = v.Deploy(request.id, id, path, revision, members, tuple(missing))
                return [
                    KEEP_UP,
                    Send(release, KEY, v.SetRules(plans.rules(plan))),
                    Send(release, KEY, begin),
                    *scaling.declare(states, missing),
                ]

            await self._engine.read_and_send(release, KEY, deploy, cause=cause)

    async def _start_held_back(self, plan: Plan, cause: str) -> None:
        """The services that had a singleton's name when the deploy began."""

        def declare(reader: Reader) -> list[Send] | None:
            states = reader.states(process)
            sends = scaling.declare(states, _missing(states, stored))
            return [KEEP_UP, *sends] if sends else None

        with specs.until_committed():
            if stored := declaring.store(_missing(self._states, plans.services(plan))):
                await self._engine.read_and_send(release, KEY, declare, cause=cause)

    async def _await_singletons(self, own: v.Release) -> None:
        """Until the traffic has switched and they are ready, or another release has taken over."""
        engine = self._engine

        def is_due(state: v.Releases) -> bool:
            return state.active != own.id or (not state.switching and model.is_steady(state))

        await engine.wait(release, KEY, is_due)
        while True:
            seq, states, now = engine.seq, self._states, time.time()
            if self.state.active != own.id:
                return
            singletons = {
                key: state
                for key, state in family.of_release(states, own.id).items()
                if state.policy.role == "singleton" and state.wanted == "up"
            }
            for key, state in singletons.items():
                if failure := rules.failure_of(states, key, state.policy.restart):
                    heading = f"{own.id} is active, but one of its singletons is not running"
                    raise await self._refusal("singleton_failed", heading, failure)
            unproven = [state for state in singletons.values() if not rules.is_proven(state, now)]
            if not unproven:
                if await exits_recorded(engine, singletons):
                    return
                continue
            on_probation = [state.run for state in unproven if family.is_met(state)]
            ends = [run.started_at + model.PROBATION for run in on_probation if run]
            with trio.move_on_after(max(min(ends, default=math.inf) - now, 0)):
                await next_event(engine, seq, [process, release], _concerns(singletons))

    async def _refusal(self, code: str, heading: str, failure: v.Failure) -> Refused:
        if key := failure.process:
            with trio.move_on_after(_LAST_WORDS_PATIENCE):
                await self._engine.wait(
                    process, key, lambda now: not now.run or now.generation != failure.generation
                )
        return Refused(code, refusals.explain(heading, failure))


def _concerns(watched: family.States) -> Callable[[Record], bool]:
    """Any process may be what holds up one that waits for others."""
    waits = any(state.start_owed for state in watched.values())
    return lambda record: waits or record.machine == release.name or record.key in watched


def _missing(states: family.States, services: Mapping[str, T]) -> dict[str, T]:
    """The services that `up` has yet to start. A deploy changes and restarts none."""
    known = {
        rules.name_of(key)
        for key, state in states.items()
        if not family.is_managed(key)
        if (state.policy.role == "service" and state.wanted != "down")
        or (state.policy.role == "singleton" and (state.spec or state.run))
    }
    return {name: service for name, service in services.items() if name not in known}


def _is_broken(state: Process, now: float) -> bool:
    run = state.run
    lasted = run and run.ready and now - run.started_at >= state.policy.backoff.reset_after
    ended = phase(state) in ("exited", "failed") and not family.is_met(state)
    if state.policy.schedule:
        return False  # Its next slot tries again.
    return state.wanted == "up" and (ended or (state.short_runs > 0 and not lasted))


def _require_env_files(target: v.Release) -> None:
    """A singleton starts after the switch, when the one that worked has been stopped."""
    for member in target.members:
        if member.policy.role == "singleton" and (why := declaring.env_file_problem(member.spec)):
            raise Refused("start_failed", f"{member.name}: {why}. Nothing was rolled back")


def _require_folder(path: str) -> None:
    if not os.path.isdir(path):
        raise Refused("no_such_folder", f"there is no folder at {path}")
