"""Carries out `deploy` and `rollback`, and the releases' part of `up`, `down` and `scale`."""

import os
import time
from collections.abc import Mapping

import trio

from durafold import Engine, Refused, Send
from durafold.os.processes import identity
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.owner.model import KEEP_UP
from durafold.supervisor.process import declaring, roster
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.vocabulary import Declare, Process
from durafold.supervisor.release import failures, model, names, plans
from durafold.supervisor.release import status as release_status
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.handlers import any_change
from durafold.supervisor.release.model import KEY, release
from durafold.supervisor.release.requests import DeployRequest, Request
from durafold.supervisor.release.rules import steps

_LOOK_AGAIN = 0.1
_LAST_WORDS_PATIENCE = 1.0


class Deployer:
    def __init__(self, engine: Engine, listing: trio.Lock) -> None:
        """`listing` is held while specs are stored and processes are declared."""
        self._engine = engine
        self._listing = listing
        self._queue = trio.Lock()  # Only for fairness: the machine admits one deploy at a time.

    @property
    def state(self) -> v.Releases:
        return self._engine.state(release, KEY)

    @property
    def _states(self) -> Mapping[str, Process]:
        return self._engine.states(process)

    def apply(self, plan: Plan) -> list[Send]:
        """What `up` makes of the config's processes."""
        state, states = self.state, self._states
        commands = self._for_up(plan, state, states)
        renewed = any(isinstance(it, v.UseConfigFolder) for it in commands)
        # A name that moves to or from a release stays where it is until the next deploy.
        live = (it for it in state.releases if it.phase in ("starting", "active"))
        taken = set() if renewed else {member.name for it in live for member in it.members}
        services = plans.services(plan)
        held = declaring.held_back(services, states)
        left = {*taken, *held}
        declared = declaring.store({name: it for name, it in services.items() if name not in left})
        sends = roster.apply(
            states, declared, spare=held | (plan.services.keys() - services.keys())
        )
        if v.Resume() in commands and not (renewed or state.halted or model.is_deploying(state)):
            # After a reboot the processes come back by themselves, so a task that is to run again
            # must be owed from the first commit on. No other release can become active meanwhile.
            sends += steps.staff(state, states, identity.realm())
        return [*sends, *(Send(release, KEY, it) for it in commands)]

    def _for_up(self, plan: Plan, state: v.Releases, states: Mapping[str, Process]) -> list[v.Wish]:
        if not state.releases and not plans.has_members(plan):
            return []
        commands: list[v.Wish] = [v.SetRules(plans.rules(plan))]
        if self._takes_config_folder(plan, state, states):
            folder = plan.releases.folder
            members = plans.members(plan, v.INITIAL, folder)
            commands.append(v.UseConfigFolder(folder, members))
        if state.active and steps.needs_staff(state, states, identity.realm()):
            commands.append(v.Resume())
        return commands

    def _takes_config_folder(
        self, plan: Plan, state: v.Releases, states: Mapping[str, Process]
    ) -> bool:
        """Before the first deploy, `up` also applies changes if there is nothing to protect."""
        if model.is_deploying(state) or state.active not in (None, v.INITIAL):
            return False
        if state.active is None:
            return plans.has_members(plan)
        own = (it for it in plan.services.values() if it.policy.role != "service")
        if not state.halted and any(it.spec.has_broken_env_file for it in own):
            return False  # A release that runs is not traded for one that can't start.
        broken = any(map(_is_broken, family.of_release(states, v.INITIAL).values()))
        return state.halted or broken or state[v.INITIAL].path != plan.releases.folder

    async def settled(self) -> None:
        """Returns once the active release's processes are declared."""
        await self._engine.wait(release, KEY, model.is_steady)

    async def reach(self, request: names.Request) -> None:
        """Comes before a request that names a process, which a release may have yet to declare."""
        while names.must_wait(request, state := self.state, self._states):
            await self._engine.wait(release, KEY, lambda it: it != state)
        if why := names.why_out_of_reach(request, state, self._states):
            raise Refused("not_running", f"{request.name[:200]} {why}")

    def keys_of_up(self) -> list[str]:
        """The services' and the active release's: `up` does not wait for a drain or a deploy."""
        ours = (None, self.state.active)
        return [
            it for it in self._states if family.release_of(it) in ours and not family.is_managed(it)
        ]

    def awaiting_deploy(self, plan: Plan) -> list[str]:
        state = self.state
        return plans.changes(plan, state[state.active]) if state.active else []

    def halt(self) -> list[Send]:
        return [Send(release, KEY, v.Halt())]

    def scale(self, name: str, count: int) -> tuple[str, list[Send]]:
        """The name that is meant, and what scales it."""
        states, active = self._states, self.state.active
        name = roster.qualify(states, name, active)
        sends = roster.scale(states, name, count, identity.realm())
        if (id := family.release_of(name)) is None:
            return name, sends
        if id != active:
            raise Refused("bad_request", f"{name} can't be scaled: {id} is not the active release")
        return name, [*sends, Send(release, KEY, v.RequireActive(id))]

    def digests(self) -> set[str]:
        """A release on record keeps its specs, so that it can be rolled back to."""
        members = (member for it in self.state.releases for member in it.members)
        return {digest for it in members for digest in (it.spec, *roster.errands_of(it.policy))}

    async def until_pruned_or(self, event: trio.Event) -> None:
        """Returns when that is set, or when `digests` may have changed."""
        known = {it.id: it.members for it in self.state.releases}

        def has_changed(state: v.Releases) -> bool:
            return {it.id: it.members for it in state.releases} != known

        async def watch() -> None:
            await self._engine.wait(release, KEY, has_changed)
            event.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            await event.wait()
            nursery.cancel_scope.cancel()

    async def perform(self, request: Request, cause: str) -> Status:
        engine = self._engine
        if not model.asked_by(self.state, request.id):
            async with self._queue:
                await engine.wait(release, KEY, lambda state: not model.is_deploying(state))
                await self._begin(request, cause)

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
            await self.settled()
        assert state.active is not None
        shown = own or state[state.active]
        done: Status = {"changed": own is not None}
        if isinstance(request, DeployRequest):
            async with self._listing:  # Those that had a singleton's name were held back.
                if sends := scaling.declare(self._states, self._missing(request.plan)):
                    await engine.send_all([KEEP_UP, *sends], cause=cause)
            done["awaiting_deploy"] = [] if own else self.awaiting_deploy(request.plan)
        shown = self.state.get(shown.id) or shown
        return done | {"release": release_status.row(self.state, shown, self._states)}

    async def _begin(self, request: Request, cause: str) -> None:
        async with self._listing:
            if isinstance(request, DeployRequest):
                sends = self._deploy(request)
            else:
                target = model.rollback_target(self.state, request.release)
                _require_folder(target.path)
                if target.id != self.state.active:
                    _require_env_files(target)
                sends = [Send(release, KEY, v.RollBack(request.id, target.id))]
            await self._engine.send_all([KEEP_UP, *sends], cause=cause)

    def _deploy(self, request: DeployRequest) -> list[Send]:
        plan, path, revision = request.plan, request.path, request.revision
        _require_folder(path)
        if self.state.active is None and not plans.has_members(plan):
            raise Refused(
                "bad_request",
                "there is nothing to deploy, since every process is a service: in durafold.toml, "
                'give one a policy, such as "proxied"',
            )
        id = request.release or plans.choose_id(self.state, plan, path, revision)
        members = () if id == self.state.active else plans.members(plan, id, path)
        missing = self._missing(plan)
        deploy = v.Deploy(request.id, id, path, revision, members, tuple(missing))
        return [
            Send(release, KEY, v.SetRules(plans.rules(plan))),
            Send(release, KEY, deploy),
            *scaling.declare(self._states, missing),
        ]

    def _missing(self, plan: Plan) -> dict[str, Declare]:
        """The services that `up` has yet to start. A deploy changes and restarts none."""
        known = {
            family.split(family.plain(key))[0]
            for key, it in self._states.items()
            if not family.is_managed(key)
            if (it.policy.role == "service" and it.wanted != "down")
            or (it.policy.role == "singleton" and (it.spec or it.run))
        }
        services = plans.services(plan)
        return declaring.store({name: it for name, it in services.items() if name not in known})

    async def _await_singletons(self, own: v.Release) -> None:
        """Until the traffic has switched and they are ready, or another release has taken over."""
        engine = self._engine

        def is_due(state: v.Releases) -> bool:
            return state.active != own.id or (not state.switching and model.is_steady(state))

        await engine.wait(release, KEY, is_due)
        while self.state.active == own.id:
            states = self._states
            crew_now = family.of_release(states, own.id).items()
            lone = {
                key: it
                for key, it in crew_now
                if it.policy.role == "singleton" and it.wanted == "up"
            }
            for key, it in lone.items():
                if failure := steps.failure_of(states, key, it.policy.restart):
                    heading = f"{own.id} is active, but one of its singletons is not running"
                    raise await self._refusal("singleton_failed", heading, failure)
            if all(steps.is_proven(it, time.time()) for it in lone.values()):
                return
            with trio.move_on_after(_LOOK_AGAIN):
                await any_change(engine, lone)

    async def _refusal(self, code: str, heading: str, failure: v.Failure) -> Refused:
        if key := failure.process:
            with trio.move_on_after(_LAST_WORDS_PATIENCE):
                await self._engine.wait(
                    process, key, lambda it: not it.run or it.generation != failure.generation
                )
        return Refused(code, failures.explain(heading, failure))


def _is_broken(state: Process) -> bool:
    run = state.run
    settled = run and run.ready and time.time() - run.started_at >= state.policy.backoff.reset_after
    ended = phase(state) in ("exited", "failed") and not family.is_met(state)
    return state.wanted == "up" and (ended or (state.short_runs > 0 and not settled))


def _require_env_files(target: v.Release) -> None:
    """A singleton starts after the switch, when the one that worked has been stopped."""
    for member in target.members:
        if member.policy.role == "singleton" and (why := declaring.env_file_problem(member.spec)):
            raise Refused("start_failed", f"{member.name}: {why}. Nothing was rolled back")


def _require_folder(path: str) -> None:
    if not os.path.isdir(path):
        raise Refused("no_such_folder", f"there is no folder at {path}")
