"""The steps that call `get` and `find`, whose answers the witness must once have had."""

import contextlib
import functools
import random
from collections.abc import Awaitable, Callable
from typing import Any

from durafold.core.errors import Error, Stranded
from durafold.core.indexing import spell_text
from durafold.core.machine import AnyMachine
from durafold.core.queries import Page, Query, Range, query_of
from durafold.log.instances import Fault, Instance
from durafold.log.table.rows import fields_of
from durafold.runtime.commit.batch import Name
from durafold.runtime.front_ends.engine import Engine
from durafold.testing import phrases
from durafold.testing.actor import Actor
from durafold.testing.model import Broken
from durafold.testing.simulation import Simulation, pick

_MOST_PAGES = 4


def _names(sim: Simulation) -> list[Name]:
    return sorted({*sim.witness.names(), *(it.name for it in sim.witness.erasures)})


def can_get(sim: Simulation) -> bool:
    return bool(sim.engines() and _names(sim))


def can_find(sim: Simulation) -> bool:
    return any(machine.index for it in sim.engines() for machine in it.model.machines)


def _ask(
    sim: Simulation,
    actor: Actor,
    ask: Callable[[Engine, Callable[[], list[dict[Name, Any]]]], Awaitable[None]],
) -> None:
    """`ask` is also given a function for the states that an answer may be from."""
    assert actor.engine is not None
    seen, known = sim.witness.seq, actor.engine._view.fold.seq

    def views() -> list[dict[Name, Any]]:
        sim.glance(actor)
        # What an engine died before acknowledging may be out of reach while the lock is held.
        return list(sim.witness.views(actor.model, known if sim.locked else seen))

    async def work(engine: Engine) -> None:
        with sim.reporting():
            try:
                await ask(engine, views)
            except Error as error:
                if not (actor.excuses(error) or actor.disk.dead):
                    raise Broken(f"a read fails with {type(error).__name__}: {error}") from error

    actor.call(work)


def get(sim: Simulation, engine: int, which: int) -> None:
    actor, name = pick(sim.engines(), engine), pick(_names(sim), which)
    if (machine := actor.model._named.get(name[0])) is None:
        return

    async def ask(engine: Engine, views: Callable[[], list[dict[Name, Any]]]) -> None:
        try:
            found: Any = await engine.get(machine, name[1])
        except Stranded as error:
            found = Fault(error.reason, error.problem)
        states = [it.get(name) for it in views()]
        is_stranded = isinstance(found, Fault)
        if not any(isinstance(it, Fault) if is_stranded else it == found for it in states):
            raise Broken(f"get gives {found!r} for {phrases.instance(name)}, not {states[0]!r}")

    sim.tell(f"get {phrases.instance(name)}{sim.through(actor)}")
    _ask(sim, actor, ask)


def find(sim: Simulation, engine: int, seed: int) -> None:
    actor, chance = pick(sim.engines(), engine), random.Random(seed)
    if not (indexed := [it for it in actor.model.machines if it.index]):
        return
    machine = chance.choice(indexed)
    latest = next(sim.witness.views(actor.model, sim.witness.seq))
    where = _conditions(machine, [machine.state(), *_states_of(machine, latest).values()], chance)
    order_by = chance.choice(("", "-")) + chance.choice(("key", *machine.index))
    limit = chance.choice((1, 2, 100))

    async def ask(engine: Engine, views: Callable[[], list[dict[Name, Any]]]) -> None:
        after = None
        for _ in range(_MOST_PAGES):
            page = await engine.find(
                machine, where=where, order_by=order_by, limit=limit, after=after, count=True
            )
            query = query_of(machine, where, order_by, limit, after, True)
            expected = [_answer(machine, query, _states_of(machine, it)) for it in views()]
            if _gist(page) not in map(_gist, expected) and sim.witness.is_of_one_mind(actor.model):
                raise Broken(f"find gives {page!r}, not {expected[0]!r}")
            if (after := page.next) is None:
                return

    sim.tell(f"find {machine.name} where {where}, by {order_by}{sim.through(actor)}")
    _ask(sim, actor, ask)


def _states_of(machine: AnyMachine, view: dict[Name, Any]) -> dict[str, Any]:
    return {
        key: state
        for (name, key), state in view.items()
        if name == machine.name and not isinstance(state, Fault)
    }


def _conditions(machine: AnyMachine, states: list[Any], chance: random.Random) -> dict[str, object]:
    """On none, one or two fields, with values that some of these states have."""
    where: dict[str, object] = {}
    for field in chance.choices(machine.index, k=chance.randrange(3)):
        # A nested field may be missing, and not every value can be asked for.
        with contextlib.suppress(AttributeError, Error):
            one, other = (
                functools.reduce(getattr, field.split("."), it)
                for it in chance.choices(states, k=2)
            )
            wanted = chance.choice((one, [one, other], Range(at_least=one), Range(below=one)))
            query_of(machine, {field: wanted}, None, 1, None, False)
            where[field] = wanted
    return where


def _answer(machine: AnyMachine, query: Query, states: dict[str, Any]) -> Page[Any]:
    """By looking at every state."""
    matching = sorted(
        (
            (query.place(spell_text(key), fields), key)
            for key, state in states.items()
            if (fields := fields_of(machine, Instance(state, 1))) and query.matches(fields)
        ),
        reverse=query.descending,
    )
    ahead = [it for it in matching if query.is_ahead(it[0])]
    cursor = query.cursor(ahead[query.limit - 1][0]) if len(ahead) > query.limit else None
    return Page({key: states[key] for _, key in ahead[: query.limit]}, cursor, len(matching))


def _gist(page: Page[Any]) -> object:
    return list(page.states.items()), page.next is None, page.count
