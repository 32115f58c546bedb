"""What the process and owner machines act on: a guardian, and children with descendants."""

from types import SimpleNamespace
from typing import NamedTuple, get_args

from durafold import Reaction, Send, Tell, Timer
from durafold.supervisor.instance.model import instance
from durafold.supervisor.owner import model as o
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.owner.reactions import reactions as owner_reactions
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.reactions import reactions as process_reactions
from durafold.testing import Model, Outcome, World


class Child(NamedTuple):
    """The guardian's receipt for a generation, and what is left of its processes."""

    name: str
    generation: v.Generation
    started: v.NoteStarted | None
    """None if the spawn failed."""
    exit: tuple[int | None, str | None, float | None] | None = None
    descendants: bool = False
    signalled: bool = False

    @property
    def running(self):
        return self.started is not None and self.exit is None

    @property
    def present(self):
        return self.running or self.descendants


class System(NamedTuple):
    children: frozenset[Child] = frozenset()
    guardian: int | None = None
    guardians_started: int = 0
    greeted: int = 0
    """The epoch of the owner that the guardian obeys."""
    realm: str = "boot"

    def child(self, generation):
        return next((it for it in self.children if it.generation == generation), None)

    def put(self, child):
        return self._replace(children=self.without(child.generation).children | {child})

    def without(self, generation):
        return self._replace(children=self.children - {self.child(generation)})


def watcher(scene):
    """None until this owner is connected to a guardian. Until then, process handlers wait."""
    world = scene.world
    if world.guardian is not None and world.greeted == scene.state(owner, KEY).epoch:
        return v.Watcher(world.greeted, world.guardian)
    return None


def receipt(child):
    return child.started or v.NoteNotStarted(child.generation.number, "no such program")


def spawn(effect: v.Spawn, attempt, scene):
    if not (by := watcher(scene)):
        return
    if known := scene.world.child(effect.generation):
        yield Outcome(receipt(known))
        return
    number = effect.generation.number
    identity = v.Child(scene.world.realm, number, 0)
    for started in (v.NoteStarted(number, identity, scene.now, by), None):
        child = Child(attempt.key, effect.generation, started)
        yield Outcome(receipt(child), scene.world.put(child), fault=started is None)


def find(effect: v.FindChild, attempt, scene):
    if watcher(scene):
        known = scene.world.child(effect.generation)
        yield Outcome(receipt(known) if known else v.NoteNotStarted(effect.generation.number, None))


def watch(effect: v.Watch, attempt, scene):
    child, number = scene.world.child(effect.generation), effect.generation.number
    assert child, "a child is watched after its receipt was released"
    if by := watcher(scene):
        if child.exit:
            other_realm = effect.child.realm != scene.world.realm
            yield Outcome(v.NoteExited(number, *child.exit, int(child.descendants), other_realm))
        elif by != effect.watcher:
            yield Outcome(v.NoteSeen(number, by))


def killed(child, now):
    return child._replace(exit=child.exit or (None, "SIGKILL", now), descendants=False)


def send_signal(effect: v.SendSignal, attempt, scene):
    if watcher(scene):
        world, child = scene.world, scene.world.child(effect.generation)
        if child and effect.signal == "SIGKILL":
            world = world.put(killed(child, scene.now))
        elif child:
            world = world.put(child._replace(signalled=True))
        yield Outcome(v.NoteSignalled(effect.generation.number, effect.signal, 1), world)


def signal_top(effect: v.SignalTop, attempt, scene):
    return send_signal(effect, attempt, scene)


def signal_orphans(effect: v.SignalOrphans, attempt, scene):
    """It never returns. Here a child and its descendants obey as one."""
    return ()


def clear(effect: v.Clear, attempt, scene):
    child = scene.world.child(effect.generation)
    assert not (child and child.running), "a generation is cleared while its child runs"
    if watcher(scene) and (effect.kill or not (child and child.descendants)):
        cleared = v.NoteCleared(effect.generation.number)
        yield Outcome(cleared, scene.world.without(effect.generation))


def established(world, epoch):
    if world.guardian is None:
        pid = world.guardians_started + 1
        world = world._replace(guardian=pid, guardians_started=pid)
    return world._replace(greeted=epoch)


def link(effect: o.LinkGuardian, attempt, scene):
    world = established(scene.world, effect.epoch)
    yield Outcome(o.NoteGuardian(effect.epoch, world.guardian), world)


def watch_guardian(effect: o.WatchGuardian, attempt, scene):
    if scene.world.guardian != effect.pid:
        yield Outcome(o.NoteGuardianLost(effect.epoch))


def owner_reaction():
    """The real one. No instance is ever made here, and loading that machine costs much time."""
    (real,) = owner_reactions()

    def await_processes(effect: o.AwaitProcesses, reader):
        def states(machine):
            return {} if machine is instance else reader.states(machine)

        return real.function(effect, SimpleNamespace(state=reader.state, states=states))

    return Reaction(await_processes, retry=real.retry)


def dismiss(effect: o.DismissGuardian, attempt, scene):
    assert not scene.world.children, "the guardian is dismissed while it has children"
    yield Outcome(o.NoteGuardianDismissed(effect.epoch), scene.world._replace(guardian=None))


HANDLERS = [
    spawn,
    find,
    watch,
    send_signal,
    signal_top,
    signal_orphans,
    clear,
    link,
    watch_guardian,
    dismiss,
]


MACHINES = [process, owner]


def effects_of(handler):
    function = handler.function if isinstance(handler, Reaction) else handler
    annotation = function.__annotations__["effect"]
    return get_args(annotation) or (annotation,)


def with_the_rest_refused(handlers):
    """A model needs a handler for every effect, even for those that its policy never asks for."""

    def not_modelled(effect, attempt, scene):
        raise AssertionError(f"this world has no handler for {effect!r}")

    served = {Tell, Timer, *(effect for handler in handlers for effect in effects_of(handler))}
    rest = [effect for machine in MACHINES for effect in machine.effects if effect not in served]
    not_modelled.__annotations__["effect"] = tuple[tuple(rest)]
    return [*handlers, not_modelled] if rest else handlers


def world(initial, own_handlers, changes):
    """With the real reactions, and the handlers above for what `own_handlers` don't serve."""
    served = {effect for handler in own_handlers for effect in effects_of(handler)}
    usual = [*HANDLERS, *process_reactions(), owner_reaction()]
    rest = [handler for handler in usual if served.isdisjoint(effects_of(handler))]
    return World(initial, with_the_rest_refused([*own_handlers, *rest]), changes)


def a_child_ends(scene):
    """Even obeying a signal counts as luck, since settling must not depend on it."""
    for child in sorted(scene.world.children, key=lambda it: (it.name, it.generation.number)):
        ends = {}
        if child.running:
            ends["exits 0"] = child._replace(exit=(0, None, scene.now))
            ends["exits 1, and leaves a descendant"] = child._replace(
                exit=(1, None, scene.now), descendants=True
            )
        if child.present and child.signalled:
            exit = child.exit or (None, "SIGTERM", scene.now)
            ends["obeys its signal"] = child._replace(exit=exit, descendants=False)
        for how, ended in ends.items():
            yield Outcome(world=scene.world.put(ended), fault=True, note=f"{child.name} {how}")


def the_guardian_is_killed(scene):
    if scene.world.guardian is not None:
        yield Outcome(world=scene.world._replace(guardian=None), fault=True)


def the_owner_is_killed_and_revived(scene):
    pid = scene.state(owner, KEY).epoch + 1
    yield Outcome([Send(owner, KEY, o.Claim(pid, scene.world.realm, revived=True))], fault=True)


def the_host_reboots_and_up_is_run(scene):
    """Only the receipts are left, and nobody saw the children end."""
    world, realm = scene.world, scene.world.realm + "+"
    gone = {
        it._replace(exit=it.exit or (None, None, None), descendants=False) if it.started else it
        for it in world.children
    }
    sends = [Send(owner, KEY, o.Claim(1, realm, revived=False))]
    if scene.state(owner, KEY).phase in ("up", "down"):
        sends += [
            Send(process, name, v.Declare(state.spec, state.policy, realm))
            for name, state in scene.states(process).items()
            if state.spec
        ]
    after = world._replace(children=frozenset(gone), guardian=None, realm=realm)
    yield Outcome(sends, after, fault=True)


def no_process_is_doubled(scene):
    names = [child.name for child in scene.world.children if child.present]
    return len(names) == len(set(names))


def no_child_is_forgotten(scene):
    runs = [state.run.generation for state in scene.states(process).values() if state.run]
    return all(child.generation in runs for child in scene.world.children)


def down_leaves_nothing(scene):
    down = scene.state(owner, KEY).phase == "down"
    return not down or (not scene.world.children and scene.world.guardian is None)


def all_is_as_wanted(scene):
    supervisor = scene.state(owner, KEY)
    if supervisor.phase == "down":
        return not scene.pending()
    assert supervisor.phase == "up" and watcher(scene), "the owner has no guardian"
    assert supervisor.guardian == scene.world.guardian, "the owner knows another guardian"
    for name, state in scene.states(process).items():
        if phase(state) == "running":
            child = scene.world.child(state.run.generation)
            assert child.running and state.run.watcher == watcher(scene), f"{name} is out of date"
            continue
        assert phase(state) in ("stopped", "exited", "failed"), f"{name} is {phase(state)}"
        if phase(state) == "exited":
            assert state.policy.restart != "always", f"{name} was not restarted"
            assert state.realm == scene.world.realm, f"{name} was not started after the reboot"
    return True


def supervisor(policy, names=("web",)):
    """Users do what the daemon's operations do."""
    keep_up = Send(owner, KEY, o.KeepUp())

    def operations(scene):
        down, realm = scene.state(owner, KEY).phase == "down", scene.world.realm
        claim = [Send(owner, KEY, o.Claim(1, realm, revived=False))] if down else []
        for spec in ("one", "two") if scene.states(process) else ("one",):
            declared = [Send(process, name, v.Declare(spec, policy, realm)) for name in names]
            yield [*claim, keep_up, *declared]
        if down:
            return
        # The daemon lists the processes and commits under one lock, so its list is never stale.
        # The checker may send this much later, so it names all that there can be by then.
        stops = [Send(process, name, v.Stop("down")) for name in names]
        yield [Send(owner, KEY, o.ShutDown()), *stops]
        for name in names:
            yield [keep_up, Send(process, name, v.Start())]
            yield [keep_up, Send(process, name, v.Restart())]
            yield [keep_up, Send(process, name, v.Stop("removed"))]
            yield Send(process, name, v.Stop())

    changes = [
        a_child_ends,
        the_guardian_is_killed,
        the_owner_is_killed_and_revived,
        the_host_reboots_and_up_is_run,
    ]
    return Model(
        MACHINES,
        world(System(), [], changes),
        commands=[operations],
        invariants=[no_process_is_doubled, no_child_is_forgotten, down_leaves_nothing],
        settled=all_is_as_wanted,
        waits=[policy.backoff.reset_after],
    )
