"""`[output]` and a process's `output` table. No message quotes a URL or a token."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Annotated, Any
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from durafold.supervisor.config import values
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.output.segments import DEFAULT_LIMIT, SMALLEST_LIMIT

TOKEN_VARIABLE = "DURAFOLD_OUTPUT_TOKEN"

_KEY = r"^[A-Za-z0-9_][A-Za-z0-9_.:/@#-]{0,127}\Z"
_SINK = r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*"
_LONGEST_SECRET = 8000


class Streams(Struct, frozen=True):
    """What each process may have its own of."""

    limit: Annotated[int, Meta(ge=SMALLEST_LIMIT)] | None = DEFAULT_LIMIT
    stdout_key: Annotated[str, Meta(pattern=_KEY)] = "stdout"
    stderr_key: Annotated[str, Meta(pattern=_KEY)] = "stderr"


class Destination(Struct, frozen=True):
    """With neither `sink` nor `url`, lines stay in the spool."""

    sink: str | None = None
    folder: str = ""
    """Where `sink` is imported from."""
    url: str | None = None
    token: str | None = None
    timeout: Annotated[float, Meta(gt=0)] = 30.0


class OutputPlan(Struct, frozen=True):
    destination: Destination = Destination()
    usual: Streams = Streams()
    processes: dict[str, Streams] = {}
    """Only those that differ from the usual."""


def _limit(value: object) -> int | None:
    try:
        return values.history_limit(value)
    except Mistake:
        raise Mistake(
            'give a size of at least "1MiB", such as "256MiB" or "2GB", or "unlimited"'
        ) from None


def _key(value: object) -> str:
    if not isinstance(value, str) or not re.match(_KEY, value):
        raise Mistake('give 1 to 128 ASCII letters, digits or _.:/@#-, such as "web.out"')
    return value


def _sink(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(_SINK, value):
        raise Mistake('give MODULE:FUNCTION, such as "sinks:store"; an HTTP address goes in `url`')
    return value


def _is_one_word(value: str) -> bool:
    return len(value) <= _LONGEST_SECRET and re.fullmatch("[!-~]+", value) is not None


def _url(value: object) -> str:
    if isinstance(value, str) and _is_one_word(value):
        with contextlib.suppress(ValueError):
            parts = urlsplit(value)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return value
    raise Mistake('give an address in ASCII without spaces, such as "https://example.com/logs"')


def _token(value: object) -> str:
    if not isinstance(value, str) or not _is_one_word(value):
        raise Mistake(f"give at most {_LONGEST_SECRET:,} ASCII characters, without spaces")
    return value


PROCESS: Mapping[str, Callable[[Any], Any]] = {
    "limit": _limit,
    "stdout_key": _key,
    "stderr_key": _key,
}
TOP: Mapping[str, Callable[[Any], Any]] = {
    **PROCESS,
    "sink": _sink,
    "url": _url,
    "token": _token,
    "timeout": values.delay,
}


def build(
    top: Mapping[str, Any],
    processes: Mapping[str, Mapping[str, Any]],
    folder: str,
    note: Callable[[tuple[str, ...], str], None],
) -> OutputPlan:
    """From the tables as `TOP` and `PROCESS` have read them. `folder` is the config's."""
    shared = {name: top[name] for name in PROCESS if name in top}
    usual = Streams(**shared)
    own = {name: Streams(**{**shared, **table}) for name, table in processes.items()}
    own = {name: streams for name, streams in own.items() if streams != usual}
    places = {("output",): usual} | {("process", name, "output"): it for name, it in own.items()}
    for key, streams in places.items():
        if streams.stdout_key == streams.stderr_key:
            note(key, "give stdout_key and stderr_key different values")
    if "sink" in top and "url" in top:
        note(("output", "sink"), "it takes the place of the spool that `url` drains: keep one")
    if "sink" in top:
        package = re.split("[.:]", top["sink"])[0]
        if package == "__main__" or not (
            PathFinder.find_spec(package, [folder]) or find_spec(package)
        ):
            note(("output", "sink"), f"there is no module {package}: put it beside the config")
    token = top.get("token")
    if token is None and "url" in top and (given := os.environ.get(TOKEN_VARIABLE, "").strip()):
        try:
            token = _token(given)
        except Mistake as mistake:
            note(("output", "token"), f"in {TOKEN_VARIABLE}, {mistake}")
    destination = Destination(
        top.get("sink"),
        folder if "sink" in top else "",
        top.get("url"),
        token if "url" in top else None,
        top.get("timeout", Destination().timeout),
    )
    return OutputPlan(destination, usual, own)
