"""Launch specs: private files that the event log names by digest."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from durafold.os import files
from durafold.supervisor import layout

UNREADABLE = "unreadable"
"""In place of the digest of an env file that has a mistake."""

_KEY = f"{layout.SPECS}/key"
_KEY_BYTES = 32
_OUR_FILE = re.compile(r"[0-9a-f]{24}\.json(\.draft)?")  # The data folder may be the user's own.

_uncommitted: dict[object, set[str]] = {}
"""For each open `until_committed` block, the digests that have been stored since it began."""


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Defaults are left out, so that a field added later changes no digest."""

    argv: list[str]
    cwd: str
    env: dict[str, str] = {}
    env_file: str | None = None
    """The first of its own."""
    env_file_digest: str | None = None
    """Of the variables that `up` found in all its env files. Each start reads them anew."""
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
    later_env_files: tuple[str, ...] = ()
    withhold: tuple[str, ...] = ()
    shared_env: dict[str, str] = {}
    """From the top of the config, as are the next two."""
    shared_env_files: tuple[str, ...] = ()
    shared_withhold: tuple[str, ...] = ()
    umask: int | None = None
    rlimits: dict[str, tuple[int | None, int | None]] = {}
    """The config's `limits`, as `guardian.limits` takes them."""

    @property
    def own_env_files(self) -> tuple[str, ...]:
        return (self.env_file, *self.later_env_files) if self.env_file else ()

    @property
    def env_files(self) -> tuple[str, ...]:
        return (*self.shared_env_files, *self.own_env_files)

    @property
    def has_broken_env_file(self) -> bool:
        return self.env_file_digest == UNREADABLE


class Bounds(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the top of the config says for jobs too. It has no secret, and is in no job's digest."""

    withhold: tuple[str, ...] = ()
    umask: int | None = None
    rlimits: dict[str, tuple[int | None, int | None]] = {}

    def around(self, spec: Spec) -> Spec:
        umask, rlimits = self.umask, self.rlimits
        return replace(spec, shared_withhold=self.withhold, umask=umask, rlimits=rlimits)


def store(specs: Iterable[Spec]) -> list[str]:
    """Their digests. These are keyed, so the log can't be used to test guesses at a secret."""
    key, digests = read_key("."), []
    for spec in specs:
        digests.append(digest_of(spec, key))
        if load(digests[-1]) != spec:
            files.write_file(_path(digests[-1]), _encode(spec), durable=True)
    for stored in _uncommitted.values():
        stored.update(digests)
    return digests


@contextlib.contextmanager
def until_committed() -> Iterator[None]:
    """Wraps `store` and the commit that names its digests, so that no sweep comes between them."""
    block = object()
    _uncommitted[block] = set()
    try:
        yield
    finally:
        del _uncommitted[block]


def digest_of(value: msgspec.Struct, key: bytes) -> str:
    return hashlib.blake2b(_encode(value), key=key, digest_size=12).hexdigest()


def read_key(data_dir: str) -> bytes:
    """It is made by whichever of the owner and any number of `up`s first needs it."""
    files.make_folders(os.path.join(data_dir, layout.SPECS))
    file = os.open(os.path.join(data_dir, _KEY), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if os.fstat(file).st_size < _KEY_BYTES:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file).st_size < _KEY_BYTES:
                os.write(file, os.urandom(_KEY_BYTES))
                os.fsync(file)
        return os.pread(file, _KEY_BYTES, 0)
    finally:
        os.close(file)


def _encode(value: msgspec.Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(value), sort_keys=True).encode()


def load(digest: str) -> Spec | None:
    try:
        return msgspec.convert(files.read_json(_path(digest)), Spec)
    except msgspec.ValidationError:
        return None


def keep_only(digests: Collection[str | None]) -> bool:
    """A secret that has left the config should not stay on disk.

    False if others had to be kept too, since their commit may be yet to come.
    """
    spared = set[str]().union(*_uncommitted.values()).difference(digests)
    kept = {*digests, *spared}
    with contextlib.suppress(OSError):
        for name in os.listdir(layout.SPECS):
            if _OUR_FILE.fullmatch(name) and name.removesuffix(".json") not in kept:
                os.unlink(f"{layout.SPECS}/{name}")
    return not spared


def _path(digest: str) -> str:
    return f"{layout.SPECS}/{digest}.json"
