"""What a newcomer gets wrong is answered with what to do about it."""

import asyncio
import contextlib
import re

import pytest

import durafold
import durafold.aio
from durafold import (
    Command,
    DefinitionError,
    Effect,
    Event,
    Handler,
    Machine,
    MachineFault,
    Retry,
    State,
    Timer,
    UnstorableEvent,
    UsageError,
    WaitTimeout,
)
from durafold.blocking import open_engine
from durafold.testing import Model, given


class Invoice(State):
    issued: bool = False


class Issue(Command):
    pass


class Issued(Event):
    pass


class Mail(Effect):
    pass


def decide(state, command: Issue, ctx):
    return [Issued()]


def evolve(state, event: Issued):
    return Invoice(True)


def pending(state) -> list[Mail]:
    return [Mail()] if state.issued else []


invoice = Machine("invoice", Invoice, decide, evolve, pending)


def test_the_engine_for_trio_points_an_asyncio_program_to_its_own(tmp_path):
    async def main():
        async with durafold.open_engine(tmp_path / "data", [invoice]):
            pass

    with pytest.raises(UsageError, match=r"use durafold\.aio\.open_engine"):
        asyncio.run(main())
    assert not (tmp_path / "data").exists()


def test_a_wait_that_times_out_says_that_the_handlers_were_left_out(tmp_path):
    with open_engine(tmp_path, [invoice]) as engine:
        with pytest.raises(WaitTimeout, match=r"within 0 s$"):
            engine.wait(invoice, "a", lambda state: False, timeout=0)
        engine.send(invoice, "a", Issue())
        with pytest.raises(WaitTimeout, match=r"Mail is pending, .* without invoice's handlers"):
            engine.wait(invoice, "a", lambda state: False, timeout=0)


def test_a_name_is_not_taken_for_its_machine_nor_a_dict_for_handlers(tmp_path):
    with open_engine(tmp_path, [invoice]) as engine, pytest.raises(UsageError, match="its name"):
        engine.send("invoice", "a", Issue())
    with pytest.raises(UsageError, match="a list of handlers"):
        open_engine(tmp_path, [invoice], handlers={Mail: print}).__enter__()


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (Issue, "returned the class Issue, not a command"),
        (Issued(), "returned an Issued, not a command"),
        ([Issue()], "a list with an Issue in it: return one command"),
    ],
)
def test_a_wrong_result_of_a_handler_is_named_in_the_log(tmp_path, result, said):
    def mail(effect: Mail, attempt):
        return result

    handler = Handler(mail, retry=Retry(attempts=1))
    with open_engine(tmp_path, [invoice], handlers=[handler]) as engine:
        engine.send(invoice, "a", Issue())
        engine.wait(invoice, "a", lambda _: engine.pending_effects()[0].parked, timeout=60)
        assert said in engine.pending_effects()[0].error


def decide_a_class(state, command: Issue, ctx):
    return [Issued]


def evolve_to_a_class(state, event: Issued):
    return Invoice


def owe_a_class(state) -> list[Mail]:
    return [Mail] if state.issued else []


def time_a_class(state) -> list[Timer]:
    return [Timer(1.0, Issue)] if state.issued else []


@pytest.mark.parametrize(
    ("functions", "said"),
    [
        ((decide_a_class, evolve), "returned the class Issued"),
        ((decide, evolve_to_a_class), "returned the class Invoice, not an Invoice"),
        ((decide, evolve, owe_a_class), "gave the class Mail"),
        ((decide, evolve, time_a_class), "has the class Issue"),
    ],
)
def test_a_class_without_its_parentheses_is_called_a_class(tmp_path, functions, said):
    machine = Machine("invoice", Invoice, *functions)
    with open_engine(tmp_path, [machine]) as engine, pytest.raises(MachineFault, match=said):
        engine.send(machine, "a", Issue())
    with pytest.raises(AssertionError, match=said):
        given(machine).when(Issue())


class Noted(Event):
    details: dict
    tags: tuple[str, ...]


@pytest.mark.parametrize(
    ("event", "said"),
    [
        (Noted({1: 2}, ()), "Noted.details holds a dict whose contents .* annotate them exactly"),
        (Noted({}, []), "Noted.tags holds a list that would come back from the log as a tuple"),
    ],
)
def test_an_event_that_would_come_back_changed_says_how(tmp_path, event, said):
    def note(state, command: Issue, ctx):
        return [event]

    def ignore(state, event: Noted):
        return state

    machine = Machine("invoice", Invoice, note, ignore)
    with open_engine(tmp_path, [machine]) as engine, pytest.raises(UnstorableEvent, match=said):
        engine.send(machine, "a", Issue())


def test_pending_that_gives_no_list_is_told_to():
    def one(state) -> Mail | None:
        return Mail() if state.issued else None

    with pytest.raises(DefinitionError, match=r"gives None .* \[\] when nothing is owed"):
        Machine("invoice", Invoice, decide, evolve, one)


def test_an_invariant_of_a_state_is_refused_by_a_model():
    def unissued(state: Invoice):
        return not state.issued

    with pytest.raises(DefinitionError, match="unissued takes a state"):
        Model([invoice], invariants=[unissued])


async def with_a_plain_with(opening):
    with opening:
        pass


async def with_async_with(opening):
    async with opening:
        pass


async def awaited(opening):
    await opening


async def sent_to(opening):
    opening.send(invoice, "a", Issue())


@pytest.mark.parametrize(
    ("module", "statement", "wrong_statement"),
    [
        (durafold, "async with", with_a_plain_with),
        (durafold.aio, "async with", with_a_plain_with),
        (durafold.blocking, "with", with_async_with),
    ],
)
async def test_a_wrong_use_of_open_engine_is_told_the_right_one(
    tmp_path, module, statement, wrong_statement
):
    advice = f"write `{statement} {module.__name__}.open_engine(...) as engine:`"
    for misuse in (wrong_statement, awaited, sent_to):
        with pytest.raises(UsageError, match=re.escape(advice)):
            await misuse(module.open_engine(tmp_path / "data", [invoice]))
    assert not (tmp_path / "data").exists()


def test_an_unopened_engine_can_be_probed_and_put_on_an_exit_stack(tmp_path):
    opening = open_engine(tmp_path, [invoice])
    assert not hasattr(opening, "close")
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(opening).send(invoice, "a", Issue()).version == 1
