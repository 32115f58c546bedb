"""New classes meet the arguments, results and messages that old ones wrote."""

from datetime import datetime

import msgspec
import pytest

from durafold import Attempt, Command, DefinitionError, Stranded
from durafold.blocking import open_engine
from durafold.flows import Run, flow, step
from tests.flows.playing import Play
from tests.support.invoking import invoke
from tests.support.values import LISBON, define

LATE = datetime(2027, 10, 31, 1, 30, tzinfo=LISBON, fold=1)


def struct(name, tag=None, **fields):
    return msgspec.defstruct(name, list(fields.items()), tag=tag)


def model(name, **fields):
    pydantic = pytest.importorskip("pydantic")
    return pydantic.create_model(name, **{field: (it, ...) for field, it in fields.items()})


def renamed(fields):
    return {"due" if name == "at" else name: it for name, it in fields.items()}


def made(kind, **options):
    note = define(Command, "Note", [("value", kind)])

    @step(**options)
    def echo(attempt: Attempt, values: dict[str, list[kind]]) -> kind:
        return values["all"][0]

    @flow(receives=[note], **options)
    async def order(run: Run, value: kind) -> list[kind]:
        first = await echo({"all": [value]})
        second = (await run.receive(note)).value
        return [first, await echo({"all": [second]})]

    return order, note


def begin(location, kind, value):
    """Leaves one run finished, and one with a step to do."""
    order, note = made(kind)
    with open_engine(location, [order], handlers=order.steps) as engine:
        for key in ("finished", "running"):
            engine.send(order, key, order.start(value))
        engine.send(order, "finished", note(value))
        engine.wait(order, "finished", lambda it: it.done, timeout=60)
        engine.wait(order, "running", lambda it: it.waits[0].kind == "receive", timeout=60)
    with open_engine(location, [order]) as engine:
        engine.send(order, "running", note(value))


def assert_both_give(location, order, value):
    with open_engine(location, [order], handlers=order.steps) as engine:
        for key in ("finished", "running"):
            engine.send(order, key, order.start(value))  # A repeat.
            found = engine.wait(order, key, lambda it: it.done, timeout=60).result
            assert repr(found) == repr([value, value])


@pytest.mark.parametrize("record", [struct, model])
def test_upcast_renames_a_field_in_arguments_results_and_messages(tmp_path, record):
    old, new = record("Order", at=datetime), record("Order", due=datetime)
    begin(tmp_path, old, old(at=LATE))
    assert_both_give(tmp_path, made(new, upcast={new: renamed})[0], new(due=LATE))


def test_upcast_names_the_member_of_a_union_of_models_that_was_widened(tmp_path):
    card, gift = model("Card", code=str), model("Gift", code=str)
    begin(tmp_path, card, card(code="1"))
    upcast = {gift: renamed, card: lambda it: {"$class": "Card", **it}}
    assert_both_give(tmp_path, made(gift | card, upcast=upcast)[0], card(code="1"))


def test_upcast_gives_a_tag_to_a_struct_that_has_joined_a_union(tmp_path):
    old = struct("Card", code=str)
    card, gift = struct("Card", True, code=str), struct("Gift", True, code=str)
    begin(tmp_path, old, old("1"))
    upcast = {gift: renamed, card: lambda it: {"type": "Card", **it}}
    assert_both_give(tmp_path, made(gift | card, upcast=upcast)[0], card("1"))


def test_a_record_that_two_members_claim_is_given_to_neither():
    card, gift = model("Card", code=str), model("Gift", code=str)
    upcast = {it: lambda fields, it=it: {"$class": it.__name__, **fields} for it in (card, gift)}
    with pytest.raises(Stranded, match="can't read its arguments"):
        Play(made(card)[0], card(code="1")).pending_for(made(gift | card, upcast=upcast)[0])


Old, New = struct("Order", at=int), struct("Order", due=int)
unconverted = made(New)[0]


@pytest.mark.parametrize(
    ("upcast", "cause"),
    [
        ({}, "unknown field `at`"),
        ({New: lambda it: it["other"]}, "KeyError: 'other'"),
        ({New: lambda it: None}, "upcast= of Order must return a dict"),
    ],
)
def test_a_result_that_cannot_be_read_raises_stranded_with_the_cause(tmp_path, upcast, cause):
    begin(tmp_path, Old, Old(1))
    with open_engine(tmp_path, [order := made(New, upcast=upcast)[0]]) as engine:
        state = engine.get(order, "finished")
    with pytest.raises(Stranded, match=cause) as error:
        _ = state.result
    assert (error.value.machine, error.value.key) == ("order", "finished")


def test_verify_names_a_finished_run_whose_result_cannot_be_read(tmp_path):
    begin(tmp_path, Old, Old(1))
    said = invoke("verify", "--data-dir", tmp_path, "--app", f"{__name__}:unconverted", status=1)
    assert "finished" in str(said)


def test_the_revision_follows_upcast():
    one, other = (made(New, upcast={New: it})[0] for it in (renamed, lambda it: it))
    assert one._revision != other._revision


@pytest.mark.parametrize("upcast", [[renamed], {"Order": renamed}, {New: None}])
def test_upcast_must_be_a_dict_of_classes_and_functions(upcast):
    with pytest.raises(DefinitionError, match="upcast= takes a dict"):
        made(New, upcast=upcast)
