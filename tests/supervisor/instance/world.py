"""Two supervisors, "east" and "west", that both have one host, and a network between them.

They share a log here only so that one explorer sees both: no commit touches both keys, and each
learns of the other through requests that may be delayed, repeated or overtaken.

A database is a number, the count of the writes in it, and that is its transaction id too, plus 1.
A spoiled replica has the right transaction id and none of the writes, and only a restore shows it.

The app is an instance of the real process machine, which the real reactions follow.
"""

from typing import NamedTuple

from durafold import Refused, Send, replace
from durafold.kits.cleanup.model import cleanup
from durafold.supervisor.instance import vocabulary as v
from durafold.supervisor.instance.reactions import REACTIONS
from durafold.supervisor.instance.rules import moves
from durafold.supervisor.instance.state import (
    APP_PREFIX,
    Failure,
    Match,
    Setup,
    Wait,
    is_here,
    needs_claim,
    outcome_of,
    phase,
)
from durafold.supervisor.owner.model import owner
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.testing import Model, Outcome, World

EAST, WEST = "east", "west"
OTHER = {EAST: WEST, WEST: EAST}
TROUBLE = Failure("replica_error", "no")
ONCE = p.Policy(restart="never")


class Site(NamedTuple):
    local: int = 0
    """Like `replica` and `staged`, a transaction id: 0 means that there is no such copy."""
    replica: int = 0
    staged: int = 0
    label: str | None = None
    litestream: bool = False
    claim: bool = False
    spoiled: bool = False
    rebuilt: int = 0
    """A new replica that is not yet in the old one's place."""

    @property
    def restorable(self):
        return min(self.replica, 1) if self.spoiled else self.replica


class Earth(NamedTuple):
    east: Site = Site()
    west: Site = Site()
    acknowledged: int = 0
    """The id of the latest write that a client was told of."""
    on_the_way: frozenset = frozenset()
    """Requests, with the name of the supervisor that they are for."""
    shared: bool = False
    """Both have one store."""

    def at(self, key, **changes):
        in_the_store = {"replica", "spoiled", "staged", "label"}
        stored = {it: changes[it] for it in changes.keys() & in_the_store}
        other = getattr(self, OTHER[key])._replace(**stored if self.shared else {})
        return self._replace(**{key: getattr(self, key)._replace(**changes), OTHER[key]: other})


def setup_of(key, added=None):
    return Setup("spec", idle_timeout=1.0, store=key, added=added)


def _survey(cycle, earth, key, site):
    replica, staged = (v.Holdings(min(it, 1), it) for it in (site.replica, site.staged))
    found = v.NoteSurveyed(
        cycle.id, bool(site.local), replica, staged, site.label, noted=site.local
    )
    if earth.shared and getattr(earth, OTHER[key]).claim:
        yield Outcome(replace(found, claimed_by=OTHER[key]))
    else:
        yield Outcome(found, earth.at(key, claim=earth.shared))


def _repair(effect, earth, key, site, app):
    cycle = effect.stint
    done, failed = v.NoteDone(cycle.id, cycle.step), v.NoteFailed(cycle.id, cycle.step, TROUBLE)
    assert not app, "the replica is compared or rebuilt while the app runs"
    earth = earth.at(key, litestream=False)
    match effect:
        case v.CompareReplica() if site.spoiled or site.replica != site.local:
            yield Outcome(v.NoteDiffered(cycle.id, cycle.step, "it differs"), earth)
        case v.CompareReplica():
            yield Outcome(v.NoteMatched(cycle.id, cycle.step, Match(site.replica, "")), earth)
        case v.RebuildReplica():
            yield Outcome(done, earth.at(key, rebuilt=site.local))
        case v.SwitchReplica():
            assert site.rebuilt == site.local, "the switch is to a replica that was not compared"
            yield Outcome(done, earth.at(key, replica=site.rebuilt, spoiled=False))
            earth = earth.at(key, replica=site.rebuilt, spoiled=True)
            yield Outcome(done, earth, fault=True, note="the store spoils it")
    yield Outcome(failed, earth, fault=True, note="cut short")


def _step(effect, earth, key, site, state, app):
    cycle = effect.stint
    done = v.NoteDone(cycle.id, cycle.step)
    failed = v.NoteFailed(cycle.id, cycle.step, TROUBLE)
    match effect:
        case v.Survey():
            yield from _survey(cycle, earth, key, site)
            yield Outcome(failed, fault=True)
        case v.VetStaging():
            yield Outcome(done if site.staged == cycle.txid else failed)
        case v.PromoteStaging():
            assert not site.litestream and not app, "a promotion meets a writer"
            yield Outcome(
                done, earth.at(key, replica=site.staged, local=site.staged, spoiled=False)
            )
            yield Outcome(failed, earth.at(key, replica=0, local=0), fault=True, note="cut short")
        case v.DropStaging():
            assert site.replica >= site.staged, "staging is dropped before it is in the replica"
            yield Outcome(done, earth.at(key, staged=0, label=None))
            yield Outcome(failed, earth.at(key, staged=min(site.staged, 1)), fault=True)
        case v.RestoreDatabase():
            assert site.local <= site.replica, "a restore overwrites newer data"
            yield Outcome(done, earth.at(key, local=site.restorable))
            yield Outcome(failed, earth.at(key, local=0), fault=True)
        case v.CheckDatabase():
            assert not (cycle.fresh and earth.acknowledged), "a fresh boot over existing data"
            yield Outcome(done, earth.at(key, local=site.local or 1))
        case v.StartReplication() | v.ConfirmLastWrite():
            last = isinstance(effect, v.ConfirmLastWrite)
            assert not (last and app), "the last write is confirmed while the app runs"
            replicated = earth.at(key, litestream=True, replica=site.local)
            yield Outcome(v.NoteReplicated(cycle.id, site.local, last), replicated)
            yield Outcome(failed, earth.at(key, litestream=True), fault=True)
            spoiled = replicated.at(key, spoiled=True)
            for report in (
                v.NoteReplicated(cycle.id, site.local, last),
                v.NoteDiffered(cycle.id, cycle.step, "it has a gap"),
            ):
                yield Outcome(report, spoiled, fault=True, note="Litestream spoils the replica")
        case v.CompareReplica() | v.RebuildReplica() | v.SwitchReplica():
            yield from _repair(effect, earth, key, site, app)
        case v.AwaitIdle():
            yield Outcome(v.NoteIdle(cycle.id))
        case v.DrainRequests():
            yield Outcome(done)
        case v.StopReplication():
            claim = site.claim and needs_claim(state, cycle)
            yield Outcome(done, earth.at(key, litestream=False, claim=claim, rebuilt=0))
        case v.RemoveLocalCopy():
            assert not site.litestream, "the local copy is removed under Litestream"
            yield Outcome(done, earth.at(key, local=0, claim=False))


def _started(generation):
    return p.NoteStarted(generation, p.Child("realm", 1, 1), 0.0, p.Watcher(1, 1))


def run_app(effect: p.ProcessEffect, attempt, scene):
    """An app that has run is forgotten as it ends, or its history would multiply the states."""
    number, removed = effect.generation.number, scene.state(process, attempt.key).spec is None
    ended = p.NoteExited(number, 0), p.NoteCleared(number)

    def commit(*commands, **options):
        return Outcome([Send(process, attempt.key, command) for command in commands], **options)

    match effect:
        case p.Spawn():
            yield Outcome(_started(number))
            yield commit(p.NoteNotStarted(number, "no"), *ended, fault=True, note="no spawn")
        case p.FindChild():
            yield Outcome(_started(number))
        case p.Watch() if not removed:
            yield commit(*ended, p.Stop("removed"), p.Forget(), fault=True, note="it is killed")
        case p.SignalTop() | p.Clear():
            yield commit(*ended, *([p.Forget()] if removed else ()))


def app_of(scene, key):
    """Its run, from before the spawn until all of it is gone."""
    return scene.state(process, APP_PREFIX + key).run


Work = (
    (v.Survey | v.VetStaging | v.PromoteStaging | v.DropStaging | v.RestoreDatabase)
    | (v.CheckDatabase | v.StartReplication | v.WatchReplication | v.AwaitIdle)
    | (v.DrainRequests | v.ConfirmLastWrite | v.StopReplication | v.RemoveLocalCopy)
    | (v.CompareReplica | v.RebuildReplica | v.SwitchReplica)
)


def build(
    instance,
    *,
    writes=2,
    wishes=("wake", "move", "cancel"),
    disk_loss=False,
    shared=False,
    reboots=False,
):
    # Only these wishes cut a launch short. Without them, a spawn within it saves many states.
    spawns_at_once = {"park", "down", "remove"}.isdisjoint(wishes)
    added = "table" if "remove" in wishes else None

    def take_step(effect: Work, attempt, scene):
        earth, key = scene.world, attempt.key
        state, app = scene.state(instance, key), app_of(scene, key)
        yield from _step(effect, earth, key, getattr(earth, key), state, app)

    def launch(effect: v.LaunchApp, attempt, scene):
        cycle, key = effect.stint, attempt.key
        waiting = v.NoteWaiting(cycle.id, cycle.step, Wait("ready", "socket"))
        earth, app = scene.world, APP_PREFIX + key
        assert getattr(earth, key).local >= earth.acknowledged, "the app starts on stale data"
        sends = [Send(process, app, p.Declare("spec", ONCE, "realm")), Send(instance, key, waiting)]
        if spawns_at_once:
            sends.append(Send(process, app, _started(scene.state(process, app).generation + 1)))
        yield Outcome(sends)
        if reboots:
            earlier = replace(waiting, wait=replace(waiting.wait, realm="an earlier boot"))
            yield Outcome([sends[0], Send(instance, key, earlier), *sends[2:]], fault=True)
        yield Outcome(v.NoteFailed(cycle.id, cycle.step, TROUBLE), fault=True)

    def converse(effect: v.OfferMove | v.HandOver | v.WithdrawMove, attempt, scene):
        """The request is put on its way by `a_request_is_sent`. This is its answer."""
        move, there = effect.move, scene.state(instance, OTHER[attempt.key])
        outcome, failed = outcome_of(there, move.id), v.NoteMoveFailed(move.id, move.step, TROUBLE)
        match effect:
            case v.OfferMove() if there.expected == move.id:
                yield Outcome(v.NoteOfferAccepted(move.id, move.target))
                yield Outcome(failed, fault=True, note="the answer never came")
            case v.OfferMove():
                refused = not _accepts(there, v.Expect(move.id, shared))
                yield Outcome(failed, fault=not refused)
            case v.HandOver() if outcome is not None:
                yield Outcome(v.NoteHandedOver(move.id) if outcome else failed)
            case v.WithdrawMove() if outcome is not None:
                yield Outcome(v.NoteWithdrawn(move.id))

    def stage(effect: v.StageCopy, attempt, scene):
        earth, move = scene.world, effect.move
        whole = earth.at(move.target, staged=getattr(earth, attempt.key).restorable, label=move.id)
        yield Outcome(v.NoteStaged(move.id, 1), whole)
        part = whole.at(move.target, staged=1)
        yield Outcome(v.NoteMoveFailed(move.id, move.step, TROUBLE), part, fault=True)

    def requests(scene):
        for key in OTHER:
            for effect in instance.pending(scene.state(instance, key)):
                match effect:
                    case v.OfferMove(move):
                        yield move.target, v.Expect(move.id, shared)
                    case v.HandOver(move, txid):
                        yield move.target, v.Arrive(move.id, txid)
                    case v.WithdrawMove(move):
                        yield move.target, v.Withdraw(move.id)

    def the_network_delivers(scene):
        earth = scene.world
        for request in requests(scene):
            yield Outcome([Send(instance, *request)])
            if request not in earth.on_the_way:
                delayed = earth._replace(on_the_way=earth.on_the_way | {request})
                yield Outcome(world=delayed, fault=True, note=f"{request} is held up")
        for request in earth.on_the_way:
            rest = earth._replace(on_the_way=earth.on_the_way - {request})
            yield Outcome([Send(instance, *request)], rest, note="late")

    def the_app_takes_a_write(scene):
        earth = scene.world
        for key in OTHER:
            site, app = getattr(earth, key), app_of(scene, key)
            if app and app.child and site.local <= writes:
                written = earth.at(key, local=site.local + 1)
                yield Outcome(world=written._replace(acknowledged=site.local + 1))

    def the_replica_is_lost(scene):
        earth = scene.world
        if disk_loss and earth.east.replica and not scene.state(instance, EAST).stint:
            yield Outcome(world=earth.at(EAST, replica=0), fault=True)

    def users(scene):
        if scene.state(instance, WEST).setup is None:
            declare = [Send(instance, key, v.Declare(setup_of(key, added))) for key in OTHER]
            yield [*declare, Send(instance, EAST, v.Wake())]
            return
        for key in OTHER:
            state = scene.state(instance, key)
            # With a store of its own, a west that is woken before any move has another database.
            involved = shared or key == EAST or state.expected or state.txid
            options = {
                "wake": v.Wake(),
                "park": v.Park(),
                "move": v.BeginMove(
                    f"{key}{len(scene.state(instance, OTHER[key]).arrivals)}"
                    f"{len(state.withdrawals)}",
                    OTHER[key],
                ),
                "cancel": v.CancelMove(),
                "remove": v.BeginRemoval(),
                "add": v.Add(setup_of(key, added)),
                "down": v.Declare(setup_of(key, added)) if state.suspended else v.Suspend(),
            }
            yield from (Send(instance, key, options[it]) for it in wishes if involved)

    def never_two_writers(scene):
        return not all(app_of(scene, key) or getattr(scene.world, key).litestream for key in OTHER)

    def no_acknowledged_write_is_lost(scene):
        sites = scene.world.east, scene.world.west
        return (
            max(max(it.local, it.restorable, it.staged) for it in sites) >= scene.world.acknowledged
        )

    def a_move_spawns_only_strictly(scene):
        states = scene.states(instance).values()
        launching = [it for it in states if it.stint and it.stint.step == "launching"]
        return all(it.stint.strict for it in launching if it.move or it.newcomer)

    def one_of_them_has_all_of_it_at_rest(scene):
        states = {key: scene.state(instance, key) for key in OTHER}
        if any(it.suspended for it in states.values()):
            return not any(it.stint for it in states.values())
        if scene.pending() or not any(it.setup or it.txid for it in states.values()):
            return not scene.pending()
        keys = [key for key, it in states.items() if is_here(it) and (it.txid or key == EAST)]
        assert len(keys) == 1 or (shared and keys)
        site = getattr(scene.world, keys[0])
        assert {phase(it) for it in states.values()} <= {"asleep", "moved"}
        assert not (app_of(scene, keys[0]) or site.litestream or site.local or site.claim)
        return disk_loss or site.restorable >= scene.world.acknowledged

    handlers = [take_step, launch, run_app, converse, stage]
    changes = [the_network_delivers, the_app_takes_a_write, the_replica_is_lost]
    invariants = [never_two_writers, a_move_spawns_only_strictly]
    return Model(
        [instance, process, cleanup, *([owner] if reboots else ())],
        World(Earth(shared=shared), [*handlers, *REACTIONS], changes),
        keys={instance: list(OTHER)},
        commands=[users],
        invariants=invariants + ([] if disk_loss else [no_acknowledged_write_is_lost]),
        settled=one_of_them_has_all_of_it_at_rest,
    )


def _accepts(state, command):
    try:
        moves.decide(state, command, "host")
    except Refused:
        return False
    return True
