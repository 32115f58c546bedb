"""Old and new code on one log, with effects in flight. Each test runs on both stores."""

import contextlib
import functools
import operator
import threading
from typing import NamedTuple

import pytest

import durafold
from durafold import Effect, Event, Machine, Timer
from durafold.blocking import open_engine
from durafold.core import notices
from durafold.runtime.commit.batch import Batch
from durafold.runtime.commit.request import Request
from tests.support import orders
from tests.support.machines import journal, write
from tests.support.orders import (
    Cancel,
    Charge,
    Finish,
    Note,
    Order,
    Place,
    Screen,
    Thank,
    is_charged,
    version,
)
from tests.support.postgres import postgres_url  # noqa: F401
from tests.support.programs import eventually

PATIENCE = 60
plain, screened = version(), version(before=Screen)
thanking, corrected = version(beside=Thank), version(Charge, "dinner")


class Call(NamedTuple):
    machine: Machine
    order: str
    effect: Effect
    key: str
    uncertain: bool


class Shop:
    """Opens engines whose handlers note each call, and answer only while `answering` is set."""

    def __init__(self, location):
        self.location, self.calls, self.answering = location, [], threading.Event()

    def open(self, machine, handlers=True, rollback_after=0, **options):
        def work(effect, attempt):
            key = attempt.idempotency_key
            self.calls.append(Call(machine, attempt.key, effect, key, attempt.uncertain))
            while not attempt.cancelled:
                if self.answering.wait(0.005):
                    return Finish(effect.__stored_name__)
            return None

        effects = [it for it in machine.effects if it is not Timer]
        work.__annotations__["effect"] = functools.reduce(operator.or_, effects or [None])
        options |= {"rollback_after": rollback_after, "close_timeout": 0}
        given = [work] if handlers and effects else []
        return open_engine(self.location, [machine, journal], handlers=given, **options)

    def leave_in_flight(self, machine, order="o", calls=1):
        """As when the process is stopped before the provider's answer comes."""
        wanted = len(self.calls) + calls
        with self.open(machine) as engine:
            engine.send(machine, order, Place())
            eventually(lambda: len(self.calls) == wanted)

    def finish(self, machine, order="o"):
        self.answering.set()
        with self.open(machine) as engine:
            engine.wait(machine, order, lambda _: is_idle(engine, machine, order), timeout=PATIENCE)
            return engine.state(machine, order)

    def keys_of(self, name="Charge", order="o"):
        calls = [it for it in self.calls if it.order == order]
        return {it.key for it in calls if it.effect.__stored_name__ == name}


def is_idle(engine, machine, order):
    return not machine.pending(engine.state(machine, order))


@pytest.fixture(params=["folder", "postgresql"])
def shop(request, tmp_path):
    return Shop(tmp_path if request.param == "folder" else request.getfixturevalue("postgres_url"))


def stranded(engine):
    return {it.key: it.reason for it in engine.stranded()}


def settle(engine, order, same):
    def work(batch):
        notice = batch.instance(("order", order)).extra.stranded
        [key], [wanted] = notice.suspects, notice.wanted
        verdict = notices.EffectSettled("Charge", key, wanted if same else None)
        Batch.settle_doubts(batch, ("order", order), [verdict], "a test")
        return True

    engine._call(Request(work))


def test_a_step_put_in_front_of_an_effect_in_flight_leaves_it_its_key(shop):
    shop.leave_in_flight(plain)
    assert shop.finish(screened).done == ("Screen", "Charge")
    first, screen, again = shop.calls
    assert (again.key, again.uncertain) == (first.key, True) and screen.key != first.key


class WithCurrency(Effect, name="Charge"):
    total: int
    memo: str
    currency: str = "USD"


class ByTotal(Effect, name="Charge", identity=("total",)):
    total: int
    memo: str


@pytest.mark.parametrize("new", [version(WithCurrency), version(ByTotal, "dinner")])
def test_an_added_default_and_a_field_outside_the_identity_keep_the_key(shop, new):
    shop.leave_in_flight(plain)
    assert is_charged(shop.finish(new))
    assert len(shop.keys_of()) == 1 and shop.calls[1].uncertain


def test_an_effect_with_an_added_default_keeps_its_key_in_a_rollback(shop):
    with shop.open(plain):
        shop.leave_in_flight(version(WithCurrency))
    assert is_charged(shop.finish(plain)) and len(shop.keys_of()) == 1


class Debit(Effect):
    total: int
    memo: str


UNCERTAIN = {
    "another value": corrected,
    "an added field that is not at its default": version(WithCurrency, "diner", "EUR"),
    "a renamed class": version(Debit),
}


@pytest.mark.parametrize("new", UNCERTAIN.values(), ids=UNCERTAIN)
@pytest.mark.parametrize("same", [True, False])
def test_an_uncertain_match_strands_its_instance_until_it_is_settled(shop, new, same):
    shop.leave_in_flight(plain)
    shop.answering.set()
    with shop.open(new) as engine:
        eventually(lambda: stranded(engine) == {"o": "uncertain"})
        with pytest.raises(durafold.Stranded, match="durafold settle order"):
            engine.send(new, "o", Note())
        with pytest.raises(durafold.WaitTimeout, match="is stranded"):
            engine.wait(new, "o", lambda state: state.done, timeout=0.01)
        engine.send(new, "another", Place())
        engine.wait(new, "another", lambda state: state.done, timeout=PATIENCE)
        assert [it.order for it in shop.calls] == ["o", "another"]
        settle(engine, "o", same)
        engine.wait(new, "o", lambda state: state.done, timeout=PATIENCE)
        eventually(lambda: not stranded(engine))
    first, _, last = shop.calls
    assert (last.key == first.key) == same and (last.uncertain or not same)


def test_a_doubt_ends_by_itself_when_old_code_finishes_the_work(shop):
    with shop.open(plain) as old:
        old.send(plain, "o", Place())
        eventually(lambda: shop.calls)
        with shop.open(corrected) as new:
            eventually(lambda: stranded(new))
            shop.answering.set()
            new.wait(corrected, "o", is_charged, timeout=PATIENCE)
            eventually(lambda: not stranded(new))
    assert [it.machine for it in shop.calls] == [plain]


def test_a_withdrawn_effect_that_comes_back_in_another_form_gets_no_second_key(shop):
    shop.leave_in_flight(plain)
    shop.answering.set()
    with shop.open(new := version(Charge, "dinner", before=Screen)) as engine:
        eventually(lambda: stranded(engine) == {"o": "uncertain"})
        assert engine.state(new, "o").done == ("Screen",)
        settle(engine, "o", same=True)
        engine.wait(new, "o", is_charged, timeout=PATIENCE)
    assert len(shop.keys_of()) == 1


def test_work_that_new_code_has_taken_is_never_finished_by_old_code(shop):
    busy = [f"busy-{number}" for number in range(24)]
    taken = [f"taken-{number}" for number in range(24)]
    with shop.open(plain) as old:
        for order in busy:
            old.send(plain, order, Place())
        eventually(lambda: len(shop.calls) == len(busy))
        with shop.open(screened, handlers=False) as web:
            for order in taken:
                web.send(screened, order, Place())
            with shop.open(plain):  # It restarts in the middle of the rollout.
                shop.answering.set()
                for order in busy:
                    old.wait(plain, order, is_charged, timeout=PATIENCE)
                with shop.open(screened):
                    for order in taken:
                        state = web.wait(screened, order, is_charged, timeout=PATIENCE)
                        assert state.done == ("Screen", "Charge")
    assert {it.machine for it in shop.calls if it.order in taken} == {screened}


def test_an_attempt_of_old_code_may_finish_though_new_code_takes_its_instance(shop):
    with shop.open(plain) as old, shop.open(thanking, handlers=False) as web:
        old.send(plain, "o", Place())
        eventually(lambda: shop.calls)
        web.send(thanking, "o", Note())
        old.wait(plain, "o", lambda state: state.notes, timeout=PATIENCE)
        shop.answering.set()
        old.wait(plain, "o", is_charged, timeout=PATIENCE)
        assert shop.finish(thanking).done == ("Charge", "Thank")
        assert old.pending_effects() == []
    assert [(it.machine, type(it.effect)) for it in shop.calls] == [
        (plain, Charge),
        (thanking, Thank),
    ]


def test_old_codes_commands_never_restart_an_effect_that_only_new_code_has(shop):
    with shop.open(plain, handlers=False) as web, shop.open(thanking) as worker:
        worker.send(thanking, "o", Place())
        eventually(lambda: len(shop.calls) == 2)
        for _ in range(3):
            web.send(plain, "o", Note())
        shop.answering.set()
        worker.wait(thanking, "o", lambda state: len(state.done) == 2, timeout=PATIENCE)
    assert [it.uncertain for it in shop.calls] == [False, False]


def test_an_effect_that_old_code_ends_and_asks_for_again_gets_a_new_key(shop):
    with shop.open(plain, handlers=False) as old, shop.open(thanking, handlers=False) as new:
        new.send(thanking, "o", Place())
        [first] = [it.idempotency_key for it in new.pending_effects() if it.effect == "Charge"]
        old.send(plain, "o", Cancel())
        old.send(plain, "o", Place())
        shop.finish(thanking)
    assert len(shop.keys_of()) == 1 and first not in shop.keys_of()


def test_commands_that_old_code_took_before_a_rollback_strand_nothing(shop):
    newer = Machine("order", Order, orders.decide, orders.evolve, plain.pending, version=2)
    with shop.open(plain, handlers=False) as old:
        with shop.open(newer, handlers=False) as new:
            new.send(newer, "o", Place(1))
            old.send(plain, "o", Place(2))
        assert is_charged(shop.finish(plain))
    assert [it.effect.total for it in shop.calls] == [2]


def test_old_code_gives_up_a_shard_in_which_new_code_has_work(shop):
    """A timer far ahead would keep it there for good."""

    def sleeping(thank):
        def pending(state) -> list[Charge | Timer | Thank]:
            if state.total == 1:
                return [Timer(4e9, Note())]
            return [] if is_charged(state) or not state.total else [Charge(state.total, "")]

        return Machine("order", Order, orders.decide, orders.evolve, pending, version=thank)

    older, newer = sleeping(1), sleeping(2)
    with shop.open(older, handlers=False) as web, shop.open(newer, handlers=False) as new:
        for number in range(40):
            web.send(older, f"sleeper-{number}", Place(1))
        web.send(older, "o", Place())
        new.send(newer, "o", Note())
        with shop.open(older) as old:
            eventually(lambda: old._ledger.remote or len(old._ledger.claims.held) == 8)
            assert is_charged(shop.finish(newer))
    assert [it.machine for it in shop.calls] == [newer]


def test_a_rollback_runs_what_it_knows_and_rolling_forward_runs_the_rest(shop):
    with shop.open(plain):
        pass
    shop.leave_in_flight(thanking, calls=2)
    assert shop.finish(plain).done == ("Charge",)
    with shop.open(plain) as engine:
        assert [it.effect for it in engine.pending_effects()] == ["Thank"]
    assert shop.finish(thanking).done == ("Charge", "Thank")
    assert (len(shop.keys_of()), len(shop.keys_of("Thank"))) == (1, 1)


def test_old_code_waits_for_newer_code_that_has_only_just_gone(shop):
    with shop.open(plain):
        pass
    shop.leave_in_flight(thanking, calls=2)
    shop.answering.set()
    with shop.open(plain, rollback_after=3600) as engine:
        with pytest.raises(durafold.Refused, match="newer code of order"):
            engine.compact()
        with pytest.raises(durafold.WaitTimeout, match="newer code has taken it"):
            engine.wait(plain, "o", is_charged, timeout=0.5)
    with shop.open(plain, rollback_after=1) as engine:
        engine.wait(plain, "o", is_charged, timeout=PATIENCE)
        assert engine.compact() == engine.seq + 1


class Gifted(Event):
    pass


def gifting():
    def decide(state, command: Place | Finish | Note | Cancel, ctx):
        return [Gifted()] if isinstance(command, Note) else orders.decide(state, command, ctx)

    def evolve(state, event: orders.Placed | orders.Finished | orders.Cancelled | Gifted):
        return orders.evolve(state, orders.Noted() if isinstance(event, Gifted) else event)

    return Machine("order", Order, decide, evolve, plain.pending)


@pytest.mark.parametrize("compacting", [False, True])
def test_an_event_of_newer_code_strands_only_its_instance_until_that_code_is_back(shop, compacting):
    new = gifting()
    with shop.open(plain, handlers=False) as old, shop.open(new, handlers=False) as engine:
        engine.send(new, "o", Place())
        engine.send(new, "o", Note(), command_id="gift")
        engine.send(new, "o", Note())
        for attempt in (old.state, functools.partial(old.send, command=Note())):
            with pytest.raises(durafold.Stranded, match=r"event 2 \(Gifted\).*newer code"):
                attempt(plain, "o")
        old.send(journal, "k", write("goes on"))
        old.send(plain, "another", Place())
        assert list(old.states(plain)) == ["another"] and old.version(plain, "o") == 3
    shop.answering.set()
    with shop.open(plain) as engine:
        engine.wait(plain, "another", is_charged, timeout=PATIENCE)
        assert stranded(engine) == {"o": "unreadable"} and not shop.keys_of()
        eventually(lambda: engine._view.fold.tables["order"].instances["o"].extra.stranded)
        if compacting:
            engine.compact()
    with shop.open(new) as engine:
        assert engine.wait(new, "o", is_charged, timeout=PATIENCE).notes == 2
        assert engine.send(new, "o", Note(), command_id="gift").duplicate
        eventually(lambda: not stranded(engine))


@pytest.mark.parametrize("function", ["evolve", "pending"])
def test_a_function_that_raises_on_an_old_instance_strands_only_that(shop, function):
    def evolve(state, event: orders.Placed | orders.Finished | orders.Noted | orders.Cancelled):
        assert function != "evolve" or event != orders.Placed(100), "a secret"
        return orders.evolve(state, event)

    def pending(state) -> list[Charge]:
        assert function != "pending" or state.total != 100, "a secret"
        return plain.pending(state)

    shop.leave_in_flight(plain)
    shop.answering.set()
    with shop.open(new := Machine("order", Order, orders.decide, evolve, pending)) as engine:
        eventually(lambda: stranded(engine) == {"o": "failing"})
        with pytest.raises(durafold.Stranded, match=f"{function} fails .*AssertionError") as raised:
            engine.send(new, "o", Note())
        with pytest.raises(durafold.Stranded):
            engine.wait(new, "o", is_charged)
        assert "secret" not in str(raised.value)
        engine.send(new, "another", Place(1))
        engine.wait(new, "another", is_charged, timeout=PATIENCE)
    assert is_charged(shop.finish(plain)) and len(shop.keys_of()) == 1


def test_a_withdrawn_effect_keeps_its_key_through_compaction(shop):
    shop.leave_in_flight(plain)
    with shop.open(screened) as engine:
        eventually(lambda: len(shop.calls) == 2)
        engine.compact()
    assert is_charged(shop.finish(screened)) and len(shop.keys_of()) == 1


def test_code_with_no_effects_withdraws_only_those_of_what_it_takes_a_command_for(shop):
    shop.leave_in_flight(plain)
    with shop.open(bare := Machine("order", Order, orders.decide, orders.evolve)) as engine:
        engine.send(bare, "another", Note())
        assert len(engine.pending_effects()) == 1
        engine.send(bare, "o", Note())
        assert engine.pending_effects() == []
    assert is_charged(shop.finish(plain)) and len(shop.keys_of()) == 1


def test_a_timer_is_replaced_freely(shop):
    def due(at):
        def pending(state) -> list[Timer]:
            return [Timer(at, Note())] if state.total and not state.notes else []

        return Machine("order", Order, orders.decide, orders.evolve, pending)

    with shop.open(old := due(4e9)) as engine:
        engine.send(old, "o", Place())
    assert shop.finish(due(1.0)).notes == 1


def test_a_field_outside_the_identity_changes_without_a_new_key(shop):
    def pending(state) -> list[ByTotal]:
        return [ByTotal(state.total, str(state.notes))] if state.total and not state.done else []

    machine = Machine("order", Order, orders.decide, orders.evolve, pending)
    shop.leave_in_flight(machine)
    with shop.open(machine, handlers=False) as engine:
        engine.send(machine, "o", Note())
    shop.finish(machine)
    assert [it.effect.memo for it in shop.calls] == ["0", "1"] and len(shop.keys_of()) == 1


def test_two_effects_with_one_identity_are_a_fault_of_the_machine(tmp_path):
    def pending(state) -> list[ByTotal]:
        return [ByTotal(state.total, it) for it in "ab" if state.total]

    machine = Machine("order", Order, orders.decide, orders.evolve, pending)
    with (
        open_engine(tmp_path, [machine]) as engine,
        pytest.raises(durafold.MachineFault, match="have the same identity"),
    ):
        engine.send(machine, "o", Place())


@pytest.mark.parametrize("identity", ["total", ("sum",), ["total"]])
def test_an_identity_must_name_fields_of_an_effect(identity):
    with pytest.raises(durafold.DefinitionError, match="takes a tuple of its fields' names"):

        class Wrong(Effect, identity=identity):
            total: int


def test_only_leading_code_compacts_so_acknowledged_states_stay(shop):
    def evolve(state, event: orders.Placed | orders.Finished | orders.Noted | orders.Cancelled):
        return Order(notes=state.notes + 10)

    new = Machine("order", Order, orders.decide, evolve)
    with contextlib.ExitStack() as stack:
        old, engine = (stack.enter_context(shop.open(it)) for it in (plain, new))
        engine.send(new, "o", Note())
        with pytest.raises(durafold.Refused) as refused:
            old.compact()
        engine.compact()
    with shop.open(new) as engine:
        assert (refused.value.code, engine.state(new, "o").notes) == ("newer_code", 10)
