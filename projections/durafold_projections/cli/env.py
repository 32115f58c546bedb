"""`durafold env`."""

import json
import os

import click

from durafold.supervisor.process import environment, launch
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import load_config, service_named
from durafold_projections.terminal import plain


@click.command()
@click.argument("name")
@location_options
@json_option
def env(name: str, config_file: str | None, data_dir: str | None, as_json: bool) -> None:
    """List the variables of a process's config that an env file overrides. No value is shown.

    It reads the files as they are now, and needs no running supervisor.
    """
    spec = service_named(load_config(config_file, data_dir), name).spec
    found = environment.build(os.environ, *launch.tables(spec), environment.Owned())
    written = {**spec.shared_env, **spec.env}
    for path in spec.env_files:
        written |= environment.read_file(path, {**os.environ, **written})
    ignored = launch.ignored(written, {})
    # A PORT that is the process's port, as a Procfile takes it from .env, is not set in vain.
    if spec.ports and {str(port) for port in spec.ports} == {written.get("PORT")}:
        ignored.remove("PORT")
    if as_json:
        files = {"env_file": spec.env_file, "env_files": spec.env_files}
        report = {"name": name, **files, "shadowed": found.shadowed, "ignored": ignored}
        click.echo(json.dumps(report))
        return
    for variable in found.shadowed:
        click.echo(plain(variable))
    if not found.shadowed:
        click.echo("no variable is set in both the config and an env file", err=True)
    if ignored:
        click.echo(f"ignored, since durafold sets them: {', '.join(ignored)}", err=True)
