"""A world for the model checker, where the real handlers meet a provider made of values."""

from typing import NamedTuple

from durafold import AttemptFailed, Handler, Retry, Send
from durafold.box import MACHINES, ProviderError, Sighting
from durafold.kits.box import commits
from durafold.kits.box import vocabulary as v
from durafold.kits.box.handlers import Deleter, Steps
from durafold.kits.box.model import box
from durafold.kits.cleanup.model import NoteReleased, OutliveHolder, ReleaseResource, cleanup
from durafold.testing import Model, Outcome, World

DAY = 86400
LONG, SHORT = "eight hours", "two hours"


class Sandbox(NamedTuple):
    id: str
    account: str
    made_for: str
    key: str
    body: str
    born: float
    name: str = ""
    phase: str = "ready"
    protected: bool = False
    """It was there when a call began, or was given out: no failure may delete it."""
    condemned: bool = False
    """A user asked for its deletion."""
    excused: bool = False
    """An operator let go of it."""


class Cloud(NamedTuple):
    wishes: int
    """How many more things users may ask for."""
    boxes: tuple[Sandbox, ...] = ()
    calls: frozenset[tuple[str, str, str]] = frozenset()
    """Of `ensure`, yet to return: id, owner and account."""
    key_seconds: float = DAY

    def mark(self, chosen, **fields):
        marked = (it._replace(**fields) if chosen(it) else it for it in self.boxes)
        return self._replace(boxes=tuple(marked))

    @property
    def live(self):
        return [it for it in self.boxes if it.phase != "gone"]


class Provider:
    """Serves one attempt. `trouble` strikes its first request, and a refusal precedes the key."""

    def __init__(self, scene, account, owner, trial=False, trouble=None):
        self.cloud, self._now = scene.world, scene.now
        self._account, self._owner, self._trial, self._trouble = account, owner, trial, trouble

    def _arrive(self):
        if isinstance(self._trouble, ProviderError):
            raise self._trouble

    def _mine(self):
        self._arrive()
        return [it for it in self.cloud.live if it.account == self._account]

    def _set(self, box_id, **fields):
        if box_id not in [it.id for it in self._mine()]:
            raise ProviderError("provider_refused", "404", "refused")
        self.cloud = self.cloud.mark(lambda it: it.id == box_id, **fields)

    async def create(self, key, body):
        self._arrive()
        for it in self.cloud.boxes:
            remembered = self._now - it.born < self.cloud.key_seconds
            if (it.account, it.key) == (self._account, key) and remembered:
                assert it.body == body, "a key was sent with two bodies"
                return it.id
        if self._trial and body == LONG:
            raise ProviderError("provider_refused", "trial", "refused", instead=SHORT)
        id = f"bx_{len(self.cloud.boxes)}"
        made = Sandbox(id, self._account, self._owner, key, body, self._now)
        self.cloud = self.cloud._replace(boxes=(*self.cloud.boxes, made))
        return id

    async def look(self, box_id):
        phase = next((it.phase for it in self._mine() if it.id == box_id), "gone")
        if phase == "failing to stop":
            return Sighting(box_id, "stopping", stop_failing=True)
        if phase == "expiring":
            return Sighting(box_id, "ready", expiring=True)
        return Sighting(box_id, phase)

    async def search(self, name):
        listed = [it for it in self._mine() if it.name == name and self._trouble != "lag"]
        return [Sighting(it.id, it.phase, it.name) for it in listed]

    async def rename(self, box_id, name):
        self._set(box_id, name=name)

    async def resume(self, box_id):
        self._set(box_id, phase="ready")

    async def extend(self, box_id):
        self._set(box_id, phase="ready")

    async def stop(self, box_id):
        self._set(box_id, phase="stopped")

    async def delete(self, box_id):
        [it] = [it for it in self._mine() if it.id == box_id]
        assert it.condemned or not it.protected, "a box that was recovered or given is deleted"
        self._set(box_id, phase="gone")


class _Engine:
    def __init__(self, scene):
        self.state = scene.state

    async def send(self, machine, key, command):
        assert not command.operation, "this provider has no operation to remember"


def _finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    except AttemptFailed as failure:
        return failure
    raise AssertionError("nothing in this world takes time")


TROUBLES = {
    "429": ProviderError("rate_limited", "429", "refused"),
    "429 with Retry-After": ProviderError("rate_limited", "429", "refused", retry_after=5.0),
    "401": ProviderError("unauthorized", "401", "refused"),
    "503 with Retry-After": ProviderError(
        "provider_unavailable", "503", "unknown", retry_after=120.0
    ),
    "no connection": ProviderError("provider_unavailable", "unreachable", "later"),
    "the list lags": "lag",
}


def _users(scene, owners, accounts, verbs):
    """What `Boxes` commits for each verb, and what that lets the machine do to the boxes."""
    cloud = scene.world._replace(wishes=scene.world.wishes - 1)
    for owner in owners:
        held = scene.state(box, owner).box_id

        def theirs(it, owner=owner, held=held):
            return it.id == held or it.made_for == owner

        def only(command, owner=owner):
            return [Send(box, owner, command)]

        let_go = cloud.mark(theirs, excused=True)
        wishes = [
            ("abandon", commits.abandoning(owner), let_go),
            ("forget", only(v.Forget()), let_go),
        ]
        for account in accounts:
            call = (f"call {cloud.wishes}", owner, account)
            order = v.Order(owner, LONG, max(cloud.key_seconds - 300.0, 0.0))
            ensure = v.Ensure(call[0], account, order)
            begun = cloud.mark(theirs, protected=True)._replace(calls=cloud.calls | {call})
            wishes += [("ensure", only(ensure), begun), ("stop", only(v.Stop(account)), cloud)]
            wishes.append(("wake", only(v.Ensure("", account, None)), cloud))
            visible = [it.id for it in cloud.live if it.account == account]
            if held in ("", *visible) or account == scene.state(box, owner).account:
                sends = commits.deleting(scene, owner, v.Delete(held, account))
                asked = cloud.mark(lambda it, held=held: it.id == held, condemned=True)
                wishes.append(("delete", sends, asked))
            for id in visible:
                sends = commits.taking(scene, owner, id, v.Adopt(id, account))
                after = let_go.mark(lambda it, id=id: it.id == id, protected=True, excused=True)
                wishes.append(("adopt", sends, after))
        for verb, sends, after in wishes:
            if verb in verbs:
                yield Outcome(sends, after, note=f"{verb} for {owner}")


def calls_end(scene):
    """A call may fail at any moment, if only by its timeout."""
    for call in sorted(scene.world.calls):
        id, owner, account = call
        state, cloud = scene.state(box, owner), scene.world
        cloud = cloud._replace(calls=cloud.calls - {call})
        if state.request and state.request.status == "met":
            given = cloud.mark(lambda it, state=state: it.id == state.box_id, protected=True)
            sends = [Send(box, owner, v.HandOver(state.box_id))]
            yield Outcome(sends, given, note=f"{id} returns the box")
        sends = commits.deleting(scene, owner, v.RollBack(state.box_id, account, id))
        yield Outcome(sends, cloud, fault=True, note=f"{id} fails, and rolls back")
        yield Outcome([Send(box, owner, v.GiveUp(id))], cloud, fault=True, note=f"{id} gives up")


def unfit(scene):
    return accidents(scene, ("expiring", "failing to stop"))


def accidents(scene, phases=("stopped", "failed", "gone")):
    for it in scene.world.live:
        for phase in phases if it.phase == "ready" else ():
            after = scene.world.mark(lambda other, it=it: other == it, phase=phase)
            yield Outcome(world=after, fault=True, note=f"{it.id} is {phase} by itself")


def no_owner_gets_two_boxes(scene):
    owners = [it.made_for for it in scene.world.live if not it.excused]
    return len(owners) == len(set(owners))


def no_box_is_lost_track_of(scene):
    states = scene.states(box).values()
    known = {it.box_id for it in states} | {it.create.key for it in states if it.create}
    return all(it.excused or it.id in known or it.key in known for it in scene.world.live)


def no_box_has_two_owners(scene):
    held = [it.box_id for it in scene.states(box).values() if it.box_id]
    return len(held) == len(set(held))


def all_is_done(scene):
    return not scene.pending() and all(it.phase != "deleting" for it in scene.states(box).values())


EVERY_VERB = ("ensure", "stop", "wake", "delete", "adopt", "abandon", "forget")


def model(
    wishes,
    verbs=("ensure",),
    troubles=(),
    owners=("ada",),
    accounts=("ours",),
    trial=False,
    changes=(calls_end,),
    waits=(),
    key_seconds=DAY,
):
    def step(effect: v.BoxEffect, attempt, scene):
        for name in (None, *troubles):
            it = Provider(scene, effect.account, attempt.key, trial, TROUBLES.get(name))
            if isinstance(effect, v.SendStop):  # It waits, and the provider's retry gets through.
                stuck = (effect.box_id, "failing to stop")
                it.cloud = it.cloud.mark(lambda b, s=stuck: (b.id, b.phase) == s, phase="stopped")
            result = _finish(Steps(it, lambda: scene.now).take(effect, attempt, _Engine(scene)))
            if isinstance(result, v.NoteSeen) and result.phase == "ready":
                fit = [b.id for b in it.cloud.live if b.phase == "ready"]
                assert effect.box_id in fit, "a box that is about to stop is called ready"
            yield Outcome(result, it.cloud, fault=bool(name), note=name or "")

    def release(effect: ReleaseResource, attempt, scene):
        it = Provider(scene, effect.resource.identity, "")
        deleter = Deleter(it, lambda: scene.now)
        sends = _finish(deleter.release(effect.resource, attempt, _Engine(scene)))
        released = Send(cleanup, attempt.key, NoteReleased(effect.lease, effect.resource))
        yield Outcome([released, *sends], it.cloud)

    def outlive(effect: OutliveHolder, attempt, scene):
        raise AssertionError("a deletion has no holder")

    def users(scene):
        return _users(scene, owners, accounts, verbs) if scene.world.wishes else ()

    handlers = [Handler(it, retry=Retry(attempts=2)) for it in (step, release, outlive)]
    return Model(
        MACHINES,
        World(Cloud(wishes, key_seconds=key_seconds), handlers, [users, *changes]),
        commands=[],
        invariants=[no_owner_gets_two_boxes, no_box_is_lost_track_of, no_box_has_two_owners],
        settled=all_is_done,
        waits=waits,
    )


def everything():
    return model(
        40,
        EVERY_VERB,
        TROUBLES,
        owners=("ada", "bob"),
        accounts=("ours", "theirs"),
        trial=True,
        changes=(calls_end, accidents, unfit),
        waits=[DAY],
    )
