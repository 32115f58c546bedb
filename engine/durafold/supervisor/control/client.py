"""The client's end of the control socket. It blocks, and does without trio."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from durafold import Error, Refused, UsageError
from durafold.os import files, json_lines, sockets
from durafold.supervisor import layout, presence
from durafold.supervisor.control import protocol

POLL = 0.01
PATIENCE = 30.0
"""For an owner to answer at all. A stop that it is carrying out may take any time."""
_STATUS_PATIENCE = 1.0

# Nothing was done, or repeating it is harmless, and the next owner will do better.
ASK_AGAIN = ("busy", "fenced", "engine_closed", "outcome_unknown")


class NoAnswer(Error):
    code = "no_answer"


class Client:
    def __init__(self, data_dir: str, outside_socket: str | None = None) -> None:
        """`outside_socket` is for a user who may use the control socket, but not the folder."""
        self._outside_socket = outside_socket
        if "://" in data_dir:
            raise UsageError("the supervisor keeps its data in a folder: give a path, not a URL")
        self.data_dir = os.path.realpath(data_dir)
        if os.path.exists(self.data_dir) and not os.path.isdir(self.data_dir):
            raise UsageError(f"{data_dir} can't be the data folder: it is a file")

    def holder(self, role: presence.Role) -> int | None:
        return presence.holder(self.data_dir, role)

    def has_survivor(self) -> bool:
        return any(self.holder(role) for role in ("candidate", "owner", "guardian"))

    def ask_once(self, command: str, timeout: float | None = None, **arguments: Any) -> Any:
        """Raises `NoAnswer` if no owner took the request, or it died over it."""
        path = self._outside_socket or self._socket()
        request = protocol.encode(command=command, **arguments)
        if len(request) > protocol.MOST_REQUEST_BYTES:
            raise UsageError(f"the request exceeds {protocol.MOST_REQUEST_BYTES:,} bytes")
        try:
            with sockets.connect(path) as connection:
                connection.settimeout(timeout)
                connection.sendall(request)
                line = json_lines.LineReader().read(connection, timeout)
        except OSError as error:
            raise NoAnswer(f"{path}: {error.strerror or error}") from None
        return result_of(line, path)

    def _socket(self) -> str:
        # Without an owner, the socket is a leftover or, in a copied folder, somebody else's.
        if self.holder("owner") is None:
            raise NoAnswer("there is no owner")
        return advertised_socket(self.data_dir)

    def ask(self, command: str, **arguments: Any) -> Any:
        """Repeats the request until an owner answers, for as long as one is to be expected."""
        if self._outside_socket:
            return self.ask_once(command, **arguments)
        self.await_owner(self.require_survivor)
        while True:
            with contextlib.suppress(NoAnswer):
                return self.ask_once(command, **arguments)
            time.sleep(POLL)
            self.await_owner(lambda: self.require_survivor(unanswered=command))

    def require_survivor(self, unanswered: str | None = None) -> None:
        if self.has_survivor():
            return
        why = (
            f"durafold is not running here, in {self.data_dir}: start it with `durafold up`, "
            "or name the config of the one that runs with -c FILE"
        )
        if self.status()["supervisor"] != "down":
            why = (
                "durafold has no owner and no guardian, and its processes may still run: "
                "`durafold up` takes them over, and `durafold down` stops them"
            )
        if unanswered:
            why = f"`{unanswered}` got no answer, and may or may not have been carried out. {why}"
        raise Refused("not_up", why)

    def await_owner(self, when_absent: Callable[[], None]) -> None:
        """Returns once an owner answers, calling `when_absent` for as long as there is none."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                self.ask_once("ping", timeout=_STATUS_PATIENCE)
                return
            except NoAnswer as silence:
                pid = self.holder("owner")
                if time.monotonic() > deadline:
                    raise given_up(pid, silence) from None
            if pid is None:
                when_absent()
            time.sleep(POLL)

    def status(self) -> protocol.Status:
        """From the owner if it answers soon, and else from the log."""
        return next(self.statuses())

    def statuses(self) -> Iterator[protocol.Status]:
        """The status at each look. While no owner answers, the log is read once, and again only
        when an owner or a guardian has come or gone."""
        read_under = None
        while True:
            try:
                status, read_under = self.ask_once("status", timeout=_STATUS_PATIENCE), None
            except NoAnswer:
                if self._outside_socket:
                    raise
                if (holders := (self.holder("owner"), self.holder("guardian"))) != read_under:
                    from durafold.supervisor.status import from_log

                    status, read_under = from_log(self.data_dir), holders
            yield status


def result_of(line: bytes, path: str) -> Any:
    """Any program may listen at `path`, if a user gave it as the target of a move."""
    match json_lines.decode(line):
        case {"ok": True, "result": result}:
            return result
        case {"ok": False, "error": {"code": str(code), "message": str(message)}}:
            raise NoAnswer(message) if code in ASK_AGAIN else Refused(code, message)
    raise NoAnswer(f"{path}: the reply was cut short or malformed")


def advertised_socket(data_dir: str) -> str:
    pointer = files.read_json(os.path.join(data_dir, layout.CONTROL_POINTER))
    return os.path.join(data_dir, pointer if isinstance(pointer, str) else layout.CONTROL_SOCKET)


def given_up(owner: int | None, silence: NoAnswer) -> NoAnswer:
    if owner is None:
        return NoAnswer(f"no owner could start within {PATIENCE:.0f} s: `durafold up` shows why")
    return NoAnswer(
        f"the owner, pid {owner}, did not answer within {PATIENCE:.0f} s ({silence}). "
        "Killing it is safe, and brings a new one"
    )
