"""Takes the values of its variables out of a process's output, before that leaves the machine.

The value of a variable that it inherited, or that is in its `env`, its env files or a `.env` in its
folder, becomes `${NAME}`. So do a line, a long word or a password from such a value, these escaped
or in Base64, and any 8 characters of a key. A value under 6 characters counts only if its name has
KEY, PASS or the like.

`***` replaces a password in a URL, what follows `password=` and the like, a cookie, a bearer token,
a private key, such an argument of its command or hooks, and any alert's address and headers.
"""

import base64
import contextlib
import functools
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from urllib.parse import quote, quote_plus, unquote

from durafold.os import surroundings
from durafold.supervisor import layout
from durafold.supervisor.process import environment, launch, specs
from durafold.supervisor.process.specs import Spec
from durafold_projections.logs.colours import readable

SHORTEST = 6
"""A shorter value would be found in any text, and is masked only if its name calls it a secret."""
_SHORTEST_SECRET = 3
_SHORTEST_PART = 8

_HIDDEN = "***"
_NO_VARIABLES = hashlib.sha256(b"{}").hexdigest()
_HARMLESS = re.compile(
    r"PATH|HOME|(OLD)?PWD|USER|LOGNAME|SHELL|TERM|TZ|LANG|LC_[A-Z]+|TMPDIR|HOSTNAME|VIRTUAL_ENV|_"
    r"|DURAFOLD_(?!.*(TOKEN|KEY))\w+"
)
_SECRET_WORD = (
    r"(?:pass(?:w(?:or)?d|phrase)?|secret|token|credentials?|authorization"
    r"|(?:api|secret|access|private|signing|encryption)[_-]?key(?:_base)?|(?-i:_KEY|_PWD))"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}|key|pin\b|pwd|auth", re.IGNORECASE)
_WORD = re.compile("[A-Z]?[a-z]{1,11}")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}")
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_QUOTED = r"""b?"(?:[^"\\]|\\.)*"|b?'(?:[^'\\]|\\.)*'|\\".*?\\\""""
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+/)(\S+?)(?=@[^\s/@]*(?:[\s/]|$))")
# A parser's "unexpected token: '<'" has no secret.
_ASSIGNED = re.compile(
    rf"""({_SECRET_WORD}(?:\\?["'])?(?:[ \t]{{0,40}}=>?|(?<! token):|:(?= ?\S{{8}}))[ \t]{{0,40}}"""
    rf"""(?:(?:Bearer|Basic|Token) )?)({_QUOTED}|[^\s,;&]+)""",
    re.IGNORECASE,
)
_TELLTALES = (
    _URL_PASSWORD,
    _ASSIGNED,
    re.compile(r"""(cookie["']?: ?)(.+)""", re.IGNORECASE),
    re.compile(r"(\bBearer )([\w.~+/=-]{16,})"),
    re.compile(r"(?<![\w-])()(eyJ[\w-]+\.eyJ[\w-]+\.[\w-]*)"),  # A JSON Web Token.
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(.+?)(?=-----END|$)"),
    re.compile(r"^(\s*)((?=.*\d)(?=.*[A-Z])[A-Za-z0-9+/]{60,}=*)$"),  # A line of such a key.
)
"""The second group of each is a secret, wherever the program got it."""
_OPTION = re.compile(
    rf"(?:-[\w-]{{0,40}}(?:{_SECRET_WORD}|key)[ =]"
    r"|\b(?:mysql|mariadb)[^;|&]{0,500}? -p|\bsshpass -p ?|\bredis-cli[^;|&]{0,500}? -a "
    rf"""|\bcurl[^;|&]{{0,500}}? (?:-u|--user) ["']?[^\s:]*:)({_QUOTED}|\S+)""",
    re.IGNORECASE,
)


def mask_for(digest: str, started_at: float, others: list[str]) -> Callable[[str], str] | None:
    """For a run of that spec. None if there is no telling what its variables were."""
    if (spec := specs.load(digest)) is None or not _has_the_same_variables(spec, started_at):
        return None
    inherited, tables, owned = (
        surroundings.own_variables(),
        launch.tables(spec),
        environment.Owned(),
    )
    try:
        built = environment.build(inherited, *tables, owned).variables
        # It can still read the file of a variable that is withheld from it.
        whole = tables[0]._replace(withhold=())
        shared = environment.build(inherited, whole, environment.Table(), owned).variables
    except environment.EnvFileError:
        return None
    loaded: dict[str, str] = {}
    with contextlib.suppress(environment.EnvFileError):  # Many programs read this one themselves.
        loaded = environment.read_file(os.path.join(spec.cwd, ".env"), built)
    marks: dict[str, str] = {}
    keys: dict[str, str] = {}
    for secret in (*others, *_in_arguments(spec.argv)):
        marks |= dict.fromkeys(_forms(secret, _SHORTEST_SECRET), _HIDDEN)
    for name, value in (*loaded.items(), *inherited.items(), *shared.items(), *built.items()):
        if not _HARMLESS.fullmatch(name):
            is_secret, mark = bool(_SECRET_NAME.search(name)), f"${{{name}}}"
            marks |= dict.fromkeys(_forms(value, _SHORTEST_SECRET if is_secret else SHORTEST), mark)
            keys |= dict.fromkeys(_keys_in(value, is_secret), mark)
    return functools.partial(_masked, marks, keys)


def _masked(marks: dict[str, str], keys: dict[str, str], text: str) -> str:
    """All are looked for in the same text, since one may overlap another.

    That is the text without its colours, which may stand in a secret or between it and its name.
    """
    text = readable(_ESCAPE.sub("", text), False)
    spans = [
        (found.start(), found.start() + len(secret), mark)
        for secret, mark in marks.items()
        if secret in text
        for found in re.finditer(f"(?={re.escape(secret)})", text)
    ]
    spans += _pieces(keys, text)
    spans += ((*it.span(2), _HIDDEN) for form in _TELLTALES for it in form.finditer(text))
    parts, done = list[str](), 0
    for start, end, mark in sorted(spans, key=lambda it: (it[0], -it[1])):
        if start >= done:
            parts += text[done:start], mark
        done = max(done, end)
    return "".join(parts) + text[done:]


def _keys_in(value: str, is_secret: bool) -> Iterator[str]:
    """What is secret in every piece. The pieces of a path or an address are all over any output."""
    if "://" in value:
        yield from (it[2] for it in _URL_PASSWORD.finditer(value))
    elif _RANDOM.fullmatch(value) or (is_secret and not value.startswith("/")):
        yield value


def _pieces(keys: dict[str, str], text: str) -> Iterator[tuple[int, int, str]]:
    """A program may shorten a value, or wrap it over several lines."""
    size, places = _SHORTEST_PART, defaultdict[str, list[int]](list)
    for start in range(len(text) - size + 1):
        places[text[start : start + size]].append(start)
    for key, mark in keys.items():
        for offset in range(len(key) - size + 1):
            for start in places.pop(key[offset : offset + size], ()):
                yield start, start + size, mark


def _has_the_same_variables(spec: Spec, started_at: float) -> bool:
    """An env file that is missing must have been so at `up` too. A deploy may have deleted it."""

    def is_newer(path: str) -> bool | None:
        try:
            return max(os.stat(path).st_ctime, os.lstat(path).st_ctime) > started_at
        except OSError:
            return None

    files = [is_newer(path) for path in spec.env_files]
    own = os.path.join(spec.cwd, ".env")
    # The record of what is inherited is written only when that changes.
    if any(files) or is_newer(layout.SURROUNDINGS) or (os.path.isfile(own) and is_newer(own)):
        return False
    return files.count(None) <= (spec.env_file_digest or "").count(_NO_VARIABLES)


def in_commands(digests: Iterable[str]) -> list[str]:
    """The secrets among the arguments of those specs, such as a process's hooks."""
    return [
        it for spec in filter(None, map(specs.load, digests)) for it in _in_arguments(spec.argv)
    ]


def _in_arguments(argv: list[str]) -> Iterator[str]:
    line = " ".join(argv)
    yield from (it[2] for it in _URL_PASSWORD.finditer(line))
    quoted = (*(it[2] for it in _ASSIGNED.finditer(line)), *_OPTION.findall(line))
    yield from (form for it in quoted for form in (it.strip("\"'"), it.strip("\"';")))
    yield from (it for option, it in pairwise(argv) if _OPTION.fullmatch(f"{option} x"))


def _forms(value: str, shortest: int) -> set[str]:
    """A program may print a part of it, such as one line of a key, or print it escaped."""
    parts = {it[2] for it in _URL_PASSWORD.finditer(value) if len(it[2]) >= _SHORTEST_SECRET}
    if len(value.strip()) >= shortest:
        parts.add(value.strip())
    words = re.split(r"""\\n|[\s"',;{}]+""", value)
    if "://" in value:
        words += re.split(r"[/?&=#]", value.partition("://")[2])[1:]
    parts.update(it for it in words if len(it) >= _SHORTEST_PART and not _WORD.fullmatch(it))
    return {form for part in parts for form in _spellings(part)}


def _spellings(text: str) -> Iterator[str]:
    raw = os.fsencode(text)
    yield from (raw.decode(errors="backslashreplace"), unquote(text), repr(text)[1:-1])
    yield from (json.dumps(text)[1:-1], quote(raw, safe=""), quote_plus(raw))
    yield from (repr(raw)[2:-1], base64.b64encode(raw).decode(), readable(text, False))
