"""`durafold maintenance`."""

import json
import math
import os
from typing import Any

import click

from durafold import Refused, UsageError
from durafold.supervisor.config import file as config
from durafold.supervisor.config import procfile, values
from durafold.supervisor.proxy import page_file
from durafold.supervisor.proxy.requests import LONGEST_RETRY_AFTER, MOST_NAMES, RETRY_AFTER
from durafold_projections.cli.options import json_option, location_options, seconds
from durafold_projections.cli.supervisor import open_client
from durafold_projections.status.sites import maintenance_lines


@click.command()
@click.argument("switch", metavar="on|off", type=click.Choice(["on", "off"]))
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--page", metavar="FILE", help="The page to send [the config's maintenance_page].")
@click.option(
    "--retry-after",
    type=seconds,
    metavar="DURATION",
    help=f"When clients should try again [{RETRY_AFTER}s].",
)
@location_options
@json_option
def maintenance(
    switch: str,
    names: tuple[str, ...],
    page: str | None,
    retry_after: float | None,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
) -> None:
    """Answer requests with 503 and a page, or stop doing so. The processes keep running.

    A NAME is a proxied process, or the host of an instance. Without one, it is about all requests.

    The page is UTF-8, or UTF-16 with a byte order mark. It is sent as HTML unless its name ends
    with .json or .txt. It is copied, so run `on` again after an edit.

    If a deploy renames or drops a process that is in maintenance, its routes stay closed until
    `off` with the old name, or with none. `off NAME` is refused while all requests are in
    maintenance. No request wakes an instance that is in maintenance.
    """
    if switch == "off" and (page, retry_after) != (None, None):
        raise UsageError("--page and --retry-after are for `maintenance on`")
    if len(names) > MOST_NAMES:
        raise UsageError(f"give at most {MOST_NAMES} names at once")
    if retry_after is not None and not 0 < retry_after <= LONGEST_RETRY_AFTER:
        raise UsageError(f"--retry-after: give from 1s to {LONGEST_RETRY_AFTER // 86400}d")
    client = open_client(config_file, data_dir)
    request: dict[str, Any] = {"on": switch == "on", "names": names, "id": os.urandom(16).hex()}
    if retry_after:
        request["retry_after"] = math.ceil(retry_after)
    if switch == "on" and (found := _page(page, config_file, data_dir)):
        request |= {"page": found.text, "page_type": found.type}
    try:
        result = client.ask("maintenance", **request)
    except Refused as refusal:
        if refusal.code == "unknown_command":
            why = "the running supervisor has no maintenance mode: `durafold up -d` upgrades it"
            raise Refused(refusal.code, why) from None
        raise
    said = "\n".join(maintenance_lines(result["maintenance"])) or "maintenance: off"
    click.echo(json.dumps(result) if as_json else said)


def _page(given: str | None, file: str | None, data_dir: str | None) -> page_file.Page | None:
    """Of the config, only that one key has to be sound."""
    source = "--page"
    try:
        if given is None:
            file = file or (config.locate() if data_dir is None else config.NAME)
            if procfile.is_procfile(file) or not os.path.exists(file):
                return None
            source = f"{file}: proxy.maintenance_page"
            proxy = config.parse(file, config.read_text(file)).get("proxy")
            if not isinstance(proxy, dict) or "maintenance_page" not in proxy:
                return None
            given = config.resolve_path(file, values.path(proxy["maintenance_page"]))
        return page_file.read(values.path(given))
    except values.Mistake as mistake:
        raise UsageError(f"{source}: {mistake}") from None
