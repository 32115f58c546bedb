"""An operator's verdict covers the doubt that was shown, and no other."""

import subprocess
import sys
from pathlib import Path

from durafold import Command, Effect, Event, Machine, State, replace
from durafold.blocking import open_engine


class Order(State):
    total: int = 0
    done: tuple[str, ...] = ()


class Place(Command):
    total: int


class Finish(Command):
    step: str


class Placed(Event):
    total: int


class Finished(Event):
    step: str


class Charge(Effect):
    total: int


class Bill(Effect):
    total: int


class Screen(Effect):
    pass


def decide(state, command: Place | Finish, ctx):
    return [Placed(command.total) if isinstance(command, Place) else Finished(command.step)]


def evolve(state, event: Placed | Finished):
    if isinstance(event, Placed):
        return Order(event.total)
    return replace(state, done=(*state.done, event.step))


def charging(state) -> list[Charge]:
    return [Charge(state.total)] if state.total and "charge" not in state.done else []


def screening_large_orders(state) -> list[Screen | Bill]:
    if not charging(state):
        return []
    return [Screen()] if state.total >= 100 and not state.done else [Bill(state.total)]


old = Machine("order", Order, decide, evolve, charging)
new = Machine("order", Order, decide, evolve, screening_large_orders)


def handlers(keys):
    def bill(effect: Bill, attempt):
        keys.append(attempt.idempotency_key)
        return Finish("charge")

    def screen(effect: Screen, attempt):
        return Finish("screen")

    return [bill, screen]


def settle(folder, *arguments):
    command = [Path(sys.executable).with_name("durafold"), "settle", "order", *arguments]
    return subprocess.run([*command, "--data-dir", folder], capture_output=True, text=True)


def next_doubt(records):
    """Also returns at a charge, so that a missing doubt fails the test and does not hang it."""
    return next(
        it.type
        for it in records
        if it.type == "durafold.InstanceStranded" or it.event == Finished("charge")
    )


def test_a_charge_that_is_not_the_screen_may_still_be_the_bill(tmp_path):
    with open_engine(tmp_path, [old]) as engine:
        engine.send(old, "17", Place(100))
        [first] = engine.pending_effects(old, "17")
    keys = []
    with open_engine(tmp_path, [new], handlers=handlers(keys)) as engine:
        records = engine.subscribe()
        next_doubt(records)
        assert settle(tmp_path, "--different").returncode == 0
        assert next_doubt(records) == "durafold.InstanceStranded"
        assert settle(tmp_path, "--same").returncode == 0
        engine.wait(new, "17", lambda state: "charge" in state.done, timeout=60)
    assert keys == [first.idempotency_key]


def test_one_verdict_is_refused_for_doubts_of_several_kinds(tmp_path):
    with open_engine(tmp_path, [old]) as engine:
        engine.send(old, "small", Place(1))
        engine.send(old, "large", Place(100))
    with open_engine(tmp_path, [new], handlers=handlers([])) as engine:
        records = engine.subscribe()
        next_doubt(records)
        next_doubt(records)
        refused = settle(tmp_path, "--same")
        assert refused.returncode != 0
        assert "Charge against Screen in 'large'" in refused.stderr
        assert len(engine.stranded(new)) == 2
