"""`durafold list`."""

import types
from typing import cast

import click
from msgspec.structs import replace

from durafold import UsageError
from durafold.core import limits
from durafold.core.machine import AnyMachine
from durafold.core.queries import Query, query_of
from durafold.log.reading import open_source
from durafold.log.table import schema
from durafold.runtime.front_ends.arguments import check_name
from durafold_projections.cli.apps import app_option, load_apps
from durafold_projections.cli.machines import unknown_machine
from durafold_projections.cli.options import json_option, location_options, resolve_data_dir
from durafold_projections.cli.points import name
from durafold_projections.cli.where import conditions_of
from durafold_projections.history.built_in import built_in_of
from durafold_projections.history.replay import built_in
from durafold_projections.history.stored import Present, machine_names
from durafold_projections.listing.page import listing
from durafold_projections.listing.text import listing_json, listing_lines
from durafold_projections.text.progress import Progress
from durafold_projections.text.terminal import wants_colour

_BY_KEY = (None, "key", "-key")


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
