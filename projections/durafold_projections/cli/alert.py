"""`durafold alert`."""

import click

from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import open_client
from durafold_projections.terminal import plain, to_json


@click.command()
@click.argument("name", required=False)
@json_option
@location_options
def alert(name: str | None, as_json: bool, config_file: str | None, data_dir: str | None) -> int:
    """Send a test message through the alert NAME, or through all of them.

    The supervisor sends it once, as it would a real one. Exit 1 if one does not arrive.
    """
    rows = open_client(config_file, data_dir).ask("alert.test", name=name)["alerts"]
    if as_json:
        print(to_json({"alerts": rows}))
    for row in () if as_json else rows:
        print(plain(f"{row['name']}: {row['error'] or 'the test message was delivered'}"))
        for line in row["output"].splitlines():
            print(plain(f"  | {line}"))
    return int(any(row["error"] for row in rows))
