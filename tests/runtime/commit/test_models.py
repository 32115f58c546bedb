"""A pydantic model comes back as it went in, or is refused with its field's path."""

import dataclasses
import enum
from collections import Counter
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pytest

pytest.importorskip("pydantic")

import pydantic.dataclasses
import typing_extensions
from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    IPvAnyAddress,
    IPvAnyInterface,
    IPvAnyNetwork,
    JsonValue,
    PositiveInt,
    PrivateAttr,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    model_serializer,
)

from durafold import (
    Command,
    DefinitionError,
    Effect,
    Event,
    Machine,
    State,
    Stranded,
    Timer,
    UnstorableEvent,
    Upcaster,
)
from durafold.blocking import open_engine
from durafold.flows import Run, flow
from durafold.reading import read
from durafold.testing import Model, Outcome, World, check, explore
from tests.support.programs import program
from tests.support.shop import (
    Card,
    ConfirmPosted,
    Invoice,
    Login,
    Order,
    Place,
    Post,
    pay,
    purchase,
    shop,
)
from tests.support.stored import entries_in, exported, load
from tests.support.values import LISBON, Put, define

T = TypeVar("T")
LATE = datetime(2027, 10, 31, 1, 30, tzinfo=LISBON, fold=1)


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Swapped(BaseModel):
    one: int = Field(alias="other")
    other: int = Field(alias="one")


class Masked(BaseModel):
    text: str

    @field_serializer("text")
    def stars(self, text):
        return "***"

    @model_serializer
    def nothing(self):
        return {}

    @computed_field
    @cached_property
    def length(self) -> int:
        return len(self.text)


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str = ""


class Private(BaseModel):
    count: int = 0
    _double: int = PrivateAttr(0)

    def model_post_init(self, context):
        self._double = 2 * self.count


class Growing(BaseModel):
    count: int

    def model_post_init(self, context):
        self.count += 1


class Cat(BaseModel):
    model_config = ConfigDict(frozen=True)
    name: str = ""


class Dog(BaseModel):
    name: str = ""


class Kitten(Cat):
    pass


class Page(BaseModel, Generic[T]):
    items: list[T]


class Tree(BaseModel):
    children: "list[Tree]" = []


class ByValue(BaseModel):
    model_config = ConfigDict(use_enum_values=True)
    given: Size
    left: Size = Size.SMALL


class Rich(BaseModel):
    at: AwareDatetime | None = None
    url: HttpUrl | None = None
    paths: list[Path] = []
    address: IPv4Address | None = None
    count: PositiveInt = 1
    size: Literal[Size.SMALL] = Size.SMALL
    data: dict[str, JsonValue] = {}
    seen: dict[str, int] = {}
    price: Decimal = Decimal(0)
    ratio: float = 0.0
    raw: bytes = b""
    id: UUID = Field(default_factory=uuid4)


class Host(BaseModel):
    addresses: list[IPvAnyAddress]
    interface: IPvAnyInterface
    network: IPvAnyNetwork | None
    zone: ZoneInfo


@dataclasses.dataclass
class Basket:
    cat: Cat
    at: datetime


class Both(NamedTuple):
    cat: Cat
    raw: bytes


class Named(TypedDict):
    cat: Cat


class Tagged(msgspec.Struct, tag=True, array_like=True, frozen=True):
    pet: Cat | Dog


def changed(model, **attributes):
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def portrait(value):
    """All that a value holds, as text. It shares nothing with the engine's own comparison."""
    if isinstance(value, BaseModel):
        fields = {name: getattr(value, name) for name in type(value).model_fields}
        rest = value.model_extra, sorted(value.model_fields_set), value.__pydantic_private__
        return repr((type(value), portrait(fields), rest))
    if isinstance(value, dict):
        return repr((type(value), [(key, portrait(it)) for key, it in value.items()]))
    if isinstance(value, (list, tuple)):
        return repr((type(value), list(map(portrait, value))))
    return repr(value)


def keeping(kind, version=1, convert=None):
    """A machine whose state has the value of its last event."""
    held = define(Event, "Held", [("value", kind)], version=version)
    holder = define(State, "Holder", [("value", kind | None, None)])

    def decide(state, command: Put, ctx):
        return [held(command.value)]

    def evolve(state, event: held):
        return holder(event.value)

    upcasters = [Upcaster(held, 1, convert)] if convert else []
    return Machine("holder", holder, decide, evolve, upcasters=upcasters)


def put(location, machine, value):
    with open_engine(location, [machine]) as engine:
        return engine.send(machine, "k", Put(value)).state.value


def stored(location, machine):
    with open_engine(location, [machine]) as engine:
        return engine.state(machine, "k").value


KEPT = {
    "a validator that is not idempotent": (Order, Order(customer="Ada")),
    "aliases": (Swapped, Swapped(one=1, other=2)),
    "serializers and computed fields": (Masked, Masked(text="plain")),
    "extra fields": (Open, Open(name="a", more=[1, {"b": None}], seen=Counter("aa"))),
    "a private attribute that is derived": (Private, Private(count=2)),
    "a field that is set to its default": (list[Dog], [Dog(), Dog(name="")]),
    "a tagged union": (Annotated[Card | Invoice, Field(discriminator="kind")], Card(lastFour="1")),
    "a union of look-alikes": (list[Cat | Dog | Kitten | int], [Dog(), Kitten(), 1, Cat()]),
    "a generic": (Page[Cat], Page[Cat](items=[Cat(name="Tom")])),
    "a root": (RootModel[dict[int, Cat]], RootModel[dict[int, Cat]]({2: Cat(), 1: Cat()})),
    "recursion": (Tree, Tree(children=[Tree(children=[Tree()])])),
    "enums by value": (ByValue, ByValue(given=Size.LARGE)),
    "a set": (frozenset[Cat], frozenset([Cat(name="Tom")])),
    "a dataclass": (Basket, Basket(Cat(), LATE)),
    "other records": (tuple[Both, Named], (Both(Cat(), b"\xff"), {"cat": Cat()})),
    "zones and addresses of either version": (
        Host,
        Host(addresses=["::1", "10.0.0.1"], interface="10.0.0.1/8", network="::/64", zone=LISBON),
    ),
    "a struct": (Tagged, Tagged(Dog())),
    "pydantic's own types": (
        Rich,
        changed(
            Rich(at=LATE, url="https://a.example", paths=["/a"], address="10.0.0.1", raw=b"\xff"),
            data={"a": [1, None, 2.0]},
            seen=Counter("ab"),
            price=Decimal("1.50"),
            ratio=-0.0,
        ),
    ),
}


@pytest.mark.parametrize(("kind", "value"), KEPT.values(), ids=KEPT)
def test_a_model_comes_back_from_the_log_and_from_a_base(tmp_path, caplog, kind, value):
    machine = keeping(kind)
    assert portrait(put(tmp_path, machine, value)) == portrait(value)
    assert portrait(read(tmp_path, [machine]).state(machine, "k").value) == portrait(value)
    with open_engine(tmp_path, [machine]) as engine:
        engine.compact()
    assert portrait(stored(tmp_path, machine)) == portrait(value)
    assert not caplog.records  # It was not kept as events.


REFUSED = {
    r"Held.value holds a Kitten, which would not": (Cat, Kitten()),
    r"Held.value holds a Page, which would not": (Page[int], Page(items=[1])),
    r"Held.value._double is private": (Private, changed(Private(), _double=7)),
    r"Held.value.count holds an int that would come back": (Growing, Growing(count=1)),
    r"Held.value.name: Expected `str`, got `int`": (Dog, changed(Dog(), name=1)),
    r"Held.value: Object missing required field `customer`": (Order, Order.model_construct()),
    r"Held.value.ratio holds nan": (Rich, Rich(ratio="nan")),
    r"Held.value.url holds a URL with a password": (Rich, Rich(url="https://a:hunter2@b.example")),
    r"Held.value.model_extra\['key'\] holds a SecretStr": (Open, Open(key=SecretStr("hunter2"))),
    r"Held.value.model_extra\['pair'\] holds a tuple": (Open, Open(pair=(1, 2))),
    r"Held.value holds a Login, which would not": (Any, Login(password="hunter2")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_not_come_back_is_refused_at_the_send(tmp_path, message):
    kind, value = REFUSED[message]
    with pytest.raises(UnstorableEvent, match=message) as refusal:
        put(tmp_path, keeping(kind), value)
    assert "hunter2" not in str(refusal.value)
    assert entries_in(tmp_path) == []


UNFIT = {
    "Login.password holds a SecretStr, and secrets are never stored": list[Login],
    "User.hash has exclude=True": create_model("User", hash=(str, Field(exclude=True))),
    "a BaseModel could be of any class": BaseModel,
    "union of types that look alike": Cat | dict[str, str],
    "union of models that have the same name": Cat | create_model("Cat"),
    "Odd.value holds a complex": create_model("Odd", value=(complex, 0)),
    "Odd.value can't be stored as JSON": create_model("Odd", value=(str | UUID, "")),
    "has keys that JSON can't": dict[Cat, int],
}


@pytest.mark.parametrize("message", UNFIT)
def test_what_can_never_be_stored_is_refused_at_definition(message):
    with pytest.raises(DefinitionError, match=message):
        keeping(UNFIT[message])


@pydantic.dataclasses.dataclass
class Validated:
    cvc: str = Field(exclude=True)


@dataclasses.dataclass
class ByDefault(Generic[T]):
    cvc: T = Field(exclude=True)  # noqa: RUF009


@dataclasses.dataclass
class ByMetadata:
    cvc: str = dataclasses.field(metadata={"exclude": True})


class ByAnnotation(typing_extensions.TypedDict):
    cvc: NotRequired[Annotated[str, Field(exclude=True)]]


@dataclasses.dataclass
class Around:
    cat: Cat
    inner: dict[str, ByAnnotation]


@pytest.mark.parametrize("kind", [Validated, ByDefault[str], ByMetadata, ByAnnotation, Around])
def test_an_excluded_field_is_refused_in_any_record_within_a_model_or_not(kind):
    with pytest.raises(DefinitionError, match=r"\.cvc has exclude=True"):
        keeping(pet(held=(list[kind] | None, None)))
    with pytest.raises(DefinitionError, match=r"\.cvc has exclude=True"):
        keeping(kind)


@pytest.mark.parametrize("kind", [Decimal, float])
def test_the_whole_default_of_an_added_field_takes_the_annotated_type(tmp_path, kind):
    put(tmp_path, keeping(old := pet()), old())
    assert repr(stored(tmp_path, keeping(pet(added=(kind, 0)))).added) == repr(kind(0))


def test_a_state_has_no_default_that_its_instances_would_share():
    def machine(default):
        def decide(state, command: Put, ctx): ...
        def evolve(state, event: define(Event, "Held", [])): ...

        return Machine("m", define(State, "Pets", [("dog", Dog, default)]), decide, evolve)

    machine(msgspec.field(default_factory=Dog))
    with pytest.raises(DefinitionError, match=r"Pets.dog can be changed in place"):
        machine(Dog())


def test_a_time_that_pydantic_has_parsed_keeps_its_offset(tmp_path):
    given = Rich(at="2027-01-01T09:00:00+05:30")
    assert put(tmp_path, keeping(Rich), given).at.isoformat() == given.at.isoformat()


def test_a_model_that_is_now_annotated_as_a_dict_reads_as_its_fields(tmp_path):
    put(tmp_path, keeping(old := pet(a=(Dog, ...), b=(Cat, ...))), old(a=Dog(), b=Cat()))
    found = stored(tmp_path, keeping(pet(a=(dict[str, Any], ...), b=(Cat, ...))))
    assert found.a == {"name": ""}


def pet(name="Pet", config=None, **fields):
    return create_model(name, __config__=config, **fields)


@pytest.mark.parametrize(("first", "later"), [(1, 2), (Cat(name="a"), Cat(name="b"))])
def test_an_added_field_keeps_its_first_default_and_is_unset(tmp_path, first, later):
    put(tmp_path, keeping(old := pet(name_=(str, ""))), old(name_="Tom"))
    for default in (first, later):
        found = stored(tmp_path, keeping(pet(name_=(str, ""), added=(type(first), default))))
        assert (found.added, found.model_fields_set) == (first, {"name_"})


def test_the_members_of_a_union_have_first_defaults_of_their_own(tmp_path):
    def kinds(**defaults):
        ages = {it: {"age": (int, defaults[it])} if it in defaults else {} for it in "ab"}
        return [pet(it, kind=(Literal[it], it), **ages[it]) for it in "ab"]

    put(tmp_path, keeping(alone := kinds()[1]), alone())
    assert stored(tmp_path, keeping(kinds(b=2)[1])).age == 2
    one, other = kinds(a=1, b=3)
    assert stored(tmp_path, keeping(one | other)) == other(age=2)


EXTRAS = ConfigDict(extra="allow")
MISFITS = {
    "unknown field `age`": (pet(age=(int, 1))(), pet(config=EXTRAS, years=(int, 0))),
    "extra field `age`": (pet(config=EXTRAS)(age=1), pet()),
    "id was not stored": (pet()(), pet(id=(UUID, Field(default_factory=uuid4)))),
    "fit no one of Cat | Dog": (Dog(), Cat | Dog),
}


@pytest.mark.parametrize("message", MISFITS)
def test_no_stored_field_is_dropped_or_made_up(tmp_path, message):
    value, kind = MISFITS[message]
    put(tmp_path, keeping(type(value)), value)
    with pytest.raises(Stranded) as error:
        stored(tmp_path, keeping(kind))
    assert message in str(error.value)


def test_an_upcaster_renames_a_field_of_a_model(tmp_path):
    put(tmp_path, keeping(old := pet(at=(datetime, ...))), old(at=LATE))
    new = keeping(pet(due=(datetime, ...)), 2, lambda it: {"value": {"due": it["value"]["at"]}})
    assert repr(stored(tmp_path, new).due) == repr(LATE)


def test_models_pass_through_handlers_the_index_a_flow_and_an_export(front, location, tmp_path):
    order = Order(customer="Ada", payment=Card(lastFour="4242"))
    attempts = []

    def post(effect: Post, attempt):
        attempts.append((attempt.idempotency_key, effect.order.customer, list(effect.body["to"])))
        return ConfirmPosted()

    async def scenario():
        async with front.open(location, [shop]) as engine:
            await front.call(engine.send(shop, "k", Place(order, Login(password="hunter2"))))
            (owed,) = engine.pending_effects()
        async with front.open(location, [shop, purchase], handlers=[post, pay]) as engine:
            state = await front.call(engine.wait(shop, "k", lambda state: state.posted))
            state.order.tags.append("mine")
            assert engine.state(shop, "k").order.tags == []
            page = await front.call(engine.find(shop, where={"order.customer": "Dr Ada"}))
            assert list(page.states) == ["k"]
            await front.call(engine.send(purchase, "p", purchase.start(order)))
            run = await front.call(engine.wait(purchase, "p", lambda run: run.done))
            assert run.result == [order.payment, Invoice(days=9)]
        assert attempts == [(owed.idempotency_key, "Dr Ada", ["ada"])]

    front.run(scenario)
    export = exported(location)
    assert b"hunter2" not in export
    load(tmp_path / "copy", export)
    assert read(tmp_path / "copy", [shop]).state(shop, "k").order.payment == order.payment


def test_nobody_who_holds_a_model_can_change_the_state_through_it(tmp_path):
    machine, dog = keeping(Dog), Dog(name="Rex")
    with open_engine(tmp_path, [machine]) as engine:
        records = engine.subscribe()
        receipt = engine.send(machine, "k", Put(dog))
        for it in (dog, receipt.state.value, receipt.events[0].value, next(records).event.value):
            it.name = "changed"
        assert engine.state(machine, "k").value.name == "Rex"


def test_an_effect_keeps_its_key_when_its_model_gains_a_field(tmp_path):
    def owing(kind):
        base, ship = keeping(kind), define(Effect, "Ship", [("value", kind)])

        def pending(state) -> list[ship]:
            return [ship(state.value)] if state.value else []

        return Machine("holder", base.state, base.decide, base.evolve, pending)

    keys = []
    for kind in (pet(tags=(set[str], ...)), pet(tags=(set[str], ...), age=(int, 0))):
        with open_engine(tmp_path, [machine := owing(kind)]) as engine:
            engine.send(machine, "k", Put(kind(tags=set("abc"))))
            keys += [it.idempotency_key for it in engine.pending_effects()]
    assert keys == keys[:1] * 2


def test_a_timer_takes_a_command_with_a_model(tmp_path):
    class Ring(Command):
        dog: Dog

    class Named(Event):
        name: str

    class Alarm(State):
        name: str = ""

    def decide(state, command: Ring, ctx):
        return [Named(command.dog.name)]

    def evolve(state, event: Named):
        return Alarm(event.name)

    def pending(state) -> list[Timer]:
        return [Timer(0, Ring(Dog(name="rung")))] if state.name == "set" else []

    with open_engine(tmp_path, [alarm := Machine("a", Alarm, decide, evolve, pending)]) as engine:
        engine.send(alarm, "k", Ring(Dog(name="set")))
        engine.wait(alarm, "k", lambda state: state.name == "rung")


@pytest.mark.thorough
def test_the_checkers_make_up_models_that_are_valid():
    def post(effect: Post, attempt, scene):
        yield Outcome(ConfirmPosted())

    payments = set()

    def note(scene):
        if order := scene.state(shop, "a").order:
            payments.add(getattr(order.payment, "days", 7) >= 7 and order.payment.kind)

    explore(Model([shop], World(0, [post]), invariants=[note]))
    assert payments == {"card", "invoice"}
    check(Model([shop], World(0, [post])), histories=2, steps=10)
    explore(Model([purchase]))


def test_the_explorer_makes_up_zones_and_addresses():
    zones = set()

    @flow
    async def visit(run: Run, host: Host) -> None:
        zones.add(host.zone.key)

    explore(Model([visit]))
    assert "UTC" in zones


@pytest.mark.thorough
def test_pydantic_is_not_imported_for_those_who_do_without_it(tmp_path):
    code = """
        import sys
        from durafold.blocking import open_engine
        from tests.support.machines import journal, write
        with open_engine(sys.argv[1], [journal]) as engine:
            engine.send(journal, "k", write("one"))
        say([name for name in sys.modules if "pydantic" in name])
    """
    with program(code, tmp_path) as process:
        assert process.stdout.read().strip() == "[]"
