"""What owners and candidates do to the owner machine, and the lock that only one of them holds."""

from functools import partial
from typing import NamedTuple

from durafold import Send
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.owner import model as o
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.owner.operations import stop_all
from durafold.supervisor.owner.reactions import reactions
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.testing import Model, Outcome, ReadAndSend, World


class Runner(NamedTuple):
    """A live owner or candidate."""

    pid: int
    authority: o.Authority
    revived: bool = False
    replacement: str | None = None
    ousted: str | None = None
    epoch: int | None = None
    """Once it has taken charge."""


class Host(NamedTuple):
    holder: Runner | None = None
    candidate: Runner | None = None
    survivors_orders: o.Authority | None = None
    pids: int = 0
    ups: int = 2
    """How many are yet to be run. Each has another config."""


def _send(command):
    return [Send(owner, KEY, command)]


def _serving(scene):
    return scene.world.holder is not None and scene.world.holder.epoch is not None


def up_starts_a_candidate(scene):
    world, pid = scene.world, scene.world.pids + 1
    if world.ups and world.candidate is None:
        candidate = Runner(pid, o.Authority(f"config {world.ups}", "code"), replacement=f"r{pid}")
        yield Outcome(world=world._replace(candidate=candidate, pids=pid, ups=world.ups - 1))


def the_candidate_asks(scene):
    """Its request may rest on a reading of the log that is out of date."""
    it, state = scene.world.candidate, scene.state(owner, KEY)
    if it and _serving(scene):
        for epoch in (state.epoch, state.epoch - 1):
            fields = it.replacement, epoch, state.authority, it.authority, it.pid, 0, 10.0
            yield Outcome(_send(o.Prepare(*fields)))
        yield Outcome(_send(o.Commit(it.replacement)))


def the_incumbent_retires(scene):
    if _serving(scene) and scene.state(owner, KEY).heir:
        yield Outcome(world=scene.world._replace(holder=None))


def the_candidate_kills_the_incumbent(scene):
    world = scene.world
    if world.candidate and world.holder:
        candidate = world.candidate._replace(ousted="deadline")
        yield Outcome(world=world._replace(holder=None, candidate=candidate), fault=True)


def one_is_killed(scene):
    for role in ("holder", "candidate"):
        if getattr(scene.world, role):
            yield Outcome(world=scene.world._replace(**{role: None}), fault=True, note=role)


def the_lock_is_taken(scene):
    world, pid = scene.world, scene.world.pids + 1
    if world.holder is None and world.candidate:
        yield Outcome(world=world._replace(holder=world.candidate, candidate=None))
    orders = world.survivors_orders or scene.state(owner, KEY).authority
    if world.holder is None and orders:
        revived = world._replace(holder=Runner(pid, orders, revived=True), pids=pid)
        yield Outcome(world=revived, fault=world.candidate is not None, note="by a survivor's")


def the_holder_takes_charge(scene):
    world, state = scene.world, scene.state(owner, KEY)
    if (it := world.holder) is None or it.epoch is not None:
        return
    if it.revived and it.authority != state.authority:
        yield Outcome(world=world._replace(holder=it._replace(authority=state.authority)))
    claim = o.Claim(it.pid, "boot", it.revived, 0, it.authority, it.replacement, it.ousted)
    epoch = state.epoch + (state.heir is None or state.heir != it.replacement)
    yield Outcome(_send(claim), world._replace(holder=it._replace(epoch=epoch)))


def a_user_mutates(scene):
    """The world changes only if the command is accepted, and then the invariants see who did."""
    if _serving(scene) and scene.world.holder.epoch != scene.state(owner, KEY).epoch:
        yield Outcome(_send(o.KeepUp()), scene.world._replace(ups=-1))


def link(effect: o.LinkGuardian, attempt, scene):
    if _serving(scene) and scene.world.holder.epoch == effect.epoch:
        world = scene.world._replace(survivors_orders=scene.world.holder.authority)
        yield Outcome(o.NoteGuardian(effect.epoch, 99), world)


def watch_candidate(effect: o.WatchCandidate, attempt, scene):
    if effect.pid not in (it.pid for it in (scene.world.candidate, scene.world.holder) if it):
        yield Outcome(o.Abort(effect.id, "the candidate died"))


def waits(effect: o.WatchGuardian | o.DismissGuardian, attempt, scene):
    yield from ()


def there_are_never_two_owners(scene):
    """The one process that serves is the log's owner, or else is fenced and changes nothing."""
    state, it = scene.state(owner, KEY), scene.world.holder
    if _serving(scene) and not state.heir:
        assert (state.pid, state.epoch, state.authority) == (it.pid, it.epoch, it.authority)
    return scene.world.ups >= 0


def one_owner_serves_unfenced(scene):
    state = scene.state(owner, KEY)
    if state.phase == "down":
        return scene.world.ups == 0 and scene.world.holder is scene.world.candidate is None
    return _serving(scene) and state.linked and not o.is_fenced(state)


def replacements():
    changes = [
        up_starts_a_candidate,
        the_candidate_asks,
        the_incumbent_retires,
        the_candidate_kills_the_incumbent,
        one_is_killed,
        the_lock_is_taken,
        the_holder_takes_charge,
        a_user_mutates,
    ]
    return Model(
        [owner],
        World(Host(), [link, watch_candidate, waits, *reactions()], changes),
        keys=[KEY],
        commands=[],
        invariants=[there_are_never_two_owners],
        settled=one_owner_serves_unfenced,
    )


def a_process_is_wound_up(scene):
    """None ever gets a child, which leaves only what `down` has to see to."""
    for key, state in scene.states(process).items():
        if state.run and state.run.stopping and not state.run.over:
            yield Outcome([Send(process, key, v.NoteNotStarted(state.generation, None))])
        elif state.run and state.run.over:
            yield Outcome([Send(process, key, v.NoteCleared(state.generation))])


def the_guardian_obeys(effect: o.LinkGuardian | o.DismissGuardian, attempt, scene):
    if isinstance(effect, o.LinkGuardian):
        yield Outcome(o.NoteGuardian(effect.epoch, 99))
    else:
        yield Outcome(o.NoteGuardianDismissed(effect.epoch))


def nothing_else_happens(effect: o.WatchGuardian | o.WatchCandidate, attempt, scene):
    yield from ()


def an_owner_takes_charge(scene):
    state = scene.state(owner, KEY)
    if state.epoch == 0 or state.phase != "down":
        claim = o.Claim(state.epoch + 1, "boot", revived=state.epoch > 0)
        yield Outcome(_send(claim), fault=claim.revived)


def no_process_outlasts_the_guardian(scene):
    running = any(state.run for state in scene.states(process).values())
    return not running or scene.state(owner, KEY).phase in ("up", "stopping")


def is_up_or_down(scene):
    return scene.state(owner, KEY).phase in ("up", "down")


def going_down(stop_all=stop_all):
    """`down` at any moment among requests that start processes."""
    declare = v.Declare("spec", v.Policy(restart="never"), "boot")
    starts = [[o.KEEP_UP, Send(process, key, declare)] for key in "ab"]
    handlers = [the_guardian_obeys, nothing_else_happens, *reactions()]
    return Model(
        MACHINES,
        World(None, handlers, [an_owner_takes_charge, a_process_is_wound_up]),
        commands=[*starts, ReadAndSend(owner, KEY, partial(stop_all, False))],
        invariants=[no_process_outlasts_the_guardian],
        settled=is_up_or_down,
    )
