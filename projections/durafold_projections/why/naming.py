"""From the name that a user typed to the instances that it means."""

import itertools

from durafold.core import notices
from durafold.core.errors import Refused
from durafold.core.indexing import spell_text
from durafold.kits.box.registry import registry
from durafold.log.table.cache import Cache
from durafold.supervisor.alert.model import alert
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.process.model import process
from durafold.supervisor.process.rules import family
from durafold.supervisor.release.model import KEY as RELEASES
from durafold.supervisor.release.model import release
from durafold.supervisor.restart.model import restart
from durafold.supervisor.spelling import nearest
from durafold.words.base import Subject
from durafold_projections.history.replay import built_in
from durafold_projections.history.stored import Present, instances
from durafold_projections.why.explaining import Inquiry

_NEAR_KEYS = 1000


def subjects(inquiry: Inquiry, name: str, machine: str | None) -> list[Subject]:
    keyed, erased = _keyed(inquiry, name, machine)
    if keyed and not any(built_in(it.machine) for it in keyed):
        return keyed  # A program's log is spared the search for the supervisor's names.
    processes = _processes(inquiry, name) if machine in (None, process.name) else []
    found = [
        *processes,
        *(_releases(inquiry, name) if machine in (None, release.name) else ()),
        *(it for it in keyed if not (processes and it.machine == process.name)),
    ]
    if machine is None:
        # A process's output has the same key, and is a topic of its own.
        found = [it for it in found if it.machine != "output"] or found
        found = _with_restarts(inquiry, found) if processes else found
        found = found or _by_role(inquiry, name)
    if machine in (None, "box") and all(it.machine == registry.name for it in found):
        entry = inquiry.states(registry).get(name)
        found = [Subject("box", entry.owner)] if entry and entry.owner else found
    if not (found := found or erased):
        raise _unknown(inquiry, name, machine)
    return list(dict.fromkeys(found))


def _with_restarts(inquiry: Inquiry, found: list[Subject]) -> list[Subject]:
    """A rolling restart is shown after its replicas, unless it has gone through."""
    rolls = inquiry.states(restart)
    names = (family.split(it.key)[0] for it in found if it.machine == process.name)
    news = [name for name in names if name in rolls and rolls[name].phase != "done"]
    others = (it for it in found if it.machine != restart.name)
    return [*others, *(Subject(restart.name, name) for name in news)]


def _by_role(inquiry: Inquiry, name: str) -> list[Subject]:
    if name == owner.name:
        return _keyed(inquiry, KEY, owner.name)[0]
    if name in (alert.name, "alerts"):
        return [Subject(alert.name, key) for key, it in inquiry.states(alert).items() if it.on]
    latest = _release_ids(inquiry)[-1:] if name in (release.name, "deploy") else []
    return [Subject(release.name, RELEASES, id) for id in latest]


def _release_ids(inquiry: Inquiry) -> list[str]:
    return [it.id for state in inquiry.states(release).values() for it in state.releases]


def _releases(inquiry: Inquiry, name: str) -> list[Subject]:
    return [Subject(release.name, RELEASES, name)] if name in _release_ids(inquiry) else []


def _keyed(inquiry: Inquiry, key: str, machine: str | None) -> tuple[list[Subject], list[Subject]]:
    """The instances that have that key, and those that had it until they were erased."""
    history, gone = inquiry.history(machine, key), set[str]()
    history.on_entries = lambda some: gone.update(e.machine for e in some if e.type in notices.GONE)
    history.advance(inquiry.seq)
    names = [name for name, it in history.fold.tables.items() if key in it.instances]
    return [Subject(it, key) for it in names], [Subject(it, key) for it in sorted(gone - {*names})]


def _processes(inquiry: Inquiry, name: str) -> list[Subject]:
    """A name covers its replicas, in each release that still has any; or else in the last."""
    states = inquiry.states(process)
    keys = [key for key in states if name in _names(key)]
    present = [key for key in keys if states[key].spec or states[key].run]
    last = [key for key in keys if family.release_of(key) == family.release_of(keys[-1])]
    return [Subject(process.name, key) for key in sorted(present or last, key=family.split)]


def _names(key: str) -> set[str]:
    """Replica 0 has the bare name if it was running when it was scaled."""
    split = [family.split(it) for it in (key, family.plain(key))]
    return {key, *(name for name, _ in split), *(f"{name}#{number}" for name, number in split)}


def _unknown(inquiry: Inquiry, name: str, machine: str | None) -> Refused:
    known = [it for it in MACHINES if machine in (None, it.name)]
    keys = [key for it in known for key in inquiry.states(it)]
    if machine in inquiry.names and not known:
        keys = Present(inquiry.source, [machine]).read(lambda it: _keys_near(it, machine, name))
    near = nearest(
        name,
        [*keys, *_release_ids(inquiry), *(family.split(family.plain(it))[0] for it in keys)],
    )
    advice = f"Did you mean {near!r}?" if near else "`durafold list MACHINE` lists the instances."
    what = "nothing" if machine is None else f"no instance of {machine[:80]!r}"
    where = (
        "in this log" if inquiry.seq >= inquiry.source.last_seq() else f"up to event {inquiry.seq}"
    )
    return Refused("unknown_instance", f"{what} {where} is named {name[:200]!r}. {advice}")


def _keys_near(cache: Cache, machine: str, name: str) -> list[str]:
    """The first of all, and the first that begin as it does."""
    starts = ("", spell_text(name)[:-2])
    each = (itertools.islice(instances(cache, machine, after=it), _NEAR_KEYS) for it in starts)
    return [key for some in each for key, _ in some if key != name]
