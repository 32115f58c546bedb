"""Carries out `deploy` and `rollback`. The machine takes the steps, and this tells the client.

On a new host the services start as the first deploy's first step. If it fails they are stopped
again, so that the next try has their present config; those that were adopted, or that `up` had
started, are left alone. A request that is refused before it begins has not used up its id.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import trio

from durafold import Engine, Error, Reader, Record, Refused, Send
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.owner.model import KEEP_UP
from durafold.supervisor.process import declaring, roster, specs
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import activation, family, scaling
from durafold.supervisor.process.state import Process, stage
from durafold.supervisor.process.vocabulary import Declare, Start
from durafold.supervisor.proxy import model as proxies
from durafold.supervisor.release import model, plans, refusals, rules
from durafold.supervisor.release import status as release_status
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.handlers import exits_recorded
from durafold.supervisor.release.model import KEY, release
from durafold.supervisor.release.requests import DeployRequest, Request
from durafold.supervisor.waiting import next_event

T = TypeVar("T")

_LAST_WORDS_PATIENCE = 1.0
_CLEARING_PATIENCE = 30.0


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
        plan = request.plan if isinstance(request, DeployRequest) else None
        if not model.asked_by(self.state, request.id):
            async with self._queue:
                plan = await self._begin(request, cause) or plan
        refusals.require_repeat(request, _outcome(self.state, request))

        def is_over(state: v.Releases) -> bool:
            own = model.asked_by(state, request.id)
            return not own or own.phase != "starting"

        own = _outcome(await self._engine.wait(release, KEY, is_over), request)
        changed = own.means != "none"
        if changed and own.failure:
            raise await self._failed(own, own.failure)
        if changed:
            await self._await_singletons(own)
        else:  # It may repeat one whose command was killed.
            await self._engine.wait(release, KEY, model.is_steady)
        done: Status = {"changed": changed}
        if isinstance(request, DeployRequest):
            done |= {"awaiting_deploy": [], "awaiting_restart": []}
            if own.id == self.state.active and (plan := plan or await self._config_if_sound()):
                await self._start_held_back(plan, cause)
                if not changed:
                    done |= plans.unapplied(plan, self.state.get(own.id) or own, self._states)
        shown = self.state.get(own.id) or own
        return done | {"release": release_status.row(self.state, shown, self._states)}

    async def _begin(self, request: Request, cause: str) -> Plan | None:
        """Returns the config that it went by, if it needed one."""
        while True:
            await self._engine.wait(release, KEY, lambda state: not model.is_deploying(state))
            if model.asked_by(self.state, request.id):
                return None
            try:
                if not isinstance(request, DeployRequest):
                    await self._begin_rollback(request, cause)
                    return None
                plan = request.plan or await self._config()
                await self._begin_deploy(request, plan, cause)
                return plan
            except Refused as refusal:
                if refusal.code != "busy":  # An automatic rollback has come in between.
                    raise

    async def _config(self) -> Plan:
        if (file := self.state.config) is None:
            raise Refused(
                "bad_request",
                "there is nothing to deploy: the config of the last `up` had only services",
            )
        return await trio.to_thread.run_sync(_load, file)

    async def _config_if_sound(self) -> Plan | None:
        """A repeat gets its answer, whatever has become of the config."""
        with contextlib.suppress(Error):
            return await self._config()
        return None

    async def _begin_rollback(self, request: Request, cause: str) -> None:
        target = model.rollback_target(self.state, request.release)
        if target.id != self.state.active:
            refusals.require_runnable(target)
        sends = [KEEP_UP, Send(release, KEY, v.RollBack(request.id, target.id))]
        await self._commit(request, lambda reader: sends, cause)

    async def _begin_deploy(self, request: DeployRequest, plan: Plan, cause: str) -> None:
        path, revision = os.path.realpath(request.path), request.revision
        if not path.isprintable():
            raise Refused("bad_request", "deploy: that path leads to a folder without a plain name")
        refusals.require_folder(path)
        refusals.require_proxy(plan, self._engine.state(proxies.proxy, proxies.KEY))
        if self.state.active is None:
            plans.require_members(plan)
        id = request.release or plans.choose_id(self.state, plan, path, revision)
        with specs.until_committed():
            active = self.state.active
            members = () if id == active else plans.members(plan, id, path)
            services = plans.services(plan)
            stored = declaring.store(
                services if self.state.awaiting_first else _missing(self._states, services)
            )

            def deploy(reader: Reader) -> list[Send]:
                state, states = reader.state(release, KEY), reader.states(process)
                if state.active != active:
                    raise Refused("busy", "the active release is changing")
                # What is left of an earlier try at a first release has served nobody.
                missing = stored if state.awaiting_first else _missing(states, stored)
                declare = _declare_anew if state.awaiting_first else scaling.declare
                set_rules = v.SetRules(plans.rules(plan), plan.releases.file)
                is_news = set_rules != v.SetRules(state.rules, state.config)
                begin = v.Deploy(request.id, id, path, revision, members, tuple(missing))
                return [
                    KEEP_UP,
                    Send(release, KEY, begin),
                    *([Send(release, KEY, set_rules)] if is_news else []),
                    *declare(states, missing),
                ]

            await self._commit(request, deploy, cause)

    async def _commit(
        self, request: Request, sends: Callable[[Reader], list[Send]], cause: str
    ) -> None:
        """The engine remembers an id for far longer than the state has its outcome."""
        id = f"release:{request.id}"
        await self._engine.read_and_send(release, KEY, sends, command_id=id, cause=cause)

    async def _failed(self, own: v.Release, failure: v.Failure) -> Refused:
        """Once what it had displaced is back, and what ran only for it is gone."""
        engine = self._engine
        state = await engine.wait(release, KEY, lambda now: model.step(now) != "reactivating")
        for key in family.of_release(self._states, state.active) if state.active else ():
            await engine.wait(process, key, lambda now: not _is_in_a_hook(now))
        if state.awaiting_first:
            with trio.move_on_after(_CLEARING_PATIENCE):
                await engine.wait(release, KEY, _has_let_go)
                for key in family.of_release(self._states, None):
                    await engine.wait(process, key, lambda now: now.spec or not now.run)
        serving = f"{state.active} is still active" if state.active else "no release is active"
        return await self._refusal("deploy_failed", f"{own.id} failed, and {serving}", failure)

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


def _outcome(state: v.Releases, request: Request) -> v.Release:
    if own := model.asked_by(state, request.id):
        return own
    why = "that request was carried out long ago, and its outcome is no longer on record"
    raise Refused("outcome_forgotten", why)


def _load(file: str) -> Plan:
    from durafold.supervisor.config import loading  # Most owners never need it.

    return loading.load(file, os.getcwd(), strict="release").plan


def _is_in_a_hook(state: Process) -> bool:
    return stage(state) == "ready" and activation.of(state) in ("quieting", "activating")


def _has_let_go(state: v.Releases) -> bool:
    """Of the services that a first deploy started, unless the next one needs them."""
    return any(it.phase in ("starting", "active") for it in state.releases) or all(
        it.phase == "stopped" for it in state.releases
    )


def _concerns(watched: family.States) -> Callable[[Record], bool]:
    """Any process may be what holds up one that waits for others."""
    waits = any(state.start_owed for state in watched.values())
    return lambda record: waits or record.machine == release.name or record.key in watched


def _declare_anew(states: family.States, services: Mapping[str, Declare]) -> list[Send]:
    """Also starts those that have ended, as after a kill of everything."""
    sends = roster.apply(states, services)
    keys = (it.key for it in sends if isinstance(it.command, Declare) and it.key in states)
    ended = (key for key in keys if states[key].wanted == "up" and not family.is_met(states[key]))
    return sends + [Send(process, key, Start()) for key in ended if states[key].policy.autostart]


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
