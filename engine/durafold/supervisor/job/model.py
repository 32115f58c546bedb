"""The rules for one file of a workspace. The key is its scope and its path.

A writer first puts the content in a draft beside the file, under a cleanup lease. `Write` is the
point of no return: before it the draft is the lease's to remove, and after it this machine's to
rename into place.

Invariants:

- At most one write is under way, and it stays pending until its outcome is known.
- The version is the number of writes that have taken the file's place. A failed one uses none.
- A write is accepted only if what its writer expected still holds.
- A path that has a version is never erased, since writers compare theirs with it.
"""

from msgspec import Struct

from durafold import Command, Context, Effect, Event, Machine, Refused, State, replace
from durafold.kits.lifetimes import RETAIN

REMEMBERED_FAILURES = 32


class Draft(Struct, frozen=True):
    root: str
    """The folder at which both paths start, percent-encoded."""
    path: str
    destination: str
    inode: int
    """Tells whether a draft that is gone has become the file."""
    digest: str
    """Of the content, with a key that is not in the log."""
    replaces: str | None = None
    """The stamp that the file had when its checksum was compared, and must still have."""


class Failure(Struct, frozen=True):
    write: int
    code: str
    reason: str


class File(State):
    version: int = 0
    writes: int = 0
    """How many were accepted, which is also the number of the latest."""
    draft: Draft | None = None
    failures: tuple[Failure, ...] = ()
    """The latest ones, for writers who ask again."""


class Write(Command):
    draft: Draft
    expected_version: int | None = None
    checksum_matches: bool = True


class NoteWritten(Command):
    write: int


class NoteNotWritten(Command):
    failure: Failure


class WriteAccepted(Event):
    write: int
    draft: Draft


class FileWritten(Event):
    version: int


class WriteFailed(Event):
    failure: Failure


class Publish(Effect):
    write: int
    draft: Draft


FileEvent = WriteAccepted | FileWritten | WriteFailed


def decide(
    state: File, command: Write | NoteWritten | NoteNotWritten, ctx: Context
) -> list[FileEvent]:
    match command:
        case Write() if state.draft:
            raise Refused("file_busy", f"another write to {ctx.key} is under way")
        case Write(_, int(expected)) if expected != state.version:
            raise Refused(
                "file_version_conflict",
                f"{ctx.key} is at version {state.version}, not {expected}: read it again",
            )
        case Write(checksum_matches=False):
            raise Refused(
                "file_version_conflict",
                f"{ctx.key} does not have the expected checksum: read it again",
            )
        case Write(draft):
            return [WriteAccepted(state.writes + 1, draft)]
        case NoteWritten(write) if state.draft and write == state.writes:
            return [FileWritten(state.version + 1)]
        case NoteNotWritten(failure) if state.draft and failure.write == state.writes:
            return [WriteFailed(failure)]
    return []


def evolve(state: File, event: FileEvent) -> File:
    match event:
        case WriteAccepted(write, draft):
            return replace(state, writes=write, draft=draft)
        case FileWritten(version):
            return replace(state, version=version, draft=None)
        case WriteFailed(failure):
            failures = (*state.failures, failure)[-REMEMBERED_FAILURES:]
            return replace(state, draft=None, failures=failures)


def pending(state: File) -> list[Publish]:
    return [Publish(state.writes, state.draft)] if state.draft else []


def has_ended(state: File, write: int) -> bool:
    return state.writes > write or state.draft is None


def failure_of(state: File, write: int) -> Failure | None:
    """Of a write that has ended. None only if it is known to have taken the file's place."""
    if _failed(state) > len(state.failures) and write < state.failures[0].write:
        return Failure(write, "command_id_expired", "its outcome is no longer known")
    return next((it for it in state.failures if it.write == write), None)


def was_never_written(state: File) -> bool:
    return state.version == 0 and state.draft is None


def _failed(state: File) -> int:
    return state.writes - state.version - (state.draft is not None)


def every_write_is_pending_or_counted_or_failed(state: File) -> bool:
    return min(_failed(state), REMEMBERED_FAILURES) == len(state.failures)


workspace = Machine(
    "workspace",
    File,
    decide,
    evolve,
    pending,
    invariants=[every_write_is_pending_or_counted_or_failed],
    final=was_never_written,
    retain=RETAIN,
)
