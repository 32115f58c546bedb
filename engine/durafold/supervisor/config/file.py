"""Finds and reads durafold.toml. Commands that need only the data folder stop here."""

import os
import re
import shlex
import tomllib
from pathlib import Path
from typing import Any

from durafold import UsageError
from durafold.os.text import decode
from durafold.supervisor.config import links

NAME = "durafold.toml"
DEFAULT_DATA_DIR = links.DEFAULT_DATA_DIR
MOST_BYTES = 1 << 20
MOST_NESTING = 64
MOST_KEY_CHARACTERS = 1024
MISTYPED_URL = 'this looks like a mistyped URL with a password: if it is a path, put "./" first'

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MOST_NESTING}}}", re.MULTILINE)


class ConfigError(UsageError):
    """The config file is missing, unreadable or has mistakes."""

    code = "bad_config"


def read_text(file: str) -> str:
    try:
        with open(file, "rb") as source:
            data = source.read(MOST_BYTES + 1)
    except FileNotFoundError:
        place = "here, and no Procfile" if file == NAME else "at that path"
        raise ConfigError(
            f"{file}: there is no config file {place}. Write one, or name it with -c FILE"
        ) from None
    except OSError as error:
        raise ConfigError(f"{file}: the config file can't be read: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ConfigError(f"{file}: a config file may have at most {MOST_BYTES:,} bytes")
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}: line {line} is not UTF-8: save the file as UTF-8") from None


def parse(file: str, text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):  # tomllib's time and memory grow with the square of a key's parts.
        raise _too_deep(file)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        hint = ". That line has a no-break space: type a plain one" if "\xa0" in line else ""
        raise ConfigError(f"{file}: this is not valid TOML: {error}{hint}") from None
    _check_limits(file, document, ())
    return document


def _check_limits(file: str, value: object, key: tuple[str, ...]) -> None:
    """So that no reader of a value meets one that Python refuses to print or to convert."""
    if len(key) > MOST_NESTING:
        raise _too_deep(file)
    if isinstance(value, dict):
        for name, item in value.items():
            if len(name) > MOST_KEY_CHARACTERS:
                raise ConfigError(
                    f"{file}: the key that starts with {name[:20]!r} is too long: "
                    f"keep to {MOST_KEY_CHARACTERS:,} characters"
                )
            _check_limits(file, item, (*key, name))
    elif isinstance(value, list):
        for item in value:
            _check_limits(file, item, (*key, key[-1]))
    elif isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise ConfigError(
            f"{file}: the number of {key[-1]!r} does not fit in 64 bits: "
            "give a smaller one, or put it in quotes if it is text"
        )


def _too_deep(file: str) -> ConfigError:
    return ConfigError(
        f"{file}: its lists or tables are nested too deeply: keep to {MOST_NESTING} levels"
    )


def is_mistyped_url(path: str) -> bool:
    """Taken for a folder, `s3//id:secret@host` would put its secret in errors and in the log."""
    return "://" not in path and re.match(r"(\w+(:/|//))?[^/:]*:[^/]*@", path) is not None


def resolve_path(file: str, path: str) -> str:
    """A path in the config starts at the config file's folder."""
    folder = os.path.realpath(os.path.dirname(file))
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def resolve_data_dir(file: str, path: str) -> str:
    """Like `resolve_path`, but the result stays the same when a link to the config moves."""
    data_dir = resolve_path(file, path)
    if os.path.isabs(os.path.expanduser(path)):
        return data_dir
    place = links.Place(os.path.dirname(file), data_dir)
    if settled := place.settled():
        return settled
    for rival in place.rivals():
        theirs = os.path.join(rival.folder, os.path.basename(file))
        if _may_be_one_app(file, theirs):
            raise ConfigError(f"{file}: {_second_supervisor(rival, theirs, data_dir)}")
    return place.fresh()


def _may_be_one_app(file: str, other: str) -> bool:
    """Only two configs that have no name of a process or an instance in common are not."""
    names = []
    for it in (file, other):
        try:
            document = parse(it, read_text(it))
        except ConfigError:
            return os.path.exists(file)
        tables = (document.get(table) for table in ("process", "instance"))
        names.append({name for table in tables if isinstance(table, dict) for name in table})
    return not all(names) or bool(names[0] & names[1])


def _second_supervisor(rival: links.Rival, theirs: str, data_dir: str) -> str:
    link, running = rival.link.path, shlex.quote(str(rival.data_dir))
    if rival.folder.is_relative_to(link):
        return (
            f"the supervisor of the releases behind {link} is running: use -c "
            f"{shlex.quote(theirs)}. For a second one, use --data-dir"
        )
    home = shlex.quote(str(rival.link.home(Path(data_dir))))
    own = f"ln -s {shlex.quote(data_dir)}" if os.path.isdir(data_dir) else "mkdir"
    return (
        f"a supervisor is running in {running}, where {link} may have led before. If it is this "
        f"config's, run `ln -s {running} {home}`, and keep that release until you have moved "
        f"the data folder to the place of that link. For a second supervisor, run `{own} {home}`"
    )


def peek(file: str | None) -> dict[str, Any]:
    """As much of the config as says where the supervisor is.

    A running supervisor must stay within reach when its config has been broken or removed.
    """
    file = file or NAME
    if os.path.basename(file) == NAME and not os.path.lexists(file):
        if os.path.isdir(resolve_data_dir(file, DEFAULT_DATA_DIR)):
            return {}
        if file == NAME:
            from durafold.supervisor.config import procfile  # It imports this module.

            if procfile.find():
                return {}
            raise ConfigError(
                f"there is no {NAME} here, and no Procfile: name a config with -c FILE, "
                "or a data folder with --data-dir DIR"
            )
    text = read_text(file)
    try:
        return parse(file, text)
    except ConfigError:
        line = re.search(r"""^[ \t]*["']?data_dir\b.*\n?""", text, re.MULTILINE)
        if line is None:
            return {}
        try:
            return parse(file, line[0])
        except ConfigError:
            pass
        raise


def find_data_dir(file: str | None) -> str:
    value = peek(file).get("data_dir", DEFAULT_DATA_DIR)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ConfigError(f'{file or NAME}: data_dir: give a path, such as "{DEFAULT_DATA_DIR}"')
    if is_mistyped_url(value):
        raise ConfigError(f"{file or NAME}: data_dir: {MISTYPED_URL}")
    return value if "://" in value else resolve_data_dir(file or NAME, value)


def find_control_path(file: str | None) -> str | None:
    control = peek(file).get("control")
    path = control.get("path") if isinstance(control, dict) else None
    return resolve_path(file or NAME, path) if isinstance(path, str) and "\0" not in path else None
