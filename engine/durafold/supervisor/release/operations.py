"""The releases' part of `up`, `down` and `scale`.

`up` leaves a release's processes to the next deploy. The exception is `initial`, which it also
changes after `down`, or while one of its processes has failed or is in a crash loop.

From the switch until the old singleton has stopped, the new one is shown as `starting`, and
requests about it wait for its turn. A signal is refused, and the old one can be signalled as
NAME:ID.
"""

import time
from collections.abc import Callable, Sequence

from durafold import Engine, Reader, Refused, Send, replace
from durafold.os.processes import identity
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.control.requests import AdoptRequest, ProcessRequest
from durafold.supervisor.process import declaring, roster
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import family, scaling
from durafold.supervisor.process.vocabulary import Process
from durafold.supervisor.release import choosing, handover, model, plans, refusals, rules
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import KEY, release

HALT = Send(release, KEY, v.Halt())


def prepare_up(
    engine: Engine, plan: Plan, names: Sequence[str] = (), for_deploy: bool = False
) -> Callable[[Reader], list[Send]]:
    """Stores the specs. The function gives what `up` makes of the config's processes.

    With `names`, it starts only those and what they come after. `for_deploy` is for the `up` of a
    deploy that found no supervisor or no release: it starts nothing that has not run here before.
    """
    choosing.require_known(plan, names)
    realm, now, folder = identity.realm(), time.time(), plan.releases.folder
    services = plans.services(plan)
    stored = declaring.store(services)
    renewal = None
    if not for_deploy and _takes_config_folder(
        plan, engine.state(release, KEY), engine.states(process), now
    ):
        renewal = v.UseConfigFolder(folder, plans.members(plan, v.INITIAL, folder))

    def declare(reader: Reader) -> list[Send]:
        state, states = reader.state(release, KEY), reader.states(process)
        commands: list[v.UserCommand] = []
        if state.releases or plans.has_members(plan):
            commands.append(v.SetRules(plans.rules(plan), plan.releases.file))
        waits = _awaits_first_release(plan, state, states, for_deploy)
        if waits != state.awaiting_first:
            commands.append(v.AwaitFirstRelease(waits))
        if waits:
            named = choosing.needed(plan, names, state, None, states)
            sends = scaling.declare(
                states, {it: replace(stored[it], chosen=True) for it in named if it in stored}
            )
            return [*sends, *(Send(release, KEY, command) for command in commands)]
        if for_deploy and state.active is None:  # Services run already, and a deploy changes none.
            return [Send(release, KEY, command) for command in commands]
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


def _awaits_first_release(
    plan: Plan, state: v.Releases, states: family.States, for_deploy: bool
) -> bool:
    if state.active or not (plans.has_members(plan) or state.rollout):
        return False
    services = family.of_release(states, None).values()
    return state.awaiting_first or (for_deploy and all(it.wanted == "down" for it in services))


def _takes_config_folder(plan: Plan, state: v.Releases, states: family.States, now: float) -> bool:
    """Before the first deploy, `up` also applies changes if there is nothing to protect."""
    if model.is_deploying(state) or state.active not in (None, v.INITIAL):
        return False
    if state.active is None:
        return plans.has_members(plan) and not state.awaiting_first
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
    if not isinstance(request, AdoptRequest):
        refusals.require_declared(request.name, state, engine.states(process))


def keys_of_up(engine: Engine) -> list[str]:
    """The services' and the active release's: `up` does not wait for a drain or a deploy."""
    ours, keys = (None, engine.state(release, KEY).active), engine.states(process)
    return [key for key in keys if family.release_of(key) in ours and not family.is_managed(key)]


def unapplied(engine: Engine, plan: Plan) -> dict[str, list[str]]:
    state = engine.state(release, KEY)
    if state.active is None:
        return {"awaiting_deploy": [], "awaiting_restart": []}
    return plans.unapplied(plan, state[state.active], engine.states(process))


def scale(reader: Reader, name: str, count: int, realm: str) -> tuple[str, list[Send]]:
    """The name that is meant, and what scales it."""
    state, states = reader.state(release, KEY), reader.states(process)
    name = roster.qualify(states, name, state.active)
    sends = roster.scale(states, name, count, realm)
    if (id := family.release_of(name)) is None:
        return name, sends
    if id != state.active:
        raise Refused("bad_request", f"{name} can't be scaled: {id} is not the active release")
    sends += handover.activate_declared(state, sends)
    return name, [*sends, Send(release, KEY, v.RequireActive(id))]


def digests_of(state: v.Releases) -> set[str | None]:
    """A release on record keeps its specs, so that it can be rolled back to."""
    members = [member for known in state.releases for member in known.members]
    errands = (digest for member in members for digest in roster.errands_of(member.policy))
    return {*(member.spec for member in members), *errands}


def _is_broken(state: Process, now: float) -> bool:
    run = state.run
    lasted = run and run.ready and now - run.started_at >= state.policy.backoff.reset_after
    ended = phase(state) in ("exited", "failed") and not family.is_met(state)
    if state.policy.schedule:
        return False  # Its next slot tries again.
    return state.wanted == "up" and (ended or (state.short_runs > 0 and not lasted))
