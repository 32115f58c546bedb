"""Reads a Procfile into the document that a durafold.toml would give.

Every process gets the `.env` beside the Procfile and a `PORT`, as under foreman. One called
`release` is a task that must succeed before the others start, as on Heroku.

No message quotes a command: it may hold a secret.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from durafold.supervisor.config import file as config_file
from durafold.supervisor.config.file import ConfigError
from durafold.supervisor.process import environment

NAME = "Procfile"
ENV_FILE = ".env"
USUAL_PORTS = "5000-5099"

# What people, and editors that add an extension, call it.
_FILE_NAMES = (NAME, "procfile", "Procfile.txt")
_ENTRY = re.compile(r"([\w.-]+)\s*:(?!//)(.*)", re.DOTALL)
_MOST_MISTAKES = 20


def is_procfile(file: str) -> bool:
    """Procfile, Procfile.dev, dev.procfile and the like."""
    parts = os.path.basename(file).lower().split(".")
    return "procfile" in parts and parts[-1] != "toml"


def find(folder: str = "") -> str | None:
    paths = (os.path.join(folder, name) for name in _FILE_NAMES)
    return next(filter(os.path.isfile, paths), None)


def chosen(file: str | None) -> str:
    """The config to read: the one that was named, or the nearest durafold.toml or Procfile."""
    return file or config_file.locate()


def load(file: str) -> dict[str, Any]:
    text = config_file.read_text(file)
    env_file = config_file.resolve_path(file, ENV_FILE)
    # Python users often keep a virtual environment under that name.
    if os.path.isdir(env_file):
        return parse(file, text, _port(os.environ.get("PORT", "")), env_file=None)
    port = environment.read_file(env_file, os.environ).get("PORT", "").strip()
    if port and _port(port) is None:
        raise ConfigError(f"{env_file}: PORT: give a number from 1 to 65535, or remove it")
    return parse(file, text, _port(port or os.environ.get("PORT", "")))


def _port(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,5}", text) and int(text) < 65536 else None


def parse(
    file: str, text: str, port: int | None = None, env_file: str | None = ENV_FILE
) -> dict[str, Any]:
    """`port` goes to `web`, or without one to the first process that is not `release`."""
    commands = _commands(file, text)
    lasting = [name for name in commands if name != "release"]
    front = "web" if "web" in lasting else next(iter(lasting), None)
    processes = {}
    for name, command in commands.items():
        process: dict[str, Any] = {"command": command}
        if env_file is not None:
            process["env_file"] = env_file
        if name == "release":
            process["restart"] = "never"
        else:
            process["port"] = "auto"
            if name == front and port != 0:
                process["port"] = port or USUAL_PORTS
            if "release" in commands:
                process["after"] = ["release"]
        processes[name] = process
    return {"process": processes}


def _commands(file: str, text: str) -> dict[str, str]:
    commands: dict[str, str] = {}
    places: dict[str, int] = {}
    mistakes = []
    for number, line in _lines(text):
        entry = _ENTRY.fullmatch(line)
        name, command = (entry[1], entry[2].strip()) if entry else ("", "")
        if "\0" in line:
            fix = "this is not UTF-8 text: save the file as UTF-8"
        elif not entry:
            fix = "write `name: command`, such as `web: python3 app.py`, or start the line with #"
        elif not command or command.startswith("#"):
            fix = "put the command on the same line, after the colon"
        elif name in places:
            fix = f"line {places[name]} has the same name: rename one of them"
        else:
            commands[name], places[name] = command, number
            continue
        mistakes.append(f"{file}: line {number}: {fix}")
        if len(mistakes) == _MOST_MISTAKES:
            break
    if not commands and not mistakes:
        mistakes.append(f"{file}: it names no process: add a line such as `web: python3 app.py`")
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    return commands


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that say something, with their numbers. A backslash continues a line, as in a shell."""
    parts: list[str] = []
    # Ctrl-Z ends a file from DOS. The empty line at the end closes a continued one.
    lines = [*re.split(r"\r\r\n|\r\n|\r|\n", text.rstrip("\x1a")), ""]
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff\u200b").rstrip()
        if not parts:
            line = line.lstrip()
            if not line or line.startswith("#"):
                continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            parts.append(line[:-1])
        else:
            yield number - len(parts), "".join([*parts, line])
            parts = []
