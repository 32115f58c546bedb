"""`durafold deploy` and `rollback`."""

import json
import os
import re
from typing import TYPE_CHECKING, Any

import click
import msgspec

from durafold import Refused, UsageError
from durafold_projections.cli import hold_ups
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import load_config, open_client
from durafold_projections.status import releases as render
from durafold_projections.terminal import plain

if TYPE_CHECKING:
    from durafold.supervisor.config.plan import Plan
    from durafold.supervisor.control.client import Client


def _release_id(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    from durafold.supervisor.config.plan import NAME_PATTERN

    if text is not None and not re.match(NAME_PATTERN, text):
        raise click.BadParameter(
            "use 1 to 64 ASCII letters, digits, '_', '.' or '-', with no '.' or '-' first"
        )
    return text


def _revision(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    from durafold.supervisor.release.requests import LONGEST_REVISION

    if text is None:
        return None
    if not 0 < len(text := text.strip()) <= LONGEST_REVISION or not text.isprintable():
        raise click.BadParameter(f"give 1 to {LONGEST_REVISION} characters, on one line")
    return text


@click.command()
@click.argument("path", type=click.Path(exists=True, file_okay=False))
@click.option(
    "--id",
    "release",
    callback=_release_id,
    metavar="ID",
    help="Its name [its revision, or its folder's].",
)
@click.option("--revision", callback=_revision, help="What is in the folder, such as a commit.")
@location_options
@json_option
def deploy(
    path: str,
    release: str | None,
    revision: str | None,
    config_file: str | None,
    data_dir: str | None,
    as_json: bool,
) -> None:
    """Run the config's release processes in PATH, and switch to them once they are ready.

    It starts the supervisor, if that is not running.

    Without --id, a release on record with the same folder, revision and config is used again. The
    id of an earlier release makes it active again, with the present config; the id of one that has
    served is refused with another folder or revision.

    A deploy starts the services that are new in the config. It changes none that is running, and
    leaves a stopped one stopped.
    """
    from durafold.supervisor.control.client import Client

    if not (path := os.path.realpath(path)).isprintable():
        raise UsageError(f"{path!r} can't be a release: give its folder a plain name")
    config = load_config(config_file, data_dir, strict="release")
    for warning in config.warnings:
        _say(f"durafold: {warning}")
    client = Client(config.data_dir)
    _prepare_supervisor(client, config.plan)
    plan = msgspec.to_builtins(config.plan)
    arguments = {"plan": plan, "path": path, "release": release, "revision": revision}
    _carry_out(client, "deploy", arguments, as_json)


def _prepare_supervisor(client: "Client", plan: "Plan") -> None:
    """Until there is a first release, each try also applies the rest of the config."""
    from durafold_projections.cli.outdated import current_status

    status = current_status(client, "upgrade it with `durafold up -d` first")
    if client.has_survivor() and status["active_release"]:
        return
    from durafold.supervisor.owner import data_folder
    from durafold.supervisor.owner.up_down import Switch
    from durafold.supervisor.release import plans
    from durafold_projections.cli.hosting import Host

    if status["active_release"] is None:
        plans.require_members(plan)
    Host(client, plan, detach=True)
    Switch(client).up(plan, for_deploy=True)
    if exposure := data_folder.exposure(client.data_dir):
        _say(f"durafold: {exposure}")


@click.command()
@click.argument("release", metavar="[ID]", required=False, callback=_release_id)
@location_options
@json_option
def rollback(
    release: str | None, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Go back to the release that was active before, or to the one with this ID.

    It gets the config that it was deployed with. After a crash loop was rolled back, give the ID:
    the release before is then the one that crashed.
    """
    _carry_out(open_client(config_file, data_dir), "rollback", {"release": release}, as_json)


def _carry_out(client: "Client", verb: str, arguments: dict[str, Any], as_json: bool) -> None:
    try:
        with hold_ups.of_deploy(client):
            # The id makes it safe to ask again when an owner dies over the request.
            result = client.ask(verb, id=os.urandom(16).hex(), **arguments)
    except KeyboardInterrupt:
        _say(f"durafold: the {verb} goes on without this command: `durafold status` shows it")
        raise
    if result["changed"] and result["release"].get("crash_loop"):
        raise Refused("deploy_failed", render.outcome(result))
    click.echo(json.dumps(result) if as_json else render.outcome(result))
    if skipped := render.skipped(result["release"]):
        _say(f"durafold: {skipped}")
    if names := result.get("awaiting_deploy"):
        _say(f"durafold: the config of {', '.join(names)} has changed: deploy with another --id")
    elif verb == "deploy" and not (result["changed"] or as_json):
        _say("durafold: if the code in that folder has changed, give a new --revision or --id")
    if stale := render.awaiting_restart(result):
        _say(f"durafold: {stale}")


def _say(line: str) -> None:
    click.echo(plain(line), err=True)
