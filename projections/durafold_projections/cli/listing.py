"""`durafold list`, and how its `--where` is written."""

import contextlib
import datetime
import enum
import re
import types
from collections.abc import Iterator
from typing import Any, cast, get_args

import click
import msgspec
from msgspec.structs import replace

from durafold import Range, UsageError
from durafold.core import limits
from durafold.core.indexing import Field
from durafold.core.machine import AnyMachine
from durafold.core.queries import Between, Query, position_of, query_of
from durafold.log.reading import open_source
from durafold.log.table import schema
from durafold.runtime.front_ends.arguments import check_name
from durafold.supervisor.config import values
from durafold_projections.cli.apps import app_option, load_apps
from durafold_projections.cli.machines import built_in_of, unknown_machine
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.cli.points import microseconds, name
from durafold_projections.history.replay import built_in
from durafold_projections.history.stored import Present, machine_names
from durafold_projections.listing import listing, listing_json, listing_lines, with_runs
from durafold_projections.terminal import Progress, wants_colour

_BY_KEY = (None, "key", "-key")
_CONDITION = re.compile(r"\s*([\w.]+)\s*(<=|>=|==?|<|>)(.*)", re.DOTALL)
_BOUNDS = {">=": "at_least", ">": "above", "<=": "at_most", "<": "below"}
_ITEM = re.compile(r'\s*("(?:[^"\\]|\\.)*")\s*(?:,|\Z)|([^,]*)(?:,|\Z)', re.DOTALL)
_A_TIME = re.compile(r"now|.*ago|[0-9]{4}-[0-9]{2}-[0-9]{2}.*")

_Condition = frozenset[str] | Between


@click.command("list")
@click.argument("machine")
@click.option(
    "--where",
    metavar="CONDITION",
    multiple=True,
    callback=name,
    help="Of an indexed field: phase=open, phase=new,open, total=10..20 or 'total>=10'. "
    "If repeated, all must hold.",
)
@click.option("--failing", is_flag=True, help="Those with an effect that will be tried again.")
@click.option("--parked", is_flag=True, help="Those with an effect that waits for `retry`.")
@click.option("--stranded", is_flag=True, help="Those that a change of code has stranded.")
@click.option("--order-by", metavar="FIELD", help="An indexed field; -FIELD for descending [key].")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0, limits.PAGE_INSTANCES),
    default=100,
    metavar="N",
    help="The size of a page [100].",
)
@click.option("--after", metavar="CURSOR", help="Go on where the page before ended.")
@click.option("--count", is_flag=True, help="Also count all that match.")
@json_option
@app_option
@location_options
def list_(
    machine: str,
    where: tuple[str, ...],
    failing: bool,
    parked: bool,
    stranded: bool,
    order_by: str | None,
    limit: int,
    after: str | None,
    count: bool,
    as_json: bool,
    apps: tuple[str, ...],
    config_file: str | None,
    data_dir: str | None,
) -> None:
    """List a page of a machine's instances.

    Fields need the machine's code. With several of --failing, --parked and --stranded, any will do.

    In a condition, write true, false and null, an enum's value or name, a duration such as 90s, or
    a time such as 2026-03-01T14:05Z, now or '10m ago'. A time without a zone is UTC for a datetime,
    and local for a float. Text with a comma goes in double quotes. Ranges include their ends, and
    may be open: total=10..

    The next page's cursor is printed on stderr, and stays valid under writes. With -n 0, --count
    only counts. If the table of instances is far behind, this fills it first, or replays in memory
    where it may not write.
    """
    check_name("a machine's name", machine)
    given = {it.name: it for it in load_apps(apps)}
    source = open_source(resolve_data_dir(config_file, data_dir))
    code = given.get(machine) or built_in_of(source, machine)
    if code is None and machine not in (names := machine_names(source)):
        known = names | {it.machine for it in source.read_revisions().revisions}
        if machine not in known:
            raise unknown_machine(machine, known | given.keys())
    query = _query(machine, code, where, order_by, limit, after, count)
    troubles = schema.FAILING * failing | schema.PARKED * parked | schema.STRANDED * stranded
    with Progress("reading the log") as progress:
        found = Present(source, [code or machine], fills=True).read(
            lambda cache: listing(cache, machine, query, troubles), progress
        )
    if code is None:
        code, found = with_runs(source, machine, found)
    if as_json:
        print(listing_json(machine, code, found))
        return
    for line in listing_lines(machine, code, found, wants_colour()):
        print(line)
    if found.next is not None:
        click.echo(f"durafold: there are more: add --after {found.next}", err=True)
    elif limit and not found.instances and found.count is None:
        click.echo("durafold: no instance matches", err=True)


def _query(
    machine: str,
    code: AnyMachine | None,
    where: tuple[str, ...],
    order_by: str | None,
    limit: int,
    after: str | None,
    count: bool,
) -> Query:
    if code is None:
        if where or order_by not in _BY_KEY:
            raise UsageError(f"the fields of {machine} need its code: give --app MODULE:ATTR")
        code = cast(AnyMachine, types.SimpleNamespace(index=()))
    elif (where or order_by not in _BY_KEY) and not code.index and code is built_in(machine):
        raise UsageError(f"{machine} has no indexed field: see its states with --json")
    query_of(code, None, order_by, limit, None, count)
    try:
        query = query_of(code, None, order_by, limit, after, count)
    except UsageError:
        raise UsageError(
            "--after takes the cursor that the page before gave, with the same --order-by"
        ) from None
    return replace(query, conditions=conditions_of(code, where))


def conditions_of(machine: AnyMachine, texts: tuple[str, ...]) -> dict[int, _Condition]:
    """As a query has them. All hold, also where several are of one field."""
    found: dict[int, _Condition] = {}
    for text in texts:
        if (parts := _CONDITION.fullmatch(text)) is None:
            raise UsageError(
                f"--where {text[:200]}: write FIELD=VALUE, FIELD=ONE,OTHER, or a bound such as "
                "'FIELD>=VALUE', in quotes for the shell"
            )
        name, sign, rest = parts.groups()
        n = position_of(machine, name)
        try:
            wanted = _wanted(machine._indexed[n], sign, rest)
        except ValueError as error:
            raise UsageError(f"--where {text[:200]}: {error}") from None
        condition = query_of(machine, {name: wanted}, None, 0, None, False).conditions[n]
        found[n] = _both(found[n], condition) if n in found else condition
    return found


def _both(one: _Condition, other: _Condition) -> _Condition:
    if not isinstance(other, Between):
        return _both(other, one) if isinstance(one, Between) else one & other
    if isinstance(one, Between):
        return Between(max(one.low, other.low), min(one.high, other.high))
    return frozenset(it for it in one if other.low <= it < other.high)


def _wanted(field: Field, sign: str, text: str) -> Range | list[Any]:
    if sign in _BOUNDS:
        return Range(**{_BOUNDS[sign]: _bound(field, text)})
    low, dots, high = text.partition("..")
    if dots and not _takes(field, ".."):
        bounds = {"at_least": low, "at_most": high}
        return Range(**{name: _bound(field, it) for name, it in bounds.items() if it.strip()})
    return [_value(field, it) for it in _items(text)]


def _items(text: str) -> Iterator[str]:
    for found in _ITEM.finditer(text):
        yield found[1] or found[2]
        if not found[0].endswith(","):
            return


def _takes(field: Field, value: object) -> bool:
    try:
        msgspec.convert(value, field.type)
    except msgspec.ValidationError:
        return False
    return True


def _bound(field: Field, text: str) -> Any:
    if (value := _value(field, text)) is None:
        raise ValueError("null is in no range")
    return value


def _value(field: Field, text: str) -> Any:
    text = text.strip()
    if text.startswith('"'):
        try:
            text = msgspec.json.decode(text, type=str)
        except ValueError:
            raise ValueError("a value in double quotes must be a JSON string") from None
    elif text in ("null", "None") and _takes(field, None):
        return None
    try:
        return msgspec.convert(text, field.type, strict=False)
    except msgspec.ValidationError as error:
        for value in _other_readings(field, text):
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(value, field.type)
        raise ValueError(f"{field.name} can't be {text[:200]!r}: {error}") from None


def _other_readings(field: Field, text: str) -> Iterator[Any]:
    kinds = get_args(field.type) or [field.type]
    for kind in kinds:
        if isinstance(kind, enum.EnumMeta) and text in kind.__members__:
            yield kind[text]
    if text.lower() in ("true", "false"):
        yield text.lower() == "true"
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if datetime.datetime in kinds and text[:4].isdecimal() and text[4:5] == "-":
            yield datetime.datetime.fromisoformat(text)
        elif _A_TIME.fullmatch(text):
            seconds = microseconds(text) / 1e6
            yield from (seconds, datetime.datetime.fromtimestamp(seconds, datetime.UTC))
    with contextlib.suppress(values.Mistake, OverflowError):
        yield datetime.timedelta(seconds=values.duration(text))
