"""A field that one version has and another lacks, and a default that changes later."""

import msgspec
import pytest

import durafold
from durafold import Command, Event, Machine, State, Upcaster
from durafold.blocking import open_engine
from durafold.projections import Projection, project
from tests.support.invoking import invoke
from tests.support.postgres import postgres_url  # noqa: F401

ABSENT = object()


class Put(Command):
    fields: dict


class Seen(State):
    coupons: tuple[str, ...] = ()


def version(default=ABSENT, nested=False, **options):
    """Its event, or a struct in a list within it, has `coupon` with that default."""
    fields = [("total", int), *([] if default is ABSENT else [("coupon", str, default)])]
    inner = msgspec.defstruct("Line", fields, frozen=True, **options)
    own = [("lines", tuple[inner, ...])] if nested else fields
    body = {
        "__annotations__": {it[0]: it[1] for it in own},
        **{it[0]: it[2] for it in own if it[2:]},
    }
    placed = type(Event)("Placed", (Event,), body, **({} if nested else options))

    def decide(state, command: Put, ctx):
        return [placed((inner(1, **command.fields),)) if nested else placed(1, **command.fields)]

    def evolve(state, event: placed):
        return Seen((*state.coupons, getattr(event.lines[0] if nested else event, "coupon", "-")))

    return Machine("order", Seen, decide, evolve)


SHAPES = pytest.mark.parametrize(
    "shape",
    [{}, {"nested": True}, {"nested": True, "array_like": True}, {"omit_defaults": True}],
    ids=lambda it: " ".join(it) or "plain",
)


@pytest.fixture(params=["folder", "postgresql"])
def location(request, tmp_path):
    return (
        tmp_path / "data" if request.param == "folder" else request.getfixturevalue("postgres_url")
    )


def put(location, machine, key="k", **fields):
    with open_engine(location, [machine], rollback_after=0) as engine:
        return engine.send(machine, key, Put(fields)).state.coupons


@SHAPES
def test_an_added_field_locks_old_code_out_only_where_it_is_used(location, shape):
    old, new = version(**shape), version("", **shape)
    with open_engine(location, [old]) as engine:
        put(location, new)
        put(location, new, "used", coupon="SALE")
        assert engine.send(old, "k", Put({})).state.coupons == ("-", "-")
        with pytest.raises(durafold.Stranded, match=r"`coupon`.*newer code"):
            engine.send(old, "used", Put({}))
    assert put(location, old) == ("-", "-", "-")
    assert put(location, new, "used") == ("SALE", "")


@SHAPES
def test_a_changed_default_changes_no_history(location, tmp_path, shape):
    first, second, third = (version(it, **shape) for it in (ABSENT, "", "WELCOME"))
    put(location, first)
    put(location, second)
    assert put(location, third) == ("", "", "WELCOME")
    invoke("export", tmp_path / "log.jsonl", "--data-dir", location)
    invoke("import", tmp_path / "log.jsonl", "--data-dir", tmp_path / "copy")
    assert put(tmp_path / "copy", third) == ("", "", "WELCOME", "WELCOME")
    with pytest.raises(durafold.Stranded):
        put(location, first)

    def fold(found, record):
        return third.evolve(found, record.event) if record.type == "Placed" else found

    assert project(Projection("p", Seen, fold, [third]), location).coupons == ("", "", "WELCOME")


def test_an_upcaster_is_given_an_added_field_at_its_first_default(tmp_path):
    class Placed(Event, version=2):
        code: str

    def decide(state, command: Put, ctx):
        return []

    def evolve(state, event: Placed):
        return Seen((*state.coupons, event.code))

    put(tmp_path, version())
    put(tmp_path, version("none"), coupon="SALE")
    upcaster = Upcaster(Placed, 1, lambda fields: {"code": fields["coupon"]})
    assert put(tmp_path, Machine("order", Seen, decide, evolve, upcasters=[upcaster])) == (
        "none",
        "SALE",
    )


def test_a_renamed_field_at_its_default_never_reads_as_the_others_default(tmp_path):
    class Placed(Event):
        total: int
        voucher: str = "new"

    def decide(state, command: Put, ctx):
        return []

    def evolve(state, event: Placed):
        return state

    put(tmp_path, version("old"))
    with pytest.raises(durafold.Stranded, match="unknown field `coupon`"):
        put(tmp_path, Machine("order", Seen, decide, evolve))


def test_old_code_reads_a_base_in_which_an_added_field_of_the_state_is_at_its_default(tmp_path):
    class Wider(State):
        coupons: tuple[str, ...] = ()
        vip: bool = False

    old = version()

    def decide(state, command: Put, ctx):
        return old.decide(state, command, ctx)

    def evolve(state, event: old.events[0]):
        return Wider((*state.coupons, "-"), vip=bool(state.coupons))

    put(tmp_path, old, "plain")
    put(tmp_path, old, "vip")
    with open_engine(tmp_path, [new := Machine("order", Wider, decide, evolve)]) as engine:
        engine.send(new, "vip", Put({}))
        engine.compact()
    with open_engine(tmp_path, [old], rollback_after=0) as engine:
        assert engine.send(old, "plain", Put({})).version == 2
        assert [it.key for it in engine.stranded()] == ["vip"]
        engine.compact()
    with open_engine(tmp_path, [new]) as engine:
        assert engine.state(new, "vip") == Wider(("-", "-"), vip=True)
