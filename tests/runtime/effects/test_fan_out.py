"""An instance with many effects is followed by what changes, and keeps every guarantee."""

import random
from collections import Counter

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from durafold import (
    AttemptFailed,
    Command,
    Effect,
    Event,
    Handler,
    Machine,
    MachineFault,
    Retry,
    Send,
    State,
    open_engine,
)
from durafold.runtime.commit.pending import change_of
from durafold.runtime.effects import crowds
from durafold.runtime.effects.jobs import Job
from durafold.testing.disk import Drive
from tests.runtime.effects.test_backlog import paging
from tests.support.hosts import simulated


class Mailing(State):
    todo: tuple[int, ...] = ()
    done: tuple[int, ...] = ()


class Ask(Command):
    todo: tuple[int, ...]


class Done(Command):
    ended: tuple[int, ...]
    more: tuple[int, ...] = ()


class Asked(Event):
    todo: tuple[int, ...]


class Did(Event):
    ended: tuple[int, ...]
    more: tuple[int, ...]


class Mail(Effect):
    n: int


def decide(state, command: Ask | Done, ctx):
    return [Asked(command.todo) if isinstance(command, Ask) else Did(command.ended, command.more)]


def evolve(state, event: Asked | Did):
    if isinstance(event, Asked):
        return Mailing(event.todo, state.done)
    todo = (*(it for it in state.todo if it not in event.ended), *event.more)
    return Mailing(todo, (*state.done, event.ended[0]))


def pending(state) -> list[Mail]:
    return [Mail(it) for it in state.todo]


mailing = Machine("mailing", Mailing, decide, evolve, pending)


def ask(count):
    return Ask(tuple(range(count)))


async def finished(engine, key="k"):
    return await engine.wait(mailing, key, lambda state: not state.todo, timeout=1000)


def keys_of(engine):
    return {it.data["n"]: it.idempotency_key for it in engine.pending_effects(mailing, "k")}


numbers = st.lists(st.integers(0, 7), max_size=8)


@given(numbers, numbers, st.integers(0, 8), st.booleans())
def test_a_change_of_pending_is_the_difference_of_two_sets(before, others, gone, is_alike):
    known = {Mail(it): f"key {it}" for it in before}
    after = [it.n for n, it in enumerate(known) if n != gone] * is_alike + others
    change = change_of(mailing, "k", Mailing(tuple(after)), known)
    assert change.kept == {it: key for it, key in known.items() if it.n in after}
    assert sorted(change.closed) == sorted(key for it, key in known.items() if it.n not in after)
    assert change.new == [Mail(it) for it in dict.fromkeys(after) if it not in before]


async def test_a_result_that_another_in_its_batch_has_made_late_is_dropped(location):
    started, go = set(), trio.Event()

    async def race(effect: Mail, attempt):
        started.add(effect.n)
        if len(started) == 200:
            go.set()
        await go.wait()
        return Done((effect.n, effect.n ^ 1))

    async with open_engine(location, [mailing], handlers=[race]) as engine:
        await engine.send(mailing, "k", ask(200))
        assert sorted(it // 2 for it in (await finished(engine)).done) == list(range(100))


async def test_each_effect_runs_under_its_own_key_through_failures_and_additions(location):
    runs = {}

    async def mail(effect: Mail, attempt):
        runs.setdefault(effect.n, []).append((attempt.idempotency_key, attempt.uncertain))
        if effect.n % 10 == 0 and attempt.number == 1:
            raise AttemptFailed("busy")
        return Done((effect.n,), (effect.n + 150,) * (effect.n < 50))

    handler = Handler(mail, concurrency=7, retry=Retry(delay=0.01))
    async with open_engine(location, [mailing], handlers=[handler]) as engine:
        await engine.send(mailing, "k", ask(150))
        assert sorted((await finished(engine)).done) == list(range(200))
    assert len({it[0][0] for it in runs.values()}) == 200
    for n, its in runs.items():
        assert its == [(its[0][0], False), (its[0][0], True)][: 1 + (n % 10 == 0)]


async def test_a_command_cancels_one_of_many_and_it_comes_back_as_new_work(autojump_clock):
    running = {}

    async def mail(effect: Mail, attempt):
        running[effect.n] = attempt
        await trio.sleep(1 if effect.n == 0 else 5)
        return Done((effect.n,))

    async with simulated(Drive(), [mailing], [mail]) as engine:
        await engine.send(mailing, "k", ask(100))
        await trio.sleep(2)
        first = running[7]
        await engine.send_all([Send(mailing, "k", it) for it in (Done((7,)), Done((8,), (7,)))])
        await trio.sleep(1)
        assert first.cancelled and running[8].cancelled and not running[9].cancelled
        assert running[7].idempotency_key != first.idempotency_key
        await finished(engine)


async def test_a_commit_that_fails_leaves_many_effects_as_they_were(tmp_path):
    async with open_engine(tmp_path, [mailing]) as engine:
        await engine.send(mailing, "k", ask(100))
        before = keys_of(engine)
        with pytest.raises(MachineFault):
            await engine.send_all([Send(mailing, "k", it) for it in (Done((1,)), Done(()))])
        await engine.send(mailing, "k", Done((2,)))
        assert keys_of(engine) == {n: key for n, key in before.items() if n != 2}


async def test_one_of_many_keeps_its_key_by_its_declared_identity(autojump_clock):
    class Letter(Effect, identity=("n",)):
        n: int
        is_last: bool

    def letters(state) -> list[Letter]:
        return [Letter(it, it == state.todo[-1]) for it in state.todo]

    machine, seen = Machine("mailing", Mailing, decide, evolve, letters), {}

    async def post(effect: Letter, attempt):
        seen[effect.n] = (effect.is_last, attempt.idempotency_key)
        await trio.sleep(0.01)
        return Done((effect.n,))

    async with simulated(Drive(), [machine], [Handler(post, concurrency=1)]) as engine:
        await engine.send(machine, "k", ask(100))
        (key,) = [it.idempotency_key for it in engine.pending_effects() if it.data["n"] == 98]
        await trio.sleep(0.05)
        await engine.send(machine, "k", Done((99,)))
        await trio.sleep(2)
    assert seen[98] == (True, key)


@pytest.mark.parametrize("opening", [simulated, paging])
async def test_a_result_has_the_scheduler_look_at_no_other_effect(
    autojump_clock, monkeypatch, opening
):
    looks = Counter()

    class CountedJob(Job):
        def __getattribute__(self, name):
            looks[name] += 1
            return super().__getattribute__(name)

    async def mail(effect: Mail, attempt):
        await trio.sleep(0.01)
        return Done((effect.n,))

    async def cost(count):
        async with opening(Drive(), [mailing], [Handler(mail, concurrency=1)]) as engine:
            await engine.send_all(Send(mailing, str(it), ask(1)) for it in range(10))
            await engine.send(mailing, "k", ask(count))
            await trio.sleep(0.155)
            looks.clear()
            await trio.sleep(0.1)
            assert 10 <= len(engine.state(mailing, "k").done) <= 25
            return looks.total()

    monkeypatch.setattr("durafold.runtime.effects.comparing.Job", CountedJob)
    assert 0 < await cost(400) < 1.2 * await cost(100)


async def test_more_large_instances_than_are_followed_all_finish(autojump_clock, monkeypatch):
    monkeypatch.setattr(crowds, "MOST_FOLLOWED", 2)

    async def mail(effect: Mail, attempt):
        await trio.sleep(effect.n // 2 / 100)
        return Done((effect.n,))

    async with paging(Drive(), [mailing], [mail]) as engine:
        await engine.send_all(Send(mailing, str(it), ask(70)) for it in range(5))
        for it in range(5):
            assert sorted((await finished(engine, str(it))).done) == list(range(70))


async def test_engines_that_take_turns_leave_what_a_new_engine_reads(location):
    chance, todo, keys = random.Random(1), list(range(100)), {}
    async with open_engine(location, [mailing]) as one, open_engine(location, [mailing]) as other:
        await one.send(mailing, "k", ask(100))
        for step in range(90):
            more = tuple(range(1000 * step, 1000 * step + 40)) if step == 60 else ()
            engine, todo = chance.choice([one, one, other]), todo + list(more)
            await engine.send(
                mailing,
                "k",
                Done((todo.pop(chance.randrange(50)),), more)
                if len(todo) > 50
                else Ask(tuple(todo)),
            )
            if step % 9 == 0:
                async with open_engine(location, [mailing]) as new:
                    assert list(found := keys_of(new)) == todo and found == keys_of(engine)
                    assert len(new.pending_effects()) == len(todo)
                assert all(keys.setdefault(n, key) == key for n, key in found.items())
