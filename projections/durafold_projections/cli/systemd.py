"""`durafold systemd`, and the unit that it prints."""

import os
import pwd
import re
import shutil
import sys
import sysconfig

import click
from msgspec import Struct

from durafold import Refused, UsageError
from durafold.supervisor.config import procfile
from durafold_projections.cli.options import json_option, location_options
from durafold_projections.cli.supervisor import load_config
from durafold_projections.terminal import to_json

_ACCOUNT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,255}")
_BARE = re.compile(r"[\w@+=:,./-]+", re.ASCII)


@click.command()
@click.option("--user", "own", is_flag=True, help="For your own systemd: `systemctl --user`.")
@click.option("--run-as", metavar="USER", help="The account of a system unit [yours].")
@location_options
@json_option
def systemd(
    own: bool, run_as: str | None, config_file: str | None, data_dir: str | None, as_json: bool
) -> None:
    """Print a systemd unit that runs this config.

    It has readiness notification, a cgroup subtree for containment, and your present PATH.

    A --user unit goes in ~/.config/systemd/user/. systemd's timeouts for start and stop are
    extended while the supervisor answers, so the config's own apply. One process's OOM kill leaves
    the others running, and so does a proxy that can't listen. The unit is not restarted after a
    wrong config or a damaged log.
    """
    if own and run_as is not None:
        raise UsageError("a --user unit runs as its user: leave out --run-as")
    if run_as is not None and not _ACCOUNT.fullmatch(run_as):
        raise UsageError(f"--run-as: {run_as[:300]!r} can't be the name of a user")
    checked = load_config(config_file, data_dir)
    if checked.plan.settings.containment.root is not None:
        click.echo("durafold: remove cgroup_root from the config: systemd hands one over", err=True)
    file = os.path.abspath(procfile.chosen(config_file))
    folder = os.path.dirname(file)
    path = os.environ.get("PATH", os.defpath).split(os.pathsep)
    service = Service(
        name="durafold-"
        + (re.sub(r"[^A-Za-z0-9_.]+", "-", os.path.basename(folder))[:64].strip("-") or "app"),
        folder=folder,
        program=_program(),
        options=["-c", file, *([] if data_dir is None else ["--data-dir", checked.data_dir])],
        data_dir=checked.data_dir,
        path=os.pathsep.join(dict.fromkeys(filter(os.path.isabs, path))),
        account=None if own else run_as or _own_account(),
    )
    text = unit(service)
    sys.stdout.write(
        to_json({"name": f"{service.name}.service", "unit": text}) + "\n" if as_json else text
    )


def _program() -> str:
    """As it was called: a symbolic link, such as `current`, is to be followed at each start."""
    if os.path.basename(sys.argv[0]) == "durafold":
        return os.path.abspath(sys.argv[0])
    if found := shutil.which("durafold", path=sysconfig.get_path("scripts")):
        return found
    raise Refused("not_installed", "a unit needs the `durafold` command: install the package")


def _own_account() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


class Service(Struct, frozen=True):
    name: str
    folder: str
    program: str
    options: list[str]
    """Those that tell each verb where to work."""
    data_dir: str
    path: str
    account: str | None
    """None in a unit of the user's own systemd."""


def unit(service: Service) -> str:
    _require_writable(service)
    program = _word(service.program)
    options = " ".join(_word(it.replace("$", "$$")) for it in service.options)
    system = service.account is not None
    lines = [
        "[Unit]",
        f"Description=durafold in {_text(service.folder)}",
        *(["Wants=network-online.target", "After=network-online.target"] if system else []),
        f"RequiresMountsFor={_word(service.data_dir)}",
        "",
        "[Service]",
        "Type=notify",
        *([f"User={service.account}"] if system else []),
        f"WorkingDirectory={_text(service.folder)}",
        f"Environment={_word(f'PATH={service.path}')}",
        f"ExecStart={program} up {options}",
        f"ExecReload={program} up -d {options}",
        f"SyslogIdentifier={service.name}",
        "# durafold gives each process a cgroup of its own, below the unit's.",
        "Delegate=yes",
        "# SIGTERM goes to durafold alone, which stops the processes in order.",
        "KillMode=mixed",
        "OOMPolicy=continue",
        "Restart=on-failure",
        "RestartSec=1",
        "# A wrong config and a damaged log don't get better by themselves.",
        "RestartPreventExitStatus=2 3",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if system else 'default'}.target",
    ]
    return "\n".join(lines) + "\n"


def _require_writable(service: Service) -> None:
    for text in (service.folder, service.program, *service.options, service.data_dir, service.path):
        if not text.isprintable():
            raise UsageError(
                f"a unit can't hold {text!a}: it has a control character, or is not UTF-8"
            )
    if service.folder.endswith((" ", "\\")):
        raise UsageError(f"systemd can't work in {service.folder!r}: rename the folder")
    if re.search(r"""["'\\$]""", service.program):
        raise UsageError(
            "systemd runs no program with a quote, a backslash or a $ in its path: "
            f"install durafold elsewhere than at {service.program}"
        )


def _text(text: str) -> str:
    return text.replace("%", "%%")


def _word(text: str) -> str:
    if _BARE.fullmatch(text):
        return text
    return '"' + _text(text).replace("\\", "\\\\").replace('"', '\\"') + '"'
