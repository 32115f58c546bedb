"""The candidate's part in a replacement. It ends with the owner's lock, or with nothing changed.

    the incumbent ...                                  the candidate ...
    prepares, commits and exits                        takes its place
    dies at any step                                   takes its place
    loses its reply to the commit                      reads the outcome from the log
    answers nothing, or stays on after the commit      kills it at the deadline
    lacks the protocol                                 kills it, if the config is unchanged
    refuses, can't be reached, or answers nonsense     gives up

The candidate appends nothing and runs no effect until the incumbent is dead.

It first loads its code, replays the log, and binds a new control path or tries out the socket's
mode, owner and group on a temporary name. `ReplacementPrepared` then fences the incumbent, which
refuses all but reading requests. `ReplacementCommitted` raises the epoch and names the new
authority. If the candidate dies before that commit, `ReplacementAborted` lifts the fence. If it
dies afterwards, the guardian brings back an owner of the new authority, and the next `up` applies
the config.

Killing a silent incumbent is how a suspended owner loses the log's lock; the library itself never
kills a lock's holder. An incumbent without the protocol recorded no digest, so its config is
compared part by part. The candidates of several `up`s take turns and the last one wins; a suspended
candidate is killed by the next, at the deadline.

A new control path is left alone, and `up` fails, if it is in use, is not a socket, or is another
user's. A dead socket of the supervisor's user or of `control.owner` is replaced.
"""

import contextlib
import os
import time
from typing import NamedTuple

import msgspec

from durafold import LogMissing, Refused
from durafold.os import sockets
from durafold.os.processes import identity
from durafold.reading import read
from durafold.supervisor import presence
from durafold.supervisor.config import unchanged
from durafold.supervisor.config.plan import Plan
from durafold.supervisor.containment import subtree
from durafold.supervisor.control import server as control
from durafold.supervisor.control.client import ASK_AGAIN, PATIENCE, POLL, advertised_socket
from durafold.supervisor.owner import launching, machines, replacing
from durafold.supervisor.owner.incumbent import (
    Absent,
    Holder,
    Incumbent,
    LacksCommand,
    Malformed,
    NotReplaced,
    Silent,
    require_same_pid_namespace,
)
from durafold.supervisor.owner.model import Force, Owner

_LAST_CALL = 1.0
_STEPS = 4
"""How many timeouts a sound candidate can take: unreachable, prepare, commit, exit."""


class Inheritance(NamedTuple):
    replacement: str | None = None
    ousted: Force | None = None
    listener: sockets.Listener | None = None
    """Bound during the preparation, if the control path is a new one."""


class _Needless(Exception):
    """The owner is as wanted already, or is going down."""


def succeed(plan: Plan) -> Inheritance | None:
    """Returns as the holder of the owner's lock; None if there is nothing to replace."""
    require_same_pid_namespace()
    turn = _await_turn(plan.settings.replace_timeout)
    try:
        return _Candidacy(plan).run()
    except _Needless:
        return None
    finally:
        os.close(turn)


def _await_turn(timeout: float) -> int:
    """One candidate at a time. One that is suspended must not hold up the rest for ever."""
    while (turn := presence.take(".", "candidate")) is None:
        with Holder.find("candidate") as rival:
            if rival is None:
                time.sleep(POLL)
                continue
            began = time.monotonic()
            while presence.holder(".", "candidate") == rival.pid and not rival.ends_within(POLL):
                stat = identity.read_stat(rival.pid)
                patience = timeout if stat and stat.suspended else _STEPS * timeout + PATIENCE
                if time.monotonic() - began > patience:
                    rival.kill(PATIENCE)
    return turn


class _Candidacy:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._timeout = plan.settings.replace_timeout
        self._authority = launching.authority_of(plan.settings)
        self._id: str | None = None
        self._ousted: Force | None = None
        self._listener: sockets.Listener | None = None

    def run(self) -> Inheritance:
        with contextlib.suppress(LogMissing):
            # Code that can't read the log must not get it.
            read(".", machines.needed(self._plan.settings), strict=True)
        try:
            patience = time.monotonic() + PATIENCE
            while presence.take(".", "owner") is None:
                with Incumbent.find("owner") as incumbent:
                    if incumbent is not None:
                        subtree.follow(self._plan.settings.containment.root, incumbent.pid)
                        self._replace(incumbent)
                    elif time.monotonic() > patience:
                        raise NotReplaced("the owner is not a process here: run `up` where it runs")
                    else:
                        time.sleep(POLL)
        except BaseException:
            if self._listener:
                self._listener.close()
            raise
        return Inheritance(self._id, self._ousted, self._listener)

    def _replace(self, incumbent: Incumbent) -> None:
        """Returns once that process is dead.

        The log is read again when an answer is news, and at the deadline. An incumbent that is
        hindered as before has committed nothing that concerns us.
        """
        self._id, self._ousted = os.urandom(8).hex(), None
        deadline = time.monotonic() + self._timeout
        state, is_overdue = launching.logged("."), False
        hindrance: str | None = ""
        while not incumbent.ends_within(0):
            if state.heir == self._id:
                if not incumbent.ends_within(self._timeout):
                    self._oust(incumbent, "deadline")
                return
            if state.pid == incumbent.pid and state.authority == self._authority:
                raise _Needless
            if is_overdue:
                raise self._failure(incumbent, hindrance or "the log does not show its commit")
            before, hindrance = hindrance, self._negotiate(incumbent, state)
            if incumbent.ends_within(10 * POLL):
                return
            if (is_overdue := time.monotonic() > deadline) or hindrance != before:
                state = launching.logged(".")

    def _secure_socket(self, incumbent: Incumbent) -> None:
        settings = self._plan.settings
        incumbent.connect().close()  # Or it may be just starting, and about to bind that path.
        if self._listener is None:
            if incumbent.listens_at(settings.control_path):
                control.bind(settings, rehearsal=True).close()
            else:
                self._listener = control.bind(settings)

    def _negotiate(self, incumbent: Incumbent, state: Owner) -> str | None:
        """What was in the way, if trying again may help. Both requests may be repeated."""
        own = identity.read_stat(os.getpid())
        assert own and self._id
        prepare = replacing.PrepareRequest(
            self._id,
            state.epoch,
            state.authority,
            self._authority,
            own.pid,
            own.start_ticks,
            self._timeout,
        )
        try:
            self._secure_socket(incumbent)
            try:
                incumbent.ask(msgspec.to_builtins(prepare), self._timeout)
            except LacksCommand:
                self._require_unchanged(incumbent)
                self._oust(incumbent, "legacy")
                return None
            incumbent.ask(msgspec.to_builtins(replacing.CommitRequest(self._id)), self._timeout)
        except Silent:
            self._overrule(incumbent)
        except Absent as why:
            return str(why)
        except (LacksCommand, Malformed):
            raise self._failure(incumbent, "its reply was malformed") from None
        except Refused as refusal:
            if refusal.code == "control_socket_unusable":
                raise self._failure(incumbent, str(refusal)) from None
            if refusal.code == "going_down":
                raise _Needless from None
            why_not = f"it answered {refusal.code[:100]}: {str(refusal)[:1000]}"
            if refusal.code not in (*ASK_AGAIN, "authority_changed"):
                raise self._failure(incumbent, why_not) from None
            return why_not
        return None

    def _overrule(self, incumbent: Incumbent) -> None:
        """An incumbent that answers a ping is waiting for the log, and so would its successor."""
        try:
            incumbent.ask({"command": "ping"}, _LAST_CALL)
        except Silent:
            if launching.logged(".").authority is None:
                self._require_unchanged(incumbent)
            self._oust(incumbent, "deadline")
            return
        except (Absent, LacksCommand, Malformed, Refused):
            pass
        if launching.logged(".").heir != self._id and not incumbent.ends_within(_LAST_CALL):
            why = f"it runs, but did not get to the log within {self._timeout:g} s"
            raise self._failure(incumbent, why)

    def _require_unchanged(self, incumbent: Incumbent) -> None:
        if change := unchanged.difference(self._plan, incumbent.pid):
            raise self._failure(
                incumbent,
                f"it has no replacement protocol, and {change}. "
                "Run `up` with the config that it has, and then with the new one",
            )

    def _oust(self, incumbent: Incumbent, force: Force) -> None:
        path = advertised_socket(".")
        left = os.lstat(path) if incumbent.listens_at(path) else None
        incumbent.kill(PATIENCE)
        self._ousted = force
        with contextlib.suppress(OSError):
            if left:
                sockets.remove_if_dead(path, left.st_uid)

    def _failure(self, incumbent: Incumbent, why: str) -> NotReplaced:
        return NotReplaced(f"the owner, pid {incumbent.pid}, was not replaced: {why}")
