"""Reads a supervisord.conf as supervisord 4 does: includes, expansions, variables and commands.

What supervisord takes from its environment is not filled in: it may be a secret, and may differ
where the config is to run. It stays in the text as a *reference*, between two private characters.
"""

import configparser
import glob
import io
import os
import re
import shlex
from collections.abc import Mapping

from durafold.supervisor.config import file as config_file
from durafold.supervisor.config.file import ConfigError

MOST_FILES = 2000
REPLICA, HOST_NAME = "DURAFOLD_REPLICA", ":host"
"""References that are not to supervisord's environment."""

_OPEN, _CLOSE, _SPLITS = "\U0010fffa", "\U0010fffb", "\U0010fffc"
_REFERENCE = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}({_SPLITS}?)")
_FORMAT = re.compile(r"%(?:%|\((\w+)\)([#0 +-]*\d{0,3}(?:\.\d{1,3})?[sdioxX]))?", re.ASCII)
_LONGEST_VALUE = 128 << 10


class Unreadable(Exception):
    """A value that supervisord would refuse too. The text does not quote it."""


class Source:
    """The sections of a file and of those that it includes."""

    def __init__(self, file: str) -> None:
        self.files: list[str] = []
        self.unmatched: list[str] = []
        """The patterns of `[include]` that name no file."""
        self.nested: list[str] = []
        """The included files that have an `[include]` themselves."""
        self.sections: dict[str, dict[str, str]] = {}
        self._defaults: dict[str, str] = {}
        self._bytes = 0
        self._read(file)
        for path in self._included(file):
            if self._read(path):
                self.nested.append(path)
        self.sections.pop("include", None)
        self.inherited = set(self._defaults)
        """The keys of `[DEFAULT]`, which every section has."""
        self.sections = {name: self._defaults | it for name, it in self.sections.items()}

    def _included(self, file: str) -> list[str]:
        written = self.sections.get("include", {}).get("files", "")
        try:
            patterns = resolved(expand(written, {"host_node_name": os.uname().nodename}))
        except Unreadable as problem:
            raise ConfigError(f"{file}: [include] files: {problem}") from None
        paths: list[str] = []
        for pattern in patterns.split():
            found = glob.glob(os.path.join(glob.escape(os.path.dirname(file)), pattern))
            paths += (found := sorted(filter(os.path.isfile, found)))
            if not found:
                self.unmatched.append(pattern)
            if len(paths) > MOST_FILES:
                raise ConfigError(f"{file}: it includes more than {MOST_FILES:,} files")
        return [it for it in paths if not os.path.samefile(it, file)]

    def _read(self, file: str) -> bool:
        """Later files add to a section, key by key. Returns whether it has an `[include]`."""
        text = config_file.read_text(file)
        self._bytes += len(text)
        if self._bytes > 4 * config_file.MOST_BYTES:
            raise ConfigError(f"{file}: the included files come to more than 4 MiB")
        if re.search(f"[\0{_OPEN}-{_SPLITS}]", text):
            raise ConfigError(f"{file}: this is not UTF-8 text: save the file as UTF-8")
        # With no default section of its own, the parser keeps [DEFAULT] apart for us.
        parser = configparser.RawConfigParser(
            inline_comment_prefixes=(";", "#"), strict=False, default_section="\0"
        )
        try:
            parser.read_file(io.StringIO(text.rstrip("\x1a"), newline=None))
        except configparser.MissingSectionHeaderError as error:
            raise ConfigError(
                f"{file}: line {error.lineno} comes before any [section]: is it a supervisord.conf?"
            ) from None
        except configparser.ParsingError as error:
            raise ConfigError(
                f"{file}: line {error.errors[0][0]} is neither a [section] nor key=value: "
                "indent it if it goes on from the line before, or start it with ;"
            ) from None
        self.files.append(file)
        here = os.path.dirname(os.path.abspath(file)).replace("%", "%%")
        for name in parser.sections():
            table = self._defaults if name == "DEFAULT" else self.sections.setdefault(name, {})
            table |= {key: value.replace("%(here)s", here) for key, value in parser.items(name)}
        return parser.has_section("include")


def reference(name: str) -> str:
    return f"{_OPEN}{name}{_CLOSE}"


def references(text: str) -> set[str]:
    return {name for name, _ in _REFERENCE.findall(text)}


def split_references(text: str) -> set[str]:
    """Those of a word whose values are split into further words."""
    return {name for name, splits in _REFERENCE.findall(text) if splits} - {REPLICA, HOST_NAME}


def expand(text: str, known: Mapping[str, str | int]) -> str:
    """Fills in `%(name)s`. An `ENV_` name that is not `known` becomes a reference."""
    room = _LONGEST_VALUE - len(text)

    def fill(found: re.Match[str]) -> str:
        nonlocal room
        name, form = found.groups()
        if found[0] == "%%":
            return "%"
        if name is None:
            raise Unreadable("it has a % that starts no %(name)s: write %%")
        if name not in known and not re.fullmatch(r"ENV_[A-Za-z_]\w*", name):
            raise Unreadable(f"supervisord has no %({name[:64]})s here")
        value = known.get(name, reference(name.removeprefix("ENV_")))
        if isinstance(value, str) and form != "s":
            if value == reference(REPLICA):
                return value
            if references(value) or not form.endswith("s"):
                raise Unreadable(f"write %({name[:64]})s, since that is text")
        if (room := room - len(filled := f"%{form}" % value)) < 0:
            raise Unreadable("it comes to more than 128 KiB")
        return filled

    return _FORMAT.sub(fill, text)


def resolved(text: str) -> str:
    """With the references filled in from this process's environment."""

    def fill(found: re.Match[str]) -> str:
        if found[1] == HOST_NAME:
            return os.uname().nodename
        if found[1] not in os.environ:
            raise Unreadable(f"it takes ${found[1]}, which is not set here: set it for `init`")
        return os.environ[found[1]]

    return _REFERENCE.sub(fill, text)


def variables(text: str) -> dict[str, str]:
    """Of `environment`: NAME=value, with one token between them. Backslashes escape nothing."""
    lexer = shlex.shlex(text)
    lexer.wordchars += f"/.+-():{_OPEN}{_CLOSE}"
    try:
        tokens = list(lexer)
    except ValueError:
        raise Unreadable("a quote is not closed") from None
    found = {}
    for name, *rest in (tokens[at : at + 3] for at in range(0, len(tokens), 4)):
        if len(rest) != 2 or rest[0] != "=" or references(name) or name == "=":
            raise Unreadable('write A="1",B="2", with each value in quotes')
        found[name] = rest[1].strip("'\"")
    return found


def words(command: str) -> list[str]:
    """Split at spaces outside quotes, with no shell. A reference there is marked, as its own value
    is split too."""
    try:  # Only outside quotes does this space end a word.
        pieces = shlex.split(command.replace(_CLOSE, f"{_CLOSE} {_SPLITS}"))
    except ValueError:
        raise Unreadable("a quote is not closed, or a backslash ends it") from None
    found: list[str] = []
    for piece in pieces:
        piece = piece.replace(f"{_CLOSE} {_SPLITS}", _CLOSE)
        if piece.startswith(_SPLITS):
            found[-1] += piece
        else:
            found.append(piece)
    if not found or not found[0]:
        raise Unreadable("it is empty")
    return found


def for_a_list(text: str) -> str | None:
    """As an argument or in `env`, where durafold fills in only its own. None if that won't do."""
    if references(text) - {REPLICA}:
        return None
    return _REFERENCE.sub(f"${{{REPLICA}}}", text)


def for_a_shell(text: str) -> str:
    """One word. Like supervisord, the shell refuses a variable that is not set."""
    parts = _REFERENCE.split(text)
    said = shlex.quote(parts[0]) if parts[0] or len(parts) == 1 else ""
    for name, splits, after in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        value = "$(uname -n)" if name == HOST_NAME else f"${{{name}?}}"
        said += (value if splits else f'"{value}"') + (after and shlex.quote(after))
    return said
