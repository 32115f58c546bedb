"""The world of process_world, with probes, hooks, ports, signals, adoption and `after`."""

from durafold import Send
from durafold.supervisor.owner import model as o
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process import roster
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules import family
from durafold.testing import Model, Outcome
from tests.supervisor.process import world as base
from tests.supervisor.process.world import Child, System, watcher


def choose_port(effect: v.ChoosePort, attempt, scene):
    yield Outcome(v.NotePort(effect.generation.number, effect.previous or effect.ports.low))
    yield Outcome(v.NoteNotStarted(effect.generation.number, "all are taken"), fault=True)


def take_over(effect: v.TakeOver, attempt, scene):
    if known := scene.world.child(effect.generation):
        yield Outcome(known.started)
    elif by := watcher(scene):
        started = v.NoteStarted(effect.generation.number, effect.foreigner.child, scene.now, by)
        yield Outcome(started, scene.world.put(Child(attempt.key, effect.generation, started)))


def check(effect: v.Check, attempt, scene):
    number = effect.generation.number
    assert not scene.state(process, attempt.key).run.stopping, "it is probed while it stops"
    if watcher(scene):
        if effect.purpose == "ready":
            yield Outcome(v.NoteReady(number))
        yield Outcome(v.NoteUnhealthy(number, f"not_{effect.purpose}", "no"), fault=True)


def watch_memory(effect: v.WatchMemory, attempt, scene):
    yield Outcome(v.NoteUnhealthy(effect.generation.number, "memory", "much"), fault=True)


def pass_signal(effect: v.PassSignal, attempt, scene):
    yield Outcome(v.NoteSignalPassed(effect.generation.number, effect.number))


def run_hook(effect: v.RunHook, attempt, scene):
    number, name, world = effect.generation.number, effect.hook.name, scene.world
    child = world.child(effect.generation)
    assert child, "a hook runs after its generation was cleared"
    assert name == "stop" or not child.signalled, "a hook runs after the signal"
    if watcher(scene):
        told = world.put(child._replace(signalled=True)) if name == "stop" else world
        yield Outcome(v.NoteHookEnded(number, name, None), told)
        yield Outcome(v.NoteHookEnded(number, name, "exit code 1"), fault=True)


def nothing_has_started_before_what_it_comes_after(scene):
    states = scene.states(process)
    return all(
        states[it].generation for state in states.values() if state.run for it in state.policy.after
    )


def down_signals_nothing_before_its_dependents_are_gone(scene):
    """With no other stop in play."""
    states = scene.states(process)
    signalled = {it.name for it in scene.world.children if it.signalled and it.running}
    return not any(family.leaving_dependents(states, name) for name in signalled)


def all_is_as_wanted(scene):
    if scene.state(owner, KEY).phase == "down":
        return not scene.pending()
    states = scene.states(process)
    for key, state in states.items():
        if family.is_waiting(state):
            task = any(it.run and it.policy.task for it in states.values())  # Its end is luck.
            assert task or family.obstacle(states, key), f"{key} waits for nothing"
        else:
            assert phase(state) in ("running", "stopped", "exited", "failed"), phase(state)
            assert not (state.run and state.run.signals), f"{key} has yet to get a signal"
    return scene.state(owner, KEY).phase == "up"


def supervisor(policies, *wishes, invariants=()):
    """`up` and `down`, and each of `wishes` to each process."""
    keep_up = Send(owner, KEY, o.KeepUp())

    def operations(scene):
        states, realm = scene.states(process), scene.world.realm
        down = scene.state(owner, KEY).phase == "down"
        claim = [Send(owner, KEY, o.Claim(1, realm, revived=False))] if down else []
        spec = "two" if states else "one"
        declared = {name: v.Declare(spec, policy, realm) for name, policy in policies.items()}
        yield [*claim, keep_up, *roster.apply(states, declared)]
        if not down:
            stops = [Send(process, name, v.Stop("down")) for name in states]
            yield [Send(owner, KEY, o.ShutDown()), *stops]
        for wish in wishes:
            if not down or isinstance(wish, v.Adopt):
                yield from ([*claim, keep_up, Send(process, name, wish)] for name in policies)

    handlers = [choose_port, take_over, check, watch_memory, pass_signal, run_hook]
    changes = [base.a_child_ends, base.the_owner_is_killed_and_revived]
    return Model(
        base.MACHINES,
        base.world(System(), handlers, [*changes, base.the_host_reboots_and_up_is_run]),
        commands=[operations],
        invariants=[
            base.no_process_is_doubled,
            base.no_child_is_forgotten,
            base.down_leaves_nothing,
            nothing_has_started_before_what_it_comes_after,
            *invariants,
        ],
        settled=all_is_as_wanted,
    )
