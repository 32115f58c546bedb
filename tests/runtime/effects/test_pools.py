"""Handlers that serve only some of their effects, and failures that a machine hears of."""

import pytest
import trio

from durafold import (
    AttemptFailed,
    Command,
    Context,
    DefinitionError,
    Effect,
    Event,
    Handler,
    Machine,
    Refused,
    Retry,
    State,
    open_engine,
)
from durafold.runtime.effects import claims, comparing


class Chore(State):
    place: str = ""
    notes: tuple[str, ...] = ()


class Move(Command):
    place: str
    note: str = ""


class Moved(Event):
    place: str
    note: str


class Work(Effect):
    place: str


def decide(state: Chore, command: Move, ctx: Context) -> list[Moved]:
    if command.place == "nowhere":
        raise Refused("nowhere")
    return [Moved(command.place, command.note)]


def evolve(state: Chore, event: Moved) -> Chore:
    return Chore(event.place, state.notes + (event.note,) * bool(event.note))


def pending(state: Chore) -> list[Work]:
    return [Work(state.place)] if state.place else []


chore = Machine("chore", Chore, decide, evolve, pending)


def worker(name, pool):
    async def work(effect: Work, attempt):
        if effect.place == "slow":
            await trio.sleep_forever()
        return Move("", name)

    return Handler(work, pool=pool)


def only(*places):
    return lambda effect: effect.place if effect.place in places else None


async def done_by(engine, key, place=None):
    if place:
        await engine.send(chore, key, Move(place))
    return (await engine.wait(chore, key, lambda it: not it.place, timeout=30)).notes[-1]


async def test_the_first_handler_that_names_a_pool_runs_the_effect(tmp_path):
    handlers = [worker("cook", only("kitchen")), worker("anyone", lambda effect: "house")]
    async with open_engine(tmp_path, [chore], handlers=handlers) as engine:
        assert await done_by(engine, "a", "kitchen") == "cook"
        assert await done_by(engine, "a", "garden") == "anyone"


async def test_handlers_share_an_effect_only_if_all_have_a_pool(tmp_path):
    pooled, plain = worker("cook", only("kitchen")), worker("anyone", None)
    for handlers in [pooled, plain], [plain, pooled]:
        with pytest.raises(DefinitionError, match="keep one"):
            async with open_engine(tmp_path, [chore], handlers=handlers):
                pass


async def test_a_declined_effect_is_left_to_an_engine_that_takes_it(tmp_path):
    async with open_engine(tmp_path, [chore], handlers=[worker("cook", only("kitchen"))]) as one:
        await one.send(chore, "a", Move("garden"))
        async with open_engine(tmp_path, [chore], handlers=[worker("gardener", only("garden"))]):
            assert await done_by(one, "a") == "gardener"


@pytest.mark.parametrize("alone", [False, True])
async def test_a_busy_pool_delays_no_effect_of_another_in_its_shard(tmp_path, alone):
    def pool(place):
        return lambda it: None if it.place != place else Handler.ALONE if alone else place

    slow, quick = worker("slow", pool("slow")), worker("quick", pool("garden"))
    async with (
        open_engine(tmp_path, [chore], handlers=[slow], close_timeout=0) as one,
        open_engine(tmp_path, [chore], handlers=[quick]) as two,
    ):
        await one.send(chore, "a", Move("slow"))
        neighbour = next(k for k in map(str, range(99)) if same_shard(k, "a"))
        assert await done_by(two, neighbour, "garden") == "quick"


def same_shard(one, other):
    return claims.shard_of("chore", one) == claims.shard_of("chore", other)


@pytest.mark.parametrize("at_first", [None, "not a name", ZeroDivisionError])
async def test_a_pool_that_declines_or_fails_is_asked_again(tmp_path, monkeypatch, at_first):
    monkeypatch.setattr(comparing, "_ASK_AGAIN_SECONDS", 0.01)
    asked = []

    def pool(effect):
        asked.append(effect)
        if len(asked) > 5:
            return "house"
        return 1 / 0 if at_first is ZeroDivisionError else at_first

    async with open_engine(tmp_path, [chore], handlers=[worker("at last", pool)]) as engine:
        assert await done_by(engine, "a", "garden") == "at last"
    assert len(asked) > 5


async def history_of_a_failure(tmp_path, on_failure):
    async def fail(effect: Work, attempt):
        raise AttemptFailed("rain")

    handler = Handler(fail, retry=Retry(attempts=1), on_failure=on_failure)
    async with open_engine(tmp_path, [chore], handlers=[handler]) as engine:
        await engine.send(chore, "a", Move("garden"))
        await engine.wait(chore, "a", lambda _: all(it.parked for it in engine.pending_effects()))
        entries = [it for chunk in engine._ledger.store.reader(1).chunks() for it in chunk]
        return [(it.type, it.commit or it.seq) for it in entries], engine.state(chore, "a").notes


async def test_the_command_for_a_failure_is_committed_along_with_it(tmp_path):
    history = await history_of_a_failure(tmp_path, lambda effect, text: Move(effect.place, text))
    assert history == ([("Moved", 2), ("durafold.EffectParked", 2)], ("rain",))


async def test_a_machine_may_give_an_effect_up_when_it_hears_of_the_failure(tmp_path):
    history = await history_of_a_failure(tmp_path, lambda effect, text: Move("", text))
    assert history == ([("Moved", 2)], ("rain",))


@pytest.mark.parametrize("on_failure", [lambda *_: Move("nowhere"), lambda *_: 1 / 0])
async def test_a_failure_is_recorded_even_if_its_command_can_not_be(tmp_path, on_failure):
    assert await history_of_a_failure(tmp_path, on_failure) == ([("durafold.EffectParked", 2)], ())
