"""What the box machine needs of the engine."""

import pytest

from durafold import (
    AttemptFailed,
    Command,
    Effect,
    Event,
    Handler,
    LockUnusable,
    Machine,
    Retry,
    State,
    open_engine,
)


class Parcel(State):
    depot: str = ""


class Route(Command):
    depot: str


class Routed(Event):
    depot: str


class Deliver(Effect):
    depot: str


def decide(state, command: Route, ctx):
    return [Routed(command.depot)]


def evolve(state, event: Routed):
    return Parcel(event.depot)


def pending(state) -> list[Deliver]:
    return [Deliver(state.depot)] if state.depot else []


parcel = Machine("parcel", Parcel, decide, evolve, pending)
letter = Machine("letter", Parcel, decide, evolve, pending)


def courier(depot, attempts):
    async def deliver(effect: Deliver, attempt):
        attempts.append(attempt.uncertain)
        return Route("")

    return Handler(deliver, pool=lambda effect: depot if effect.depot == depot else None)


@pytest.mark.parametrize(("depot", "uncertain"), [("north", False), ("south", True)])
async def test_a_pooled_first_run_is_certain_only_where_it_was_committed(
    tmp_path, depot, uncertain
):
    attempts = []
    async with (
        open_engine(tmp_path, [parcel], handlers=[courier("north", attempts)]) as north,
        open_engine(tmp_path, [parcel], handlers=[courier("south", attempts)]),
    ):
        await north.send(parcel, "a", Route(depot))
        await north.wait(parcel, "a", lambda state: not state.depot, timeout=30)
    assert attempts == [uncertain]


async def test_a_wait_fails_when_the_claim_of_its_pool_is_unusable(tmp_path):
    async with open_engine(tmp_path, [parcel], handlers=[courier("north", [])]) as engine:
        await engine.send(parcel, "a", Route("north"))
        await engine.wait(parcel, "a", lambda state: not state.depot, timeout=30)
    async with open_engine(tmp_path, [parcel]) as engine:
        await engine.send(parcel, "a", Route("north"))
    [lock] = tmp_path.rglob("*parcel+north*")
    lock.rmdir() if lock.is_dir() else lock.unlink()
    lock.symlink_to(lock)
    async with open_engine(tmp_path, [parcel], handlers=[courier("north", [])]) as engine:
        with pytest.raises(LockUnusable):
            await engine.wait(parcel, "a", lambda state: not state.depot, timeout=30)


async def test_pending_effects_can_be_asked_for_by_machine_and_key(tmp_path):
    async with open_engine(tmp_path, [parcel, letter]) as engine:
        for machine, key in ((parcel, "a"), (parcel, "b"), (letter, "a")):
            await engine.send(machine, key, Route("north"))

        def found(*arguments, **options):
            return sorted(
                (it.machine, it.key) for it in engine.pending_effects(*arguments, **options)
            )

        assert found(parcel, "a") == [("parcel", "a")]
        assert found(parcel) == [("parcel", "a"), ("parcel", "b")]
        assert found(key="a") == [("letter", "a"), ("parcel", "a")]
        assert found(parcel, "unused") == []


async def test_a_wait_can_be_for_an_effect_to_be_parked(tmp_path):
    async def deliver(effect: Deliver, attempt):
        raise AttemptFailed("nobody is in")

    handler = Handler(deliver, retry=Retry(attempts=3, delay=0.001))
    async with open_engine(tmp_path, [parcel], handlers=[handler]) as engine:
        await engine.send(parcel, "a", Route("north"))
        await engine.wait(
            parcel, "a", lambda _: engine.pending_effects(parcel, "a")[0].parked, timeout=30
        )
        assert engine.pending_effects(parcel, "a")[0].failures == 3


async def test_a_log_keeps_its_id_and_no_other_log_has_it(tmp_path):
    ids = []
    for folder in ("one", "one", "other"):
        async with open_engine(tmp_path / folder, [parcel]) as engine:
            ids.append(engine.log_id)
    assert ids[0] == ids[1] != ids[2]
