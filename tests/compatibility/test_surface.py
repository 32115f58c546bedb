"""What the last release's manual shows goes on working, or the changelog has its upgrade step."""

import re
import typing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click
import pytest

import durafold
from durafold import Command, Context, Effect, Event, Machine, State, Upcaster
from tests.compatibility import facts, literals, names, reference, stored, supervisor, surface

SLOW = pytest.param(surface.OF_A_SUPERVISOR, marks=pytest.mark.thorough)
EVERY_PART = [SLOW if it is surface.OF_A_SUPERVISOR else it for it in surface.PARTS]


@pytest.mark.parametrize("part", EVERY_PART, ids=lambda it: it.name)
def test_all_that_the_last_release_promised_is_kept_or_has_an_upgrade_step(part):
    announced = facts.announced(facts.CHANGELOG.read_text())
    assert part.read() and part.breaks(part.read(), part.derive(), announced) == []


@pytest.mark.parametrize("with_metrics", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_reference_is_up_to_date(with_metrics):
    assert reference.PAGE.read_text() == reference.page(with_metrics), "run `just docs`"


def test_the_reference_explains_each_variable():
    named = set(re.findall(r"`([A-Z_]+)`", reference.PAGE.read_text()))
    assert surface.VARIABLES.derive().keys() <= named


def test_every_code_in_a_table_of_the_manual_exists():
    tables = re.findall(r"(?im)^\| `?codes?`? \|.*\n((?:\|.*\n)+)", facts.manual())
    cells = " ".join(re.findall(r"(?m)^\|([^|]*)", "".join(tables)))
    documented = set(re.findall(r"`([a-z_]+)`", cells))
    assert len(documented) > 50 and documented - surface.CODES.derive().keys() == set()


def test_every_released_verb_with_json_has_its_fields_recorded():
    printed = surface.OF_A_LOG.read() | surface.OF_A_SUPERVISOR.read()
    flags = [it.removeprefix("durafold ") for it in surface.COMMAND.read() if it.endswith("--json")]
    assert [it for it in flags if it not in printed] == []


def test_public_signatures_mention_only_public_classes():
    public = {name.rpartition(".")[2] for name in names.exports()}
    ours = set(re.findall(r"(?m)^class ([A-Z]\w*)", "".join(literals.sources().values())))
    signatures = re.sub(r"'[^']*'", "", " ".join(surface.PYTHON.derive().values()))
    # A provider's client is its own affair.
    assert set(re.findall(r"\w+", signatures)) & ours - public == {"Program"}


@pytest.mark.parametrize("part", surface.PARTS, ids=lambda it: it.name)
def test_a_removal_is_caught(part):
    recorded = part.read()
    for name in list(recorded)[:: len(recorded) // 5]:
        present = {key: fact for key, fact in recorded.items() if key != name}
        assert part.breaks(recorded, present) == [f"{name} is gone"]


def test_a_name_a_verb_a_flag_and_a_key_that_leave_the_code_are_caught(monkeypatch, request):
    from durafold.supervisor.process import config
    from durafold_projections.cli import main, verify

    monkeypatch.setattr(durafold, "__all__", [it for it in durafold.__all__ if it != "replace"])
    monkeypatch.delattr(durafold.Retry, "backoff")
    for table, key in (main.VERBS, "demo"), (config.PROCESS, "cwd"):
        (patch := mock.patch.dict(table)).start()  # Unlike monkeypatch, it restores the order.
        request.addfinalizer(patch.stop)
        del table[key]
    kept = [it for it in verify.verify.params if "--json" not in it.opts]
    monkeypatch.setattr(verify.verify, "params", kept)
    parts = (surface.PYTHON, surface.COMMAND, surface.CONFIG)
    assert {how for it in parts for how in it.breaks(it.read(), it.derive())} >= {
        "durafold.replace is gone",
        "durafold.Retry.backoff is gone",
        "durafold demo is gone",
        "durafold verify --json is gone",
        "process.NAME.cwd is gone",
    }


SIGNATURE = "def (a: int, b: str = 'x', *, c: int = 1) -> int"


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("b: str = 'x'", "b: str = 'x', d: int = 0", None),
        ("*, c", "c", None),
        ("a: int", "a: int | str", None),
        ("a: int", "a: int = 0", None),
        ("a: int", "z: int", "no longer takes a="),
        ("a: int,", "a: int, /,", "no longer takes a="),
        ("b: str = 'x'", "d: int = 0, b: str = 'x'", "takes b in another place"),
        ("b: str = 'x', *", "*, b: str = 'x'", "takes b in another place"),
        ("c: int = 1", "c: int = 2", "has lost the default c=1"),
        ("c: int = 1", "c: int = 1, d: int", "now needs d"),
        ("a: int", "a: bool", "takes fewer types for a"),
        ("-> int", "-> int | None", "was int and is int | None"),
        ("def", "async", "was `def` and is `async`"),
    ],
)
def test_a_signature_may_only_change_so_that_old_calls_work(old, new, verdict):
    assert names.change(SIGNATURE, SIGNATURE.replace(old, new)) == verdict


@pytest.mark.parametrize("shape", ["Iterable[{}]", "Callable[[str], {}]"])
def test_what_a_parameter_yields_may_gain_types_but_not_lose_them(shape):
    few, more = (f"def (a: {shape.format(it)})" for it in ("int", "int | str"))
    assert names.change(few, more) is None
    assert names.change(more, few) == "takes fewer types for a"


def test_an_error_keeps_its_bases_and_its_code_and_a_protocol_its_members():
    recorded = surface.PYTHON.read()
    present = recorded | {
        "durafold.DiskFull": "class Error Exception",
        "durafold.DiskFull.code": "constant 'full'",
        "durafold.box.Provider.reboot": "def () -> None",
    }
    assert surface.PYTHON.breaks(recorded, present) == [
        "durafold.DiskFull is no longer a StorageError",
        "durafold.DiskFull.code is no longer 'disk_full'",
        "durafold.box.Provider.reboot is a new member of a protocol",
    ]


def test_a_flag_may_not_lose_a_choice_or_become_required():
    def verb(*parameters):
        return supervisor.command_facts(click.Command("verb", params=list(parameters)))

    old = verb(click.Option(["--by"], type=click.Choice(["a", "b"])), click.Option(["--id"]))
    new = verb(
        click.Option(["--by"], type=click.Choice(["a", "c"])),
        click.Option(["--id"], required=True),
        click.Option(["--more"]),
        click.Argument(["name"]),
    )
    assert surface.COMMAND.breaks(old, new) == [
        "durafold --by no longer takes b",
        "durafold --id is now required",
        "durafold argument-1 is new and required",
    ]


def test_codes_are_found_however_they_are_passed():
    source = """
class Gone(Error):
    code = "by_class"
class Failure(Struct):
    code: str
async def refuse(self, why, code): ...
LATE = "by_constant"
Failure("by_field" if this else LATE)
self.refuse("not_a_code", known or "by_position")
Other(code="by_keyword")
"""
    found = literals.codes_in({Path("a.py"): source})
    assert set(found) == {
        f"by_{it}" for it in ("class", "field", "constant", "position", "keyword")
    }


def record(folder, *codes, manual="a b c", changelog=""):
    part = replace(surface.CODES, derive=lambda: dict.fromkeys(codes, ""))
    return surface.record([part], folder, manual, facts.announced(changelog))


def test_a_release_promises_only_what_its_manual_shows(tmp_path):
    assert record(tmp_path, "a", "hidden") == record(tmp_path, "a", "b") == []
    assert surface.CODES.read(tmp_path) == {"a": "", "b": ""}


def test_a_release_drops_a_promised_name_only_with_an_upgrade_step(tmp_path):
    record(tmp_path, "a", "b")
    assert record(tmp_path, "b", "c") == ["codes: a is gone"]
    assert surface.CODES.read(tmp_path) == {"a": "", "b": ""}
    assert record(tmp_path, "b", "c", changelog="Catch `c`. <!-- breaks: a -->") == []
    assert surface.CODES.read(tmp_path) == {"b": "", "c": ""}


def test_no_upgrade_step_excuses_a_break_of_stored_data():
    name = "m event Made v1.kind"
    assert surface.STORED.breaks(schema(), schema({"size": (int,)}), {name}) == [f"{name} is gone"]


def schema(event=None, effect=None, version=1):
    """Of a machine whose event and effect have these fields, as `name: (type, default)`."""

    def define(name, base, fields, **options):
        body = {key: it[1] for key, it in fields.items() if len(it) > 1}
        body["__annotations__"] = {key: it[0] for key, it in fields.items()}
        return type(base)(name, (base,), body, **options)

    made = define("Made", Event, FIELDS if event is None else event, version=version)
    make = define("Make", Effect, FIELDS if effect is None else effect)
    nothing, go = define("Nothing", State, {}), define("Go", Command, {})

    def decide(state: nothing, command: go, ctx: Context): ...
    def evolve(state: nothing, event: made): ...
    def pending(state: nothing) -> list[make]:
        return []

    upcasters = [Upcaster(made, it, dict) for it in range(1, version)]
    return stored.of_machines([Machine("m", nothing, decide, evolve, pending, upcasters=upcasters)])


FIELDS = {"size": (int,), "kind": (typing.Literal["a", "b"], "a")}


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        (FIELDS | {"note": (str, "")}, None),
        (FIELDS | {"size": (int | None,)}, None),
        (FIELDS | {"kind": (typing.Literal["a", "b", "c"], "a")}, None),
        ({"size": (int,)}, "kind is gone"),
        ({"note": (str,)} | FIELDS, "note is new and required"),
        (FIELDS | {"size": (str,)}, "size no longer takes int"),
        (FIELDS | {"kind": (typing.Literal["a"], "a")}, 'kind no longer takes "b"'),
        (FIELDS | {"kind": (typing.Literal["a", "b"], "b")}, "kind has another default"),
        (FIELDS | {"kind": (typing.Literal["a", "b"],)}, "kind is now required"),
    ],
)
def test_an_event_changes_incompatibly_only_with_a_new_version_and_an_upcaster(fields, verdict):
    wanted = [f"m event Made v1.{verdict}"] if verdict else []
    assert surface.STORED.breaks(schema(), schema(fields)) == wanted
    assert surface.STORED.breaks(schema(), schema(fields, version=2)) == []


def test_an_effect_may_gain_only_a_field_that_has_a_default():
    assert surface.STORED.breaks(schema(), schema(effect=FIELDS | {"note": (str, "")})) == []
    verdicts = surface.STORED.breaks(schema(), schema(effect={"note": (str,)} | FIELDS))
    assert verdicts == ["m effect Make.note is new and required"]


def test_an_iterable_of_anything_takes_every_iterable_and_nothing_else():
    anything = "def (a: Iterable[object])"
    assert names.change("def (a: Iterable[int])", anything) is None
    assert names.change("def (a: int)", anything) == "takes fewer types for a"
    assert names.change(anything, "def (a: Iterable[int])") == "takes fewer types for a"
