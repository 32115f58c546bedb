"""Every error that durafold raises. `code` is stable; the message is for people."""


class Error(Exception):
    """The base of all durafold errors."""

    code = "error"


class Refused(Error):
    """Raised by `decide` to turn a command down. Nothing is appended."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message or code

    def __str__(self) -> str:
        return self.message


class AttemptFailed(Error):
    """Raised by a handler to fail an attempt with a message that may be stored in the log.

    Of any other exception only the type and the place are stored, since its text may hold a secret.
    `retry_after` lengthens the next backoff to that many seconds, and holds back every effect of a
    handler that has a `Rate`. `park` gives up at once. `uncertain=False` says that this attempt
    certainly changed nothing.
    """

    code = "attempt_failed"

    def __init__(
        self, message: str, *, retry_after: float = 0.0, park: bool = False, uncertain: bool = True
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.park = park
        self.uncertain = uncertain


class DefinitionError(Error):
    """A machine, a handler or a retry policy is badly defined."""

    code = "bad_definition"


class UsageError(Error):
    """A call had an argument that can't work, such as a command of another machine."""

    code = "bad_argument"


class MachineFault(Error):
    """`decide`, `evolve` or `pending` raised, or returned what it must not. See `__cause__`."""

    code = "machine_fault"


class UnstorableEvent(Error):
    """An event or an effect would not come back from the log as it went in."""

    code = "unstorable_event"


class LimitExceeded(Error):
    """A key, an event or a commit is past a stated limit."""

    code = "limit_exceeded"


class VersionConflict(Error):
    """The instance is not at `expected_version`."""

    code = "version_conflict"

    def __init__(self, message: str, expected: int = 0, actual: int = 0) -> None:
        super().__init__(message)
        self.expected = expected
        self.actual = actual


class CommandIdReused(Error):
    """A `command_id` was used before, for other instances than these."""

    code = "command_id_reused"


class WaitTimeout(Error, TimeoutError):
    """`wait` ran out of time."""

    code = "wait_timeout"


class EngineClosed(Error):
    """The engine was closed, or belongs to the process that forked this one."""

    code = "engine_closed"


class LockTimeout(Error):
    """Another live process kept the log's lock for too long. Nothing was appended."""

    code = "lock_timeout"


class ClaimLost(Error):
    """A handler sent a command after its engine had lost the effect's claim. It was refused."""

    code = "claim_lost"


class StorageError(Error):
    """The disk refused. Nothing was appended, and the call may be repeated."""

    code = "storage_error"


class LockUnusable(StorageError):
    """A lock can't be opened or taken. It is left as it is, and nothing was appended."""

    code = "lock_unusable"


class DiskFull(StorageError):
    """The disk is full. Nothing was appended; free some space and repeat the call."""

    code = "disk_full"


class Unreachable(StorageError):
    """The server that keeps the log does not answer, or turns us away. Nothing was appended."""

    code = "unreachable"


class LogMissing(StorageError):
    """There is no log in that folder or schema."""

    code = "log_missing"


class OutcomeUnknown(Error):
    """A commit may or may not be in the log. Repeat it with its `command_id`.

    An engine on a folder has stopped, and must be reopened first. One on PostgreSQL goes on.
    """

    code = "outcome_unknown"


class CorruptLog(Error):
    """Data that was once durable is damaged or missing. Nothing was changed."""

    code = "corrupt_log"

    def __init__(self, file: str, offset: int, problem: str) -> None:
        super().__init__(file, offset, problem)
        self.file = file
        self.offset = offset
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"the log is damaged in {self.file} at offset {self.offset}: {self.problem}. "
            "Restore it from a backup, or see what `durafold repair --dry-run` would drop"
        )


class UnsupportedFormat(Error):
    """The log was written by a later version of durafold."""

    code = "unsupported_format"


class UnreadableEvent(Error):
    """A stored event is sound, but this program's classes can't read it."""

    code = "unreadable_event"

    def __init__(self, seq: int, type: str, problem: str) -> None:
        super().__init__(seq, type, problem)
        self.seq = seq
        self.type = type
        self.problem = problem

    def __str__(self) -> str:
        return f"event {self.seq} ({self.type}) can't be read: {self.problem}"


class Stranded(Error):
    """This code can't serve one instance, as after a rollback. Nothing was appended.

    `reason` is "unreadable" for an event or a state that its classes can't read, "failing" if its
    `evolve` or `pending` raises, and "uncertain" if it can't tell which effects are in flight.
    """

    code = "stranded"

    def __init__(self, machine: str, key: str, reason: str, problem: str) -> None:
        super().__init__(machine, key, reason, problem)
        self.machine = machine
        self.key = key
        self.reason = reason
        self.problem = problem

    def __str__(self) -> str:
        if self.reason == "uncertain":
            advice = f"Say whether they are the same with `durafold settle {self.machine}`"
        elif self.reason == "failing":
            advice = "Correct this code, or run newer code that has the correction"
        else:
            advice = "If newer code wrote it, run that code; if not, correct this code"
        return f"{self.machine} {self.key!r} is stranded: {self.problem}. {advice}"


class HistoryCompacted(Error):
    """The events that were asked for have been folded into the base snapshot."""

    code = "history_compacted"

    def __init__(self, first_kept: int) -> None:
        super().__init__(first_kept)
        self.first_kept = first_kept

    def __str__(self) -> str:
        return f"the events before {self.first_kept} were compacted away; read from there on"
