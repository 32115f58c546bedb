"""Finds and reads durafold.toml, and finds its data folder. Some commands need no more.

The data folder is a supervisor's identity. If the config is reached through a link, such as
`current`, a data folder inside its target would be lost when the link moves, and deleted with that
release. So it is kept beside the link. One that is inside a release all the same is reported.

The search upwards is not made for a verb that writes to a program's own log, which often lies below
a supervisor's config, nor from inside another data folder. Under `sudo`, the caller's configs are
still trusted.
"""

import contextlib
import glob
import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from durafold import UsageError
from durafold.os.text import decode
from durafold.supervisor import presence

NAME = "durafold.toml"
MOST_BYTES = 1 << 20
MOST_NESTING = 64
MOST_KEY_CHARACTERS = 1024
MISTYPED_URL = 'this looks like a mistyped URL with a password: if it is a path, put "./" first'

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MOST_NESTING}}}", re.MULTILINE)

DEFAULT_DATA_DIR = ".durafold"
_USUAL_LINK = "current"
_LEVELS = 4
"""How far above a config a link to its folder is looked for."""


class ConfigError(UsageError):
    """The config file is missing, unreadable or has mistakes."""

    code = "bad_config"


def locate() -> str:
    """The config to read if none is named: the nearest, from the current folder upwards.

    The path is relative, and is `NAME` if there is none.
    """
    from durafold.supervisor.config import procfile  # It imports this module.

    folder = ""
    while True:
        file, data_dir = os.path.join(folder, NAME), os.path.join(folder, DEFAULT_DATA_DIR)
        found = file if os.path.lexists(file) else procfile.find(folder)
        # A supervisor whose config has been removed must not be taken for one further up.
        if found or os.path.isdir(data_dir):
            if folder:
                _require_trust(folder, found or data_dir)
            return found or file
        above = os.path.join(folder, os.pardir)
        try:
            if os.path.samefile(above, folder or os.curdir):
                return NAME
        except OSError:
            return NAME
        folder = above


def _require_trust(folder: str, path: str) -> None:
    """Anybody can put a config in /tmp, and its commands would run as whoever works below it."""
    trusted = {0, os.geteuid()}
    if os.geteuid() == 0 and os.environ.get("SUDO_UID", "").isdecimal():
        trusted.add(int(os.environ["SUDO_UID"]))
    entries = [os.stat(folder), os.lstat(path), *([os.stat(path)] if os.path.exists(path) else [])]
    if others := {it.st_uid for it in entries} - trusted:
        path = os.path.abspath(path)
        option = "--data-dir" if os.path.isdir(path) else "-c"
        raise ConfigError(
            f"there is no config here, and {path} is not used, since it or its folder belongs to "
            f"another user (uid {min(others)}). If you trust it, give {option} {shlex.quote(path)}"
        )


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


def lasting_path(file: str) -> str:
    """An absolute path that follows a link to the config's release, such as `current`."""
    folder = Path(os.path.realpath(os.path.dirname(file)))
    usual = (it for it in _links_above(folder) if it.path.name == _USUAL_LINK)
    for link in (*_links_in(os.path.dirname(file)), *usual):
        if link.picks_a_release() and folder.is_relative_to(link.target):
            return str(link.path / folder.relative_to(link.target) / os.path.basename(file))
    return str(folder / os.path.basename(file))


def resolve_data_dir(file: str, path: str) -> str:
    """Like `resolve_path`, but the result stays the same when a link to the config moves."""
    data_dir = resolve_path(file, path)
    if os.path.isabs(os.path.expanduser(path)):
        return data_dir
    place = _Place(os.path.dirname(file), data_dir)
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


def _toml(file: str | None) -> str:
    """The one that is named or found. Beside a Procfile that is found, one that is missing."""
    return file or os.path.join(os.path.dirname(locate()), NAME)


def peek(file: str | None) -> dict[str, Any]:
    """As much of the config as says where the supervisor is.

    A running supervisor must stay within reach when its config has been broken or removed.
    """
    named, file = file, _toml(file)
    if os.path.basename(file) == NAME and not os.path.lexists(file):
        if os.path.isdir(resolve_data_dir(file, DEFAULT_DATA_DIR)):
            return {}
        if named in (None, NAME):
            from durafold.supervisor.config import procfile  # It imports this module.

            if procfile.find(os.path.dirname(file)):
                return {}
            raise ConfigError(
                f"there is no {NAME} here{'' if named else ' or above'}, and no Procfile: "
                "name a config with -c FILE, or a data folder with --data-dir DIR"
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
    file = _toml(file)
    if not isinstance(value, str) or not value or "\0" in value:
        raise ConfigError(f'{file}: data_dir: give a path, such as "{DEFAULT_DATA_DIR}"')
    if is_mistyped_url(value):
        raise ConfigError(f"{file}: data_dir: {MISTYPED_URL}")
    return value if "://" in value else resolve_data_dir(file, value)


def find_control_path(file: str | None) -> str | None:
    control = peek(file).get("control")
    path = control.get("path") if isinstance(control, dict) else None
    return resolve_path(_toml(file), path) if isinstance(path, str) and "\0" not in path else None


class _Link(NamedTuple):
    path: Path
    target: Path

    def home(self, data_dir: Path) -> Path:
        """The place beside the link for a data folder that would be inside its target."""
        inside = str(data_dir.relative_to(self.target))
        suffix = "" if inside == DEFAULT_DATA_DIR else "+" + quote(inside, safe="")
        return self.path.with_name(f"{DEFAULT_DATA_DIR}-{self.path.name}{suffix}")

    def picks_a_release(self) -> bool:
        """As `current -> releases/7` does, and a link to a folder that was moved does not."""
        above = self.path.parent
        is_below = above != above.parent and above in self.target.parents
        return is_below and self.path.name != self.target.name


class _Rival(NamedTuple):
    """A running supervisor that may be the config's, from another place of the link."""

    link: _Link
    folder: Path
    """Where its config would be."""
    data_dir: Path


class _Place:
    def __init__(self, folder: str, data_dir: str) -> None:
        """`folder` is the config's, as it was given. `data_dir` is where that really leads."""
        self._folder, self._data_dir = Path(os.path.realpath(folder)), Path(data_dir)
        self._spelled = self._holding(_links_in(folder))

    @cached_property
    def _nearby(self) -> list[_Link]:
        return list(_links_above(self._folder))

    @cached_property
    def _given(self) -> list[_Link]:
        """A unit's WorkingDirectory leaves no trace of its link, so the usual one is assumed."""
        usual = (it for it in self._nearby if it.path.name == _USUAL_LINK)
        is_chosen = any(it.picks_a_release() for it in self._spelled)
        return self._spelled + ([] if is_chosen else self._holding(usual))

    def _holding(self, links: Iterable[_Link]) -> list[_Link]:
        return [
            it
            for it in links
            if it.target in self._data_dir.parents and self._folder.is_relative_to(it.target)
        ]

    def _homes(self, links: list[_Link]) -> list[Path]:
        return [home for it in links if os.path.isdir(home := it.home(self._data_dir))]

    def settled(self) -> str | None:
        """The data folder, if there is no doubt about it."""
        if running := next(filter(_is_up, [*self._homes(self._spelled), self._data_dir]), None):
            return str(running)
        homes = self._homes(self._given)
        # Another link's supervisor is not that of a link which picks its own release.
        if not any(it.picks_a_release() for it in self._spelled):
            homes += self._homes(self._holding(self._nearby))
        return str(max(homes, key=_is_up)) if homes else None

    def rivals(self) -> Iterator[_Rival]:
        for link in self._given:
            for target in _siblings(link):
                data_dir = target / self._data_dir.relative_to(link.target)
                if _is_up(data_dir) and not self._is_ours(data_dir):
                    yield _Rival(link, target / self._folder.relative_to(link.target), data_dir)
        # The config is in a release that the link has left, or has yet to come to.
        holders = {
            it.parent: it for it in self._data_dir.parents if self._folder.is_relative_to(it)
        }
        for link in [] if self._is_chosen() else self._nearby:
            own = holders.get(link.target.parent)
            if own and _is_up(home := _Link(link.path, own).home(self._data_dir)):
                yield _Rival(link, link.path / self._folder.relative_to(own), home)

    def _is_chosen(self) -> bool:
        """Whether it was meant to have a supervisor of its own, as `staging` beside `current`."""
        return any(it.picks_a_release() for it in self._given)

    def _is_ours(self, data_dir: Path) -> bool:
        return os.path.realpath(data_dir) == os.path.realpath(self._data_dir)

    def fresh(self) -> str:
        """The data folder, given that no other is the config's."""
        if not os.path.lexists(self._data_dir):
            for link in self._given:
                if link.picks_a_release() and os.access(link.path.parent, os.W_OK):
                    return str(link.home(self._data_dir))
        return str(self._data_dir)


def _is_up(data_dir: Path) -> bool:
    try:
        return any(presence.holder(str(data_dir), role) for role in ("owner", "guardian"))
    except (OSError, AttributeError):  # It is another user's, or this is not Linux.
        return False


def _links_in(folder: str) -> Iterator[_Link]:
    """Outermost first. After `cd current`, only the shell remembers the link."""
    here = os.environ.get("PWD", "")
    with contextlib.suppress(OSError):
        if os.path.isabs(here) and os.path.samefile(here, "."):
            folder = os.path.join(here, folder)
    path = Path(folder).absolute()
    for step in reversed((path, *path.parents)):
        if os.path.islink(step):
            yield _Link(
                Path(os.path.realpath(step.parent), step.name), Path(os.path.realpath(step))
            )


def _links_above(folder: Path) -> Iterator[_Link]:
    for above in folder.parents[:_LEVELS]:
        with contextlib.suppress(OSError), os.scandir(above) as entries:
            for path in sorted(it.path for it in entries if it.is_symlink()):
                yield _Link(Path(path), Path(os.path.realpath(path)))


def _siblings(link: _Link) -> Iterator[Path]:
    """Where the link may have led before: the folders whose path differs in one name."""
    parts = [glob.escape(it) for it in link.target.parts]
    shared = len(Path(os.path.commonpath([link.path.parent, link.target])).parts)
    for place in range(shared, len(parts)):
        for found in sorted(glob.glob(os.path.join(*parts[:place], "*", *parts[place + 1 :]))):
            if os.path.realpath(found) == found != str(link.target):
                yield Path(found)


def _second_supervisor(rival: _Rival, theirs: str, data_dir: str) -> str:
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
