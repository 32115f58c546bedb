"""The environment of a child.

Lowest first: what the owner inherited, less durafold's own secrets and what is withheld; the top of
the config; the process's table; and the variables that durafold owns, which nothing else can
supply. In each of the config's two tables, the env files come after `env`.

No message quotes a line of an env file: it may hold a secret.

The layers are put together anew for each start, hook, probe and one-off. A table withholds only
from the layers before it, and a reference in an env file does not see what is withheld. The proxy
and Litestream get nothing from these tables, and an alert's command gets all but the limits.

A broken env file affects only the processes that use it. `up` warns, and leaves a running one as it
is, whatever else has changed. `restart` and `deploy` are refused, and so is a rollback if a
singleton uses the file. Any other start fails and follows the restart rule, so a service starts by
itself once the file is mended. A Procfile is refused, since all its processes share `.env`.

`DURAFOLD_INSTANCE_KEY` is not owned. An env file's value wins unless it is empty, and is reported
as shadowed even if `env` does not set it.
"""

import fnmatch
import io
import os
import re
import stat
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from durafold import UsageError
from durafold.os.text import decode

SECRETS = frozenset(
    {
        "BOAT_API_KEY",
        "DURAFOLD_OUTPUT_TOKEN",
        "LITESTREAM_ACCESS_KEY_ID",
        "LITESTREAM_SECRET_ACCESS_KEY",
    }
)
INSTANCE_KEY = "DURAFOLD_INSTANCE_KEY"

MOST_FILE_BYTES = 1 << 20
MOST_VARIABLE_BYTES = (128 << 10) - 1  # Linux executes nothing with a longer NAME=value.
MOST_SPACES = 256  # The parser's time grows with the square of a run of them.

_NAME = re.compile(r"[\w.:-]*[\w.-]", re.ASCII)
_BARE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")
"""Any other word alone on a line is `NAME:value`, or the rest of a value that was wrapped."""
_REFERENCE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}", re.ASCII)
_NESTING = re.compile(r"\$\{(\w+)(?::-((?:[^{}]|(?<=\$)\{[^{}]*\})*))?\}", re.ASCII)
"""A reference whose default may hold references."""
_SHELL_ONLY = re.compile(r"\$\{(\w+:[?=+-]|[A-Z_][A-Z0-9_]*[-?=+])", re.ASCII)
_TYPESET = re.compile("[\u2018-\u201e].*[\u2018-\u201e]")
_UNBRACED = re.compile(r"\$([A-Za-z_]\w*)", re.ASCII)
_WELL_KNOWN = ("HOME", "PATH", "PORT", "PWD", "USER")


class EnvFileError(UsageError):
    """An env file is unreadable or has a mistake."""

    code = "bad_env_file"

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem
        """Fit for the event log."""

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class Owned(NamedTuple):
    """What durafold knows about one process. None means that the variable is removed."""

    host: str | None = None
    region: str | None = None
    socket: str | None = None
    db: str | None = None
    release: str | None = None
    replica: int | None = None
    port: int | None = None
    control_socket: str | None = None
    """The supervisor's. An instance, which has a `socket`, gets one of its own instead."""
    purge: bool = False
    process: str | None = None
    release_path: str | None = None
    revision: str | None = None

    def variables(self) -> dict[str, str | None]:
        known = {
            "DURAFOLD_PROCESS": self.process,
            "DURAFOLD_HOST": self.host,
            "DURAFOLD_REGION": self.region,
            "DURAFOLD_SOCKET": self.socket,
            "DURAFOLD_DB": self.db,
            "DURAFOLD_RELEASE": self.release,
            "DURAFOLD_RELEASE_PATH": self.release_path,
            "DURAFOLD_REVISION": self.revision and self.revision.replace("\0", ""),
            "DURAFOLD_REPLICA": self.replica,
            "DURAFOLD_PORT": self.port,
            "PORT": self.port,
            "DURAFOLD_CONTROL_SOCKET": (
                f"{self.socket}.control" if self.socket else self.control_socket
            ),
            "DURAFOLD_PURGE": "header" if self.purge else None,
        }
        return {name: None if value in (None, "") else str(value) for name, value in known.items()}


class Table(NamedTuple):
    """What the top of the config says, or the table of one process."""

    env: Mapping[str, str] = {}
    files: Sequence[str] = ()
    withhold: Sequence[str] = ()


class Environment(NamedTuple):
    variables: dict[str, str]
    shadowed: list[str]
    """Set in an `env` and then in an env file, or the instance key in an env file. Sorted."""
    ignored: list[str]
    """Owned by durafold, and so set in vain in an `env` or an env file. Sorted."""


def build(
    inherited: Mapping[str, str],
    shared: Table,
    own: Table,
    owned: Owned,
    given: Mapping[str, str] = {},
) -> Environment:
    """With the env files as they are now. `given` joins `inherited`, and is never withheld."""
    ours = owned.variables()
    known = {name: value for name, value in ours.items() if value is not None}
    passed_on = {name: value for name, value in inherited.items() if name not in SECRETS}
    base = {**without(passed_on, [*shared.withhold, *own.withhold]), **given}
    configured: dict[str, str] = {}
    in_env, shadowed, ignored = {INSTANCE_KEY}, set[str](), set[str]()

    def merged() -> dict[str, str]:
        return {k: v for k, v in {**base, **configured}.items() if k not in ours} | known

    for table in shared, own:
        configured = {**without(configured, table.withhold), **table.env}
        in_env.update(table.env)
        ignored |= ours.keys() & table.env.keys()
        for path in table.files:
            file = read_file(path, merged(), fixed=ours)
            # Templates ship the key as an empty line to fill in, which must not blank a real one.
            file = {name: value for name, value in file.items() if value or name != INSTANCE_KEY}
            shadowed |= in_env & file.keys()
            ignored |= ours.keys() & file.keys()
            configured |= file
    return Environment(merged(), sorted(shadowed), sorted(ignored))


def without(variables: Mapping[str, str], patterns: Sequence[str]) -> dict[str, str]:
    """The last pattern that matches a name decides. One that starts with `!` keeps it."""
    withheld: set[str] = set()
    for pattern in patterns:
        names = fnmatch.filter(variables, pattern.removeprefix("!"))
        withheld = withheld.difference(names) if pattern[0] == "!" else withheld.union(names)
    return {name: value for name, value in variables.items() if name not in withheld}


def why_unusable(error: EnvFileError, paths: Sequence[str]) -> str:
    """For the event log. `paths` are all the env files of the process."""
    which = f" {os.path.basename(error.path)}" if len(paths) > 1 else ""
    return f"its env file{which} can't be used: {error.problem}"


def problem_with(paths: Sequence[str]) -> str | None:
    """Why a start would fail on one of its env files, as they are at present."""
    try:
        for path in paths:
            read_file(path)
    except EnvFileError as error:
        return why_unusable(error, paths)
    return None


def read_file(
    path: str,
    below: Mapping[str, str] | None = None,
    fixed: Collection[str] = (),
    as_written: bool = False,
    doubts: list[str] | None = None,
) -> dict[str, str]:
    """A missing file is an empty one.

    `${NAME}` means an earlier line's value, or else that in `below`. No line changes what a name
    in `fixed` means. `as_written` keeps each reference, with a NUL before it to tell it from text.
    `doubts` gets a remark on each line that a shell would read otherwise.
    """
    text = _read_text(path)
    if not text:
        return {}
    from dotenv.parser import parse_stream  # It imports logging and tempfile: not for everyone.

    found: dict[str, str] = {}
    known = dict(below or {})
    room = MOST_FILE_BYTES
    for name, value, (source, start), failed in parse_stream(io.StringIO(text)):
        line = start + source[: len(source) - len(source.lstrip())].count("\n")
        pattern = _BARE_NAME if value is None else _NAME
        if failed or (name is not None and not pattern.fullmatch(name)):
            raise EnvFileError(
                path, f"line {line} is not NAME=value: look for a missing '=' or closing quote"
            )
        if name is None or value is None:  # A comment, or a bare name that keeps its value.
            continue
        quote = source.partition("=")[2].lstrip()[:1]
        if problem := _mistake(value, quote):
            raise EnvFileError(path, f"line {line} {problem}")
        if doubts is not None and (doubt := _doubt(name, value, source, quote, found)):
            doubts.append(f"line {line} {doubt}")
        if quote != "'":
            value = _REFERENCE.sub("\0\\g<0>", value) if as_written else _expand(value, known)
        size = len(f"{name}={value}".encode(errors="replace"))
        if size > MOST_VARIABLE_BYTES:
            raise EnvFileError(path, f"line {line}: a variable must be shorter than 128 KiB")
        if (room := room - size) < 0:
            raise EnvFileError(path, f"line {line}: the variables add up to more than 1 MiB")
        found[name] = value
        if name not in fixed and (value or name != INSTANCE_KEY):
            known[name] = value
    return found


def _mistake(value: str, quote: str) -> str | None:
    """What the parser would pass on as text, though nobody means it so."""
    if quote not in ("'", '"') and _TYPESET.fullmatch(value):
        return "has curly quotes around its value: use straight ones"
    if quote != "'" and _SHELL_ONLY.search(_NESTING.sub(_default_unreferenced, value)):
        return "has a reference that is not ${NAME} or ${NAME:-default}: text needs single quotes"
    return None


def _default_unreferenced(reference: re.Match[str]) -> str:
    return " " + _REFERENCE.sub(" ", reference[2] or "")


def _doubt(name: str, value: str, source: str, quote: str, earlier: Collection[str]) -> str | None:
    """A `$` may well be part of a password, so only one before a known name counts."""
    if quote == "'":
        return None
    if re.search(r"(^|[\s/:=])\$\(\w", value):
        return "has $(...), which is not run: use single quotes if it is text"
    for word in _UNBRACED.findall(value):
        if word == name or word in earlier or word in _WELL_KNOWN:
            return f"does not expand ${word}: write ${{{word}}}, or use single quotes"
    if quote != '"' and source.split()[0] == "export" and re.search(r"\s\w+=", value):
        return "sets only one variable: give each a line, or put the value in quotes"
    return None


def _expand(value: str, known: Mapping[str, str]) -> str:
    """Stops expanding once the result is sure to be too long."""
    added = 0

    def meaning(reference: re.Match[str]) -> str:
        nonlocal added
        if added > MOST_VARIABLE_BYTES:
            return ""
        text = known.get(reference[1]) or _REFERENCE.sub(meaning, reference[2] or "")
        added += len(text)
        return text

    return _NESTING.sub(meaning, value)


def _read_text(path: str) -> str:
    try:
        # Without O_NONBLOCK, a FIFO would hold up the owner until somebody wrote to it.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode) and path != os.devnull:
                raise EnvFileError(path, "an env file must be a regular file")
            data = file.read(MOST_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise EnvFileError(path, f"the env file can't be read: {error.strerror}") from None
    if len(data) > MOST_FILE_BYTES:
        raise EnvFileError(path, "an env file may have at most 1 MiB")
    text = re.sub(r"\r+\n?", "\n", decode(data, "replace"))
    for pattern, problem in (
        ("[\0\ufffd]", "is not UTF-8 text: save the file as UTF-8"),
        (rf"(?<![^\S\n])[^\S\n]{{{MOST_SPACES + 1}}}", f"has over {MOST_SPACES} spaces in a row"),
    ):
        if place := re.search(pattern, text):
            line = text.count("\n", 0, place.start()) + 1
            raise EnvFileError(path, f"line {line} {problem}")
    return text
