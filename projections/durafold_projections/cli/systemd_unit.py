"""A systemd unit that runs `durafold up`."""

import re

from msgspec import Struct

from durafold import UsageError

_BARE = re.compile(r"[\w@+=:,./-]+", re.ASCII)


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
