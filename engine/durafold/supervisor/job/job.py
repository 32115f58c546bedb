"""What a job is, what comes back, and what makes one malformed. Nothing here needs trio."""

import re
from typing import Literal

import msgspec
from msgspec import Struct

from durafold import Refused
from durafold.os.workspace import RESERVED

MOST_FILE_BYTES = 1 << 20
MOST_ENTRIES = 10_000
USUAL_ENTRIES = 1000
MOST_PATH_CHARACTERS = 800
MOST_PATH_PARTS = 64
MOST_NAME_BYTES = 255
MOST_ID_CHARACTERS = 200
LONGEST_TIMEOUT = 86_400

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
NAME_RULE = "use 1 to 64 ASCII letters, digits, '_', '.' or '-', with no '.' or '-' first"

_WRITING = ("content", "expected_version", "expected_checksum", "timeout")
OPTIONS = {
    "process.start": (),
    "process.stop": (),
    "process.status": (),
    "config.write": _WRITING,
    "files.read": ("max_bytes",),
    "files.write": (*_WRITING, "data", "executable"),
    "files.list": ("recursive", "filter", "limit", "after"),
}
"""The fields that each capability takes, besides those of every job."""
CAPABILITIES = tuple(OPTIONS)
_EVERY_OPTION = sorted({option for some in OPTIONS.values() for option in some})


class Scope(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Either `server` and `workspace`, or the name of a `server_root`."""

    server: str | None = None
    workspace: str | None = None
    server_root: str | None = None


class Job(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One thing to do, to the path `target` in a scope. docs/jobs.md describes the fields."""

    id: str
    scope: Scope
    capability: str
    target: str
    command_id: str | None = None
    content: str | None = None
    data: bytes | None = None
    expected_version: int | None = None
    expected_checksum: str | None = None
    executable: bool | None = None
    timeout: float | None = None
    max_bytes: int | None = None
    recursive: bool | None = None
    filter: str | None = None
    limit: int | None = None
    after: str | None = None


class Entry(Struct, frozen=True):
    """One name in a listing.

    `kind` is "file", "directory", "symlink" or "other". `path` starts at the scope, so it can be
    the target of a job, and `key` is the same. Entries are sorted by path, in code point order.
    """

    name: str
    kind: str
    path: str
    key: str


class Exit(Struct, frozen=True):
    kind: Literal["clean", "error", "signal", "requested", "unknown"]
    code: int | None
    signal: str | None


class Result(Struct, frozen=True, omit_defaults=True):
    """What a job did or found. Fields that its capability has no use for are None.

    `state` is "done" for a file job. For a process it is the present state, even in the answer to a
    repeated `command_id`. `unreadable` has the first 1,000 folders that a listing could not enter.
    """

    id: str
    capability: str
    target: str
    state: str
    duplicate: bool | None = None
    version: int | None = None
    checksum: str | None = None
    size: int | None = None
    content: str | None = None
    data: bytes | None = None
    entries: tuple[Entry, ...] | None = None
    truncated: bool | None = None
    process: str | None = None
    generation: int | None = None
    exit: Exit | None = None
    error: str | None = None
    unreadable: tuple[str, ...] | None = None


def parse(job: object) -> Job:
    """From its JSON fields, or from a `Job`, whose constructor checks no types."""
    if isinstance(job, Job):
        job = msgspec.structs.asdict(job)
        if isinstance(job["scope"], Scope):
            job["scope"] = msgspec.structs.asdict(job["scope"])
    try:
        return msgspec.convert(job, Job)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = "it is not valid Unicode" if isinstance(error, UnicodeError) else str(error)
        raise Refused("bad_job", f"this is no job: {problem[:300]}") from None


def check(job: Job, capabilities: tuple[str, ...]) -> None:
    """Of a job whose fields have the right types."""
    if job.capability not in capabilities:
        raise Refused(
            "unsupported_capability",
            f"{job.capability[:80]!r} is not on offer here, only: {', '.join(capabilities)}",
        )
    for name in _EVERY_OPTION:
        taken = getattr(job, name) is None or name in OPTIONS[job.capability]
        _require(taken, f"{job.capability} takes no {name}")
    for name in ("id", "command_id", "filter"):
        text = getattr(job, name)
        fits = text is None or (0 < len(text) <= MOST_ID_CHARACTERS and text.isprintable())
        _require(fits, f"{name} must have 1 to {MOST_ID_CHARACTERS} printable characters")
    for name, least, most in (
        ("expected_version", 0, 1 << 53),
        ("timeout", 0, LONGEST_TIMEOUT),
        ("max_bytes", 0, MOST_FILE_BYTES),
        ("limit", 1, MOST_ENTRIES),
    ):
        number = getattr(job, name)
        _require(number is None or least <= number <= most, f"{name} must be {least} to {most:,}")
    if job.expected_checksum is not None:
        sound = re.fullmatch("sha256:[0-9a-f]{64}", job.expected_checksum) is not None
        _require(sound, "expected_checksum must be 'sha256:' and 64 lowercase hex digits")
    _check_scope(job.scope)


def _check_scope(scope: Scope) -> None:
    names = {name: getattr(scope, name) for name in scope.__struct_fields__}
    given = {field: name for field, name in names.items() if name is not None}
    if set(given) not in ({"server", "workspace"}, {"server_root"}):
        raise Refused("bad_scope", "a scope is a server and a workspace, or else a server_root")
    for field, name in given.items():
        if not NAME.fullmatch(name):
            raise Refused("bad_scope", f"{field} is a name, not a path: {NAME_RULE}")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise Refused("bad_job", problem)


def inside(path: str, role: str) -> str:
    """The one spelling of a path in a scope; empty for the scope's own folder."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not path:
        problem = "is empty"
    elif len(path) > MOST_PATH_CHARACTERS or len(parts) > MOST_PATH_PARTS:
        problem = f"may have {MOST_PATH_CHARACTERS} characters and {MOST_PATH_PARTS} parts at most"
    elif path.startswith("/"):
        problem = "is absolute: give a path inside the scope"
    elif ".." in parts:
        problem = "has '..' in it: give a path inside the scope"
    elif re.search("[\0\ud800-\udfff]", path):
        problem = "must be valid Unicode, without NUL"
    elif any(len(part.encode()) > MOST_NAME_BYTES for part in parts):
        problem = f"has a name of more than {MOST_NAME_BYTES} bytes"
    elif any(part.startswith(RESERVED) for part in parts):
        problem = f"has a name that starts with {RESERVED!r}, and those are durafold's own"
    else:
        return "/".join(parts)
    raise Refused("path_refused", f"the {role} {problem}")


def bytes_to_write(job: Job) -> bytes:
    wanted = "content" if job.capability == "config.write" else "either content or data"
    _require((job.content is None) != (job.data is None), f"{job.capability} needs {wanted}")
    try:
        data = job.data or (job.content or "").encode()
    except UnicodeError:
        raise Refused("bad_job", "content must be valid Unicode: give bytes as data") from None
    if len(data) > MOST_FILE_BYTES:
        raise Refused("file_write_too_large", f"a job writes {MOST_FILE_BYTES:,} bytes at most")
    return data
