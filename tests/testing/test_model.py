import datetime as dt
import enum
import uuid
from typing import Annotated, Literal

import hypothesis
import msgspec
import pytest
from msgspec import Meta

from durafold import Command, DefinitionError, Error, Handler, Send
from durafold.testing import Model, Outcome, World, explore
from durafold.testing.samples import samples
from durafold.testing.strategies import values_of
from fixtures.examples.volume import Confirm, Create, Request, volume
from tests.model import engine_workload as w
from tests.testing.examples import Go, careful, cell, create, table


def sent_by_users(model):
    return {it.command for it in explore(model, commands=2, faults=0).transitions}


def test_users_do_not_send_what_handlers_timers_and_on_failure_send():
    explore(model := w.jobs(), depth=1)
    assert model._wishes == [w.Begin, w.Cancel]
    paths = {it.after.path for it in explore(careful()).transitions}
    assert len(paths) > 1 and not paths & {"a", "b"}


def test_without_a_world_users_send_every_command():
    model = Model([volume], settled=lambda scene: True)
    assert sent_by_users(model) == {"Request", "Confirm"}


def test_commands_are_classes_values_sends_atomic_lists_or_functions_of_the_scene():
    def one_more(scene):
        yield Send(volume, "f", Request(10 + len(scene.states(volume))))

    both = [Send(volume, "x", Request(7)), Send(volume, "y", Request(8))]
    commands = [Request, Request(5), Send(volume, "s", Request(6)), both, one_more]
    model = Model([volume], commands=commands, settled=lambda scene: True)
    sizes = {it.after.size for it in explore(model, commands=2, faults=0).transitions}
    assert sizes == {1, 2, 5, 6, 7, 8, 10, 11, 12}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(msgspec.Struct, frozen=True):
    left: "Tree | None"


class Rich(Command):
    flag: bool
    mode: Literal["x", "y", "z"]
    colour: Colour
    maybe: int | None
    port: Annotated[int, Meta(gt=1024, le=2000)]
    share: Annotated[float, Meta(gt=0, lt=1)]
    even: Annotated[int, Meta(multiple_of=2)]
    name: Annotated[str, Meta(min_length=3, description="a name")]
    data: bytes
    tags: frozenset[str]
    some: Annotated[list[int], Meta(min_length=1)]
    pair: tuple[int, str]
    table: dict[str, float]
    at: dt.datetime
    id: uuid.UUID
    tree: Tree
    retries: int = 9


def stored(command):
    return msgspec.json.decode(msgspec.json.encode(command), type=Rich)


def test_the_samples_of_a_class_are_valid_and_vary_every_field():
    values = samples(Rich)
    assert len(values) < 30 and [stored(it) for it in values] == values
    for field in set(Rich.__struct_fields__) - {"tree"}:
        assert len({repr(getattr(it, field)) for it in values}) >= 2, field
    assert {it.mode for it in values} == {"x", "y", "z"}
    assert {it.retries for it in values} == {9, 1}


@hypothesis.settings(max_examples=30, derandomize=True, database=None, deadline=None)
@hypothesis.given(values_of(Rich))
@pytest.mark.thorough
def test_the_strategy_of_a_class_gives_only_valid_values(command):
    assert stored(command) == command


def test_a_class_that_no_sample_fits_is_named():
    class Odd(Command):
        code: Annotated[str, Meta(pattern="^[0-9]{4}$")]

    with pytest.raises(DefinitionError, match=r"no Odd can be made.*commands=\[Odd\(\.\.\.\)\]"):
        samples(Odd)


def two_parameters(effect: Create, attempt): ...


@pytest.mark.parametrize(
    ("define", "problem"),
    [
        (lambda: World(set()), "a world must be hashable"),
        (lambda: World(0, create), "takes a list of handlers"),
        (lambda: World(0, [two_parameters]), r"must take \(effect, attempt, scene\)"),
        (lambda: World(0, [Handler(create, pool=str)]), "has a pool"),
        (lambda: World(0, changes=[lambda: None]), r"must take \(scene\)"),
        (lambda: Model(volume), "are each a list"),
        (lambda: Model([]), "at least one machine"),
        (lambda: Model([volume], frozenset()), "must be a World, not frozenset"),
        (lambda: Model([volume], keys="db"), r"keys must be a list, such as \['db'\]"),
        (lambda: Model([volume], keys={w.job: ["a"]}), "is not one of the machines"),
        (lambda: Model([volume], keys=[], commands=[Request]), "volume, which has no keys"),
        (lambda: Model([volume], commands=[Go()]), "none of this model's machines takes a Go"),
        (lambda: Model([volume], waits=[-1]), "a wait must be 0 or more seconds"),
        (lambda: Model([cell(table())], World(0, [create])), "handler create serves Create"),
    ],
)
def test_a_badly_defined_model_is_refused_with_the_cause(define, problem):
    with pytest.raises(Error, match=problem):
        define()


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (Confirm("a"), "must be a plain function that yields each Outcome"),
        ([Confirm("a")], "must be a plain function that yields each Outcome"),
        ([Outcome(Confirm("a"), {"a"})], "in an outcome of handler, a world must be hashable"),
        ([Outcome(Go())], "an outcome of handler has a wrong result.*not Go"),
        ([Outcome(frozenset(), Confirm("a"))], "give a command, an exception or a list of Send"),
    ],
)
def test_a_handler_that_gives_something_else_than_outcomes_is_named(answer, problem):
    def handler(effect: Create, attempt, scene):
        return answer

    with pytest.raises(DefinitionError, match=problem):
        explore(Model([volume], World(0, [handler])))
