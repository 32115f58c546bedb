"""Launch specs: private files that the event log names by digest."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable

import msgspec

from durafold.system import layout

_KEY = f"{layout.SPECS}/key"
_OUR_FILE = re.compile(r"[0-9a-f]{24}\.json(\.draft)?")  # The data folder may be the user's own.


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Defaults are left out, so that a field added later changes no digest."""

    argv: list[str]
    cwd: str
    env: dict[str, str] = {}
    env_file: str | None = None
    env_file_digest: str | None = None
    """Of the variables that `up` found in it. Each start reads the file anew."""
    user: str | None = None
    ports: tuple[int, int] | None = None
    region: str | None = None
    purge: bool = False
    strict: bool = False
    limits: dict[str, str] | None = None
    """Its tier's: control files, and what to write to them. None for the default tier."""
    release: str | None = None
    host: str | None = None
    """An instance's, as are the absolute paths `socket` and `db`."""
    socket: str | None = None
    db: str | None = None
    root: str | None = None
    """A job's: `cwd` and the executable are below it, and no symlink is followed to either."""


def store(specs: Iterable[Spec]) -> list[str]:
    """Their digests. These are keyed, so the log can't be used to test guesses at a secret."""
    try:
        with open(_KEY, "rb") as file:
            key = file.read(32)
    except FileNotFoundError:
        key = os.urandom(32)
        layout.write_file(_KEY, key, durable=True)
    digests = []
    for spec in specs:
        data = json.dumps(msgspec.to_builtins(spec), sort_keys=True).encode()
        digests.append(hashlib.blake2b(data, key=key, digest_size=12).hexdigest())
        if load(digests[-1]) != spec:
            layout.write_file(_path(digests[-1]), data, durable=True)
    return digests


def load(digest: str) -> Spec | None:
    try:
        return msgspec.convert(layout.read_json(_path(digest)), Spec)
    except msgspec.ValidationError:
        return None


def keep_only(digests: Collection[str | None]) -> None:
    """A secret that has left the config should not stay on disk."""
    with contextlib.suppress(OSError):
        for name in os.listdir(layout.SPECS):
            if _OUR_FILE.fullmatch(name) and name.removesuffix(".json") not in digests:
                os.unlink(f"{layout.SPECS}/{name}")


def _path(digest: str) -> str:
    return f"{layout.SPECS}/{digest}.json"
