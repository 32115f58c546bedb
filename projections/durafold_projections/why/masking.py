"""Takes the values of its variables out of a process's output, before that leaves the machine."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from urllib.parse import quote, quote_plus, unquote

from durafold.os import surroundings
from durafold.supervisor.process import environment, launch, specs
from durafold.supervisor.process.specs import Spec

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
_SECRET_WORD = r"(?:pass(?:w(?:or)?d|phrase)?|secret|token|api[_-]?key|credentials?|authorization)"
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}|key|pin\b|pwd|auth", re.IGNORECASE)
_WORD = re.compile("[A-Z]?[a-z]{1,11}")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)")
_ASSIGNED = re.compile(
    rf"""({_SECRET_WORD}["']?(?:[ \t]?=>?[ \t]?|(?<=["']):[ \t]?|(?<=tion):[ \t]?)"""
    r"""(?:(?:Bearer|Basic) )?)("[^"]*"|'[^']*'|[^\s,;&]+)""",
    re.IGNORECASE,
)
_OPTION = re.compile(
    rf"""-[\w-]{{0,40}}(?:{_SECRET_WORD}|key)[ =]("[^"]*"|'[^']*'|\S+)""", re.IGNORECASE
)


def mask_for(digest: str, started_at: float, others: list[str]) -> Callable[[str], str] | None:
    """For a run of that spec. None if there is no telling what its variables were."""
    if (spec := specs.load(digest)) is None or not _has_the_same_files(spec, started_at):
        return None
    inherited = surroundings.own_variables()
    try:
        built = environment.build(inherited, *launch.tables(spec), environment.Owned()).variables
    except environment.EnvFileError:
        return None
    loaded: dict[str, str] = {}
    with contextlib.suppress(environment.EnvFileError):  # Many programs read this one themselves.
        loaded = environment.read_file(os.path.join(spec.cwd, ".env"), built)
    marks: dict[str, str] = {}
    for secret in (*others, *_in_arguments(spec.argv)):
        marks |= dict.fromkeys(_forms(secret, _SHORTEST_SECRET), _HIDDEN)
    for name, value in (*loaded.items(), *inherited.items(), *built.items()):
        if not _HARMLESS.fullmatch(name):
            shortest = _SHORTEST_SECRET if _SECRET_NAME.search(name) else SHORTEST
            marks |= dict.fromkeys(_forms(value, shortest), f"${{{name}}}")
    return functools.partial(_masked, marks)


def _masked(marks: dict[str, str], text: str) -> str:
    """All are looked for in the text as it was written, since one may overlap another."""
    spans = [
        (found.start(), found.start() + len(secret), mark)
        for secret, mark in marks.items()
        if secret in text
        for found in re.finditer(f"(?={re.escape(secret)})", text)
    ]
    spans += (
        (*it.span(2), _HIDDEN) for form in (_URL_PASSWORD, _ASSIGNED) for it in form.finditer(text)
    )
    parts, done = list[str](), 0
    for start, end, mark in sorted(spans, key=lambda it: (it[0], -it[1])):
        if start >= done:
            parts += text[done:start], mark
        done = max(done, end)
    return "".join(parts) + text[done:]


def _has_the_same_files(spec: Spec, started_at: float) -> bool:
    """One that is missing must have been so at `up` too. A deploy tool may have deleted it."""
    missing = 0
    for path in spec.env_files:
        try:
            if max(os.stat(path).st_ctime, os.lstat(path).st_ctime) > started_at:
                return False
        except OSError:
            missing += 1
    return missing <= (spec.env_file_digest or "").count(_NO_VARIABLES)


def _in_arguments(argv: list[str]) -> Iterator[str]:
    line = " ".join(argv)
    yield from (it[2] for it in _URL_PASSWORD.finditer(line))
    quoted = (*(it[2] for it in _ASSIGNED.finditer(line)), *_OPTION.findall(line))
    yield from (it.strip("\"'") for it in quoted)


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
