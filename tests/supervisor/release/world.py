"""Releases, processes and owners together, with a proxy and the owner's lock.

`python -m tests.supervisor.release.world` checks it further than the tests have time for.
"""

import time
from typing import NamedTuple

from durafold import Send, replace
from durafold.kits.cleanup import model as leases
from durafold.supervisor.owner import model as o
from durafold.supervisor.owner.model import owner
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import activation, family
from durafold.supervisor.release import reactions, rules
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import KEY, is_deploying, is_steady, previous, release
from durafold.testing import Model, Outcome, explore, simulate
from tests.supervisor.process import family_world as probes
from tests.supervisor.process import world as base

PROBE = p.Probe("tcp", "target", 1, 1)
# test_process.py explores the steps of a stop. Here they would only multiply the states.
ABRUPT = p.Policy(stop_signal="SIGKILL")
WEB = {"web": replace(ABRUPT, role="proxied", ready=PROBE)}
CLOCK = {"clock": replace(ABRUPT, role="singleton")}
BROKER = {"broker": replace(ABRUPT, role="per_release", hooks=(p.Hook("quiet", "hook", 1),))}
_TURNS = (p.Hook("quiet", "hook", 1), p.Hook("activate", "hook", 1))
LEADER = {"leader": replace(ABRUPT, role="per_release", hooks=_TURNS, ready=PROBE)}
TWO_LEADERS = LEADER | {"other": LEADER["leader"]}
FRAIL = {"frail": replace(ABRUPT, role="companion", ready=PROBE, backoff=p.Backoff(attempts=1))}
WORKER = {"worker": p.Policy(role="companion", drain_at_switch=True)}
MIGRATE = {"migrate": replace(ABRUPT, role="companion", task=True, restart="never")}
KEEP_UP = Send(owner, o.KEY, o.KeepUp())


class System(NamedTuple):
    """That of process_world, and more."""

    children: frozenset[base.Child] = frozenset()
    guardian: int | None = None
    guardians_started: int = 0
    greeted: int = 0
    realm: str = "boot"
    owners: frozenset[int] = frozenset()
    """The live processes that have taken charge. The lock is free when there is none."""
    routed: str | None = None
    """The proxy may still send requests there."""
    busy: frozenset[str] = frozenset()
    """The releases that have a request open."""
    migrated: frozenset[str] = frozenset()
    """The releases whose migration has succeeded. The greatest id is the schema's."""
    active: frozenset[tuple[str, int]] = frozenset()
    """The generations that an activate hook has reached, and no quiet hook since."""
    delayed: frozenset[tuple[str, int]] = frozenset()
    """Those that an activation which timed out has yet to reach."""

    child, put, without = base.System.child, base.System.put, base.System.without


def view(scene):
    return scene.state(release, KEY), scene.states(process)


# The release machine's handlers. Its reactions are the real ones.


def await_probation(effect: v.AwaitProbation, attempt, scene):
    yield Outcome(v.EndProbation(effect.release))


def read_last_probe(effect: v.ReadLastProbe, attempt, scene):
    yield Outcome(v.NoteLastProbe(effect.release, None))


def check_fallback(effect: v.CheckFallback, attempt, scene):
    yield Outcome(v.NoteFallback(effect.release, None))


def switch(effect: v.Switch, attempt, scene):
    yield Outcome(v.NoteSwitched(effect.release), scene.world._replace(routed=effect.release))


def await_drained(effect: v.AwaitDrained, attempt, scene):
    if effect.release not in scene.world.busy:
        yield Outcome(v.NoteDrained(effect.release))


def dismiss(effect: v.Dismiss, attempt, scene):
    halted = scene.state(release, KEY).halted
    assert halted or scene.world.routed != effect.release, "it still gets requests"
    cut = scene.world._replace(busy=scene.world.busy - {effect.release})
    yield Outcome(reactions.dismiss(effect, scene), cut)


def discard(effect: v.Discard, attempt, scene):
    yield Outcome(v.NoteDiscarded(effect.release))


def no_lease_is_taken(effect: leases.ReleaseResource | leases.OutliveHolder, attempt, scene):
    raise AssertionError(f"this world has no cgroups, and so no handler for {effect!r}")


def run_hook(effect: p.RunHook, attempt, scene):
    """With an activate hook, either may fail: before it has had its effect, or after."""
    if not base.watcher(scene):
        return
    world, number, name = scene.world, effect.generation.number, effect.hook.name
    if not activation.has_hook(scene.state(process, attempt.key).policy):
        yield Outcome(p.NoteHookEnded(number, name, None))
        return
    own, failed = {(attempt.key, number)}, p.NoteHookEnded(number, name, "it failed")
    done = world._replace(active=world.active | own if name == "activate" else world.active - own)
    yield Outcome(p.NoteHookEnded(number, name, None), done)
    yield Outcome(failed, done, fault=True)
    if name == "activate":
        world = world._replace(delayed=world.delayed | own)
    yield Outcome(failed, world, fault=True)


def watch_candidate(effect: o.WatchCandidate, attempt, scene):
    yield Outcome(o.Abort(effect.id, "it died"), fault=True)


def dismiss_guardian(effect: o.DismissGuardian, attempt, scene):
    for outcome in base.dismiss(effect, attempt, scene):
        gone = outcome.world._replace(routed=None, busy=frozenset())
        yield Outcome(outcome.result, gone)


# What happens by itself.


def a_long_request_arrives(scene):
    world = scene.world
    if world.routed and world.routed not in world.busy and not scene.state(release, KEY).halted:
        yield Outcome(world=world._replace(busy=world.busy | {world.routed}), fault=True)


def a_delayed_activation_arrives(scene):
    if (world := scene.world).delayed:
        yield Outcome(
            world=world._replace(active=world.active | world.delayed, delayed=frozenset())
        )


def a_deployed_process_crashes(scene):
    for outcome in base.a_child_ends(scene):
        if "exits 1" in outcome.note and v.INITIAL not in outcome.note:
            yield outcome


def a_migration_ends(scene):
    """It fails on a later release's schema."""
    world = scene.world
    for child in sorted(world.children, key=lambda it: it.name):
        if child.running and family.plain(child.name) in MIGRATE:
            id = family.release_of(child.name)
            if id < max(world.migrated, default=id):
                yield Outcome(world=world.put(child._replace(exit=(1, None, scene.now))))
            else:
                ended = world.put(child._replace(exit=(0, None, scene.now)))
                yield Outcome(world=ended._replace(migrated=world.migrated | {id}))


def _claims(scene, claim):
    return [Send(owner, o.KEY, claim)], scene.world._replace(
        owners=scene.world.owners | {claim.pid}
    )


def the_incumbent_commits(scene):
    supervisor = scene.state(owner, o.KEY)
    if supervisor.prepared and supervisor.pid in scene.world.owners:
        yield Outcome([Send(owner, o.KEY, o.Commit(supervisor.prepared.id))])


def an_owner_exits_or_is_killed(scene):
    supervisor = scene.state(owner, o.KEY)
    for pid in scene.world.owners:
        done = supervisor.heir is not None or supervisor.phase == "down"
        yield Outcome(world=scene.world._replace(owners=scene.world.owners - {pid}), fault=not done)


def the_heir_takes_charge(scene, waits=True):
    supervisor = scene.state(owner, o.KEY)
    if supervisor.heir and not (waits and scene.world.owners):
        claim = o.Claim(supervisor.pid, "boot", False, 0, supervisor.authority, supervisor.heir)
        yield Outcome(*_claims(scene, claim))


def the_guardian_revives_an_owner(scene):
    supervisor = scene.state(owner, o.KEY)
    if not scene.world.owners and supervisor.phase != "down":
        yield Outcome(*_claims(scene, o.Claim(supervisor.epoch + 1, "boot", revived=True)))


def the_first_up_is_run(policies):
    def the_first_up_is_run(scene):
        if not scene.state(owner, o.KEY).epoch:
            sends, world = _claims(scene, o.Claim(1, "boot", False, 0, o.Authority("0", "r")))
            use = v.UseConfigFolder("/", members(policies, v.INITIAL))
            yield Outcome([*sends, Send(release, KEY, use)], world._replace(routed=v.INITIAL))

    return the_first_up_is_run


# What must hold.


def never_two_owners(scene):
    supervisor, owners = scene.state(owner, o.KEY), scene.world.owners
    retiring = supervisor.heir is not None or supervisor.phase == "down"
    return len(owners) <= 1 and (retiring or owners <= {supervisor.pid})


def never_two_active_releases(scene):
    return sum(it.phase == "active" for it in scene.state(release, KEY).releases) <= 1


def nothing_is_quieted_while_it_gets_requests(scene):
    return v.Quieten(scene.world.routed) not in scene.pending(release)


def never_two_singletons(scene):
    states = scene.states(process)
    present = (child.name for child in scene.world.children if child.present)
    return (
        len({family.release_of(it) for it in present if states[it].policy.role == "singleton"}) < 2
    )


def _active_keys(scene):
    present = ((it.name, it.generation.number) for it in scene.world.children if it.present)
    return {key for key, _ in scene.world.active.intersection(present)}


def never_two_releases_with_an_active_service(scene):
    return len({*map(family.release_of, _active_keys(scene))}) < 2


def traffic_moves_only_to_what_was_activated(scene):
    state = scene.state(release, KEY)
    members = state[state.active].members if state.switching else ()
    hooked = {
        family.scoped(it.name, state.active) for it in members if activation.has_hook(it.policy)
    }
    # One that has crashed since may be on its way to its next activation.
    return all(
        key in _active_keys(scene)
        or scene.state(process, key).generation > 1
        or _is_gone(scene, key)
        for key in hooked
    )


def _is_gone(scene, key):
    stopping = family.is_leaving(scene.state(process, key))
    return stopping or not any(it.name == key and it.running for it in scene.world.children)


def nothing_serves_before_its_migration(scene):
    state, states = view(scene)
    serving = (it.name for it in scene.world.children if states[it.name].policy.role == "proxied")
    return all(
        id in scene.world.migrated or all(it.name not in MIGRATE for it in state[id].members)
        for id in map(family.release_of, serving)
    )


def no_rollback_fails_by_itself(scene):
    """For a model without faults, in which no release is deployed twice."""
    return not any(it.failure for it in scene.state(release, KEY).releases)


def every_child_is_in_a_referenced_folder(scene):
    used = {it.id for it in scene.state(release, KEY).releases if it.phase != "stopped"}
    return all(family.release_of(child.name) in used for child in scene.world.children)


def a_releases_services_stop_last(scene):
    state, states = view(scene)
    removed = (key for key, it in states.items() if it.run and not it.spec)
    return all(
        state[id].phase != "closing" or not rules.clients(states, id)
        for id in (family.release_of(key) for key in removed)
    )


def one_release_serves_and_the_rest_have_stopped(scene):
    (state, states), supervisor = view(scene), scene.state(owner, o.KEY)
    assert not o.is_fenced(supervisor) and not is_deploying(state)
    assert all(it.phase in ("active", "stopped") for it in state.releases)
    running = {key for key, it in states.items() if phase(it) == "running"}
    assert running == {child.name for child in scene.world.children}
    if supervisor.phase == "down":
        return supervisor.epoch > 0 and not running
    assert scene.world.owners == {supervisor.pid} and scene.world.routed == state.active
    assert not any(states[key].quiet or states[key].policy.restart == "never" for key in running)
    assert _active_keys(scene) == {it for it in running if activation.has_hook(states[it].policy)}
    lasting = (it for it in state[state.active].members if not it.policy.task)
    return running == {family.scoped(it.name, state.active) for it in lasting}


def members(policies, id):
    """As the config has them: the rest come after the release's own services."""
    own = [name for name, it in policies.items() if it.role == "per_release"]
    after = tuple(family.scoped(name, id) for name in own)
    if id == v.INITIAL:  # With nothing to go back to, it must never be given up.
        policies = {name: replace(it, backoff=p.Backoff()) for name, it in policies.items()}
    return tuple(
        v.Member(
            name, id, replace(it, has_dependents=True) if name in own else replace(it, after=after)
        )
        for name, it in policies.items()
    )


def _is_running(state, states):
    return is_steady(state) and all(
        family.is_met(it) if it.policy.task else phase(it) == "running" for it in states.values()
    )


def supervisor(
    policies, *verbs, changes=(), keep=10, invariants=(), rollback_within=0, settled=None
):
    """Users may run `verbs`: deploy, rollback, replace and down.

    Unless `early` is among them, they begin once the config's own release is running.
    """

    def operations(scene):
        state, states = view(scene)
        present = scene.state(owner, o.KEY)
        if present.phase != "up" or not scene.world.owners:
            return
        used = {it.request for it in (*state.releases, *state.answered)}
        request = next(it for it in map(str, range(99)) if it not in used)
        set_rules = Send(
            release,
            KEY,
            v.SetRules(
                v.Rules(
                    60.0 if a_long_request_arrives in changes else None, keep, None, rollback_within
                )
            ),
        )
        if "early" not in verbs and len(state.releases) == 1 and not _is_running(state, states):
            return
        if "deploy" in verbs:
            id = "v2" if state.active == "v1" else "v1"
            deploy = v.Deploy(request, id, f"/{id}", None, members(policies, id))
            yield [KEEP_UP, set_rules, Send(release, KEY, deploy)]
        if "rollback" in verbs and previous(state):
            yield [KEEP_UP, Send(release, KEY, v.RollBack(request))]
        if "replace" in verbs:
            pid, authority = 100 + present.epoch, o.Authority(str(present.epoch), "r")
            prepare = o.Prepare(
                f"by {pid}", present.epoch, present.authority, authority, pid, 0, 30
            )
            yield Send(owner, o.KEY, prepare)
        if "down" in verbs:
            # The daemon lists and commits under one lock. The checker may send this much later.
            keys = (family.scoped(name, id) for name in policies for id in (v.INITIAL, "v1", "v2"))
            stops = [Send(process, key, p.Stop("down")) for key in keys]
            yield [Send(owner, o.KEY, o.ShutDown()), *stops, Send(release, KEY, v.Halt())]

    handlers = [await_probation, read_last_probe, switch, await_drained, dismiss, discard]
    handlers += [*reactions.REACTIONS, check_fallback, no_lease_is_taken]
    handlers += [run_hook, probes.check, watch_candidate, dismiss_guardian]
    owners = [the_incumbent_commits, an_owner_exits_or_is_killed, the_heir_takes_charge]
    owners += [the_guardian_revives_an_owner, the_first_up_is_run(policies)]
    return Model(
        [release, *base.MACHINES, leases.cleanup],
        base.world(System(), handlers, [*owners, *changes]),
        commands=[operations],
        invariants=[
            never_two_owners,
            never_two_active_releases,
            never_two_singletons,
            never_two_releases_with_an_active_service,
            traffic_moves_only_to_what_was_activated,
            nothing_is_quieted_while_it_gets_requests,
            nothing_serves_before_its_migration,
            *invariants,
            every_child_is_in_a_referenced_folder,
            a_releases_services_stop_last,
            base.no_process_is_doubled,
            base.no_child_is_forgotten,
            base.down_leaves_nothing,
        ],
        settled=settled or one_release_serves_and_the_rest_have_stopped,
    )


def migrating():
    verbs = ("deploy", "rollback")
    checks = [no_rollback_fails_by_itself]
    return supervisor(MIGRATE | WEB, *verbs, changes=[a_migration_ends], invariants=checks)


def leading(policies, *verbs, changes=()):
    return supervisor(policies, *verbs, changes=[a_delayed_activation_arrives, *changes])


def crash_looping(policies, *verbs):
    def a_release_runs_unless_its_crash_came_too_late(scene):
        state, states = view(scene)
        active, own = state[state.active], family.of_release(states, state.active).values()
        unwatched = not (state.watch or active.crash_loop) and any(it.gave_up for it in own)
        return unwatched or one_release_serves_and_the_rest_have_stopped(scene)

    changes, settled = [a_deployed_process_crashes], a_release_runs_unless_its_crash_came_too_late
    return supervisor(policies, *verbs, changes=changes, rollback_within=1e9, settled=settled)


def everything():
    changes = [base.a_child_ends, base.the_guardian_is_killed, a_long_request_arrives]
    changes += [a_delayed_activation_arrives]
    verbs = ("early", "deploy", "rollback", "replace", "down")
    return supervisor(BROKER | LEADER | WORKER | WEB | CLOCK, *verbs, changes=changes, keep=1)


def main():
    ends = [base.a_child_ends]
    for name, model, commands, faults in [
        ("singleton", supervisor(CLOCK, "deploy", "rollback", "replace"), 3, 0),
        ("singleton, owners", supervisor(CLOCK, "deploy", "replace"), 2, 1),
        ("singleton, exits", supervisor(CLOCK, "deploy", "rollback", "down", changes=ends), 2, 1),
        ("activation, rollback", leading(LEADER, "deploy", "rollback"), 2, 0),
        ("activation, down", leading(LEADER, "deploy", "down"), 2, 0),
        ("activation, exits", leading(LEADER, "deploy", changes=ends), 1, 1),
        ("two activations", leading(TWO_LEADERS, "deploy"), 1, 1),
        ("crash loops", crash_looping(FRAIL, "deploy"), 1, 1),
        ("migrations", migrating(), 2, 0),
        ("all policies", supervisor(BROKER | WORKER | WEB | CLOCK, "deploy"), 1, 0),
    ]:
        began = time.process_time()
        found = explore(model, commands=commands, faults=faults, horizon=0, max_states=2_000_000)
        print(f"{name}: {found.states:,} states, {time.process_time() - began:.0f} s", flush=True)
    print(simulate(everything(), histories=30, steps=400).histories, "histories")


if __name__ == "__main__":
    main()
