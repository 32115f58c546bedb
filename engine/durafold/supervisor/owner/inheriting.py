"""Keeps the children's variables, umask and limits from one owner to the next.

They are those of the `up` that started the supervisor, until an `up --update-env` gives others.

Variables may be secrets, so their values stay in memory: the owner's and the guardian's. The data
folder has a record with a keyed digest of each. It lets `up` tell what differs, and lets a new
owner know the right value wherever it finds one, even in a child that has outlived them both.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from durafold import Refused
from durafold.os import files, json_lines, surroundings
from durafold.os.processes import identity
from durafold.os.surroundings import Surroundings
from durafold.supervisor import layout, presence
from durafold.supervisor.guardian import daemons
from durafold.supervisor.process import environment, specs

_GUARDIAN_PATIENCE = 5.0
_MOST_NAMED = 12
_OF_THE_SESSION = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|(COLOR)?TERM|TERM_\w+|LS_COLORS|TMUX(_PANE)?|STY|WINDOW(ID)?"
    r"|GPG_TTY|MOTD_SHOWN|SSH_(CLIENT|CONNECTION|TTY)|SUDO_\w+|XDG_(SESSION_\w+|SEAT|VTNR)"
    r"|INVOCATION_ID|JOURNAL_STREAM|MAINPID|MANAGERPID\w*|NOTIFY_SOCKET|SYSTEMD_EXEC_PID"
    r"|MEMORY_PRESSURE_\w+|WATCHDOG_\w+|DURAFOLD_FORCE_COLOR"
)
"""These differ between any two terminals, or two commands of one systemd unit."""


class _Record(msgspec.Struct, frozen=True):
    realm: str
    digests: dict[str, str]
    path: str | None
    """PATH is no secret, and is the one that a restart can least do without."""
    umask: int
    limits: dict[str, tuple[int, int]]


def _digest(key: bytes, name: str, value: str) -> str:
    entry = f"{name}={value}".encode(errors="backslashreplace")
    return hashlib.blake2b(entry, key=key, digest_size=12).hexdigest()


def _record_of(it: Surroundings, data_dir: str) -> _Record:
    key = specs.read_key(data_dir)
    digests = {name: _digest(key, name, value) for name, value in it.variables.items()}
    return _Record(identity.realm(data_dir), digests, it.variables.get("PATH"), it.umask, it.limits)


def _recorded(data_dir: str) -> _Record | None:
    """None after a reboot, and in a copy of the folder."""
    with contextlib.suppress(OSError, msgspec.ValidationError):
        stored = files.read_json(os.path.join(data_dir, layout.SURROUNDINGS))
        if (record := msgspec.convert(stored, _Record)).realm == identity.realm(data_dir):
            return record
    return None


def _survivors(data_dir: str) -> Iterator[int]:
    """The pids of what is left of a supervisor: another owner, the guardian, and the children."""
    for pid in presence.holder(data_dir, "owner"), presence.holder(data_dir, "guardian"):
        if pid and pid != os.getpid():
            yield pid
    with contextlib.suppress(OSError):
        realm = identity.realm(data_dir)
        for generation in os.listdir(os.path.join(data_dir, layout.CHILDREN)):
            folder = os.path.join(data_dir, layout.child_folder(generation))
            receipt = files.read_json(f"{folder}/{layout.STARTED}")
            if receipt and identity.is_running(identity.Identity(*receipt["child"]), realm):
                yield receipt["child"][1]


# In the owner, which runs in the data folder.


def find(first: dict[str, Any] | None, open_files: int) -> Surroundings:
    """What a new owner is to hand down. A candidate asks while the incumbent lives.

    `first` is what it was started for, and `open_files` the soft limit of whoever started it.
    """
    if first and (given := first["request"].get("surroundings")):
        return msgspec.convert(given, Surroundings)
    own = _with_open_files(surroundings.own(), open_files)
    if first is not None and not any(_survivors(".")):
        return own
    if record := _recorded("."):
        with contextlib.suppress(OSError):
            return Surroundings(_recover(record, own.variables), record.umask, record.limits)
    return own if first is None else _observe(own)


def _with_open_files(it: Surroundings, soft: int) -> Surroundings:
    """Owner and guardian have raised theirs."""
    return it._replace(limits={**it.limits, "nofile": (soft, it.limits["nofile"][1])})


def _recover(record: _Record, own: dict[str, str]) -> dict[str, str]:
    def sources() -> Iterator[dict[str, str]]:
        yield own
        yield {} if record.path is None else {"PATH": record.path}
        yield _ask_guardian() or {}
        for pid in _survivors("."):
            with contextlib.suppress(OSError):
                yield surroundings.variables_of(pid)

    key, missing, found = specs.read_key("."), dict(record.digests), {}
    for source in sources():
        for name in source.keys() & missing.keys():
            if _digest(key, name, source[name]) == missing[name]:
                found[name] = source[name]
                del missing[name]
        if not missing:
            break
    if lost := sorted(filter(_matters, missing)):
        daemons.complain("owner", f"no process was left that knew the value of {_listed(lost)}")
    return found | {name: own[name] for name in missing if name in own}


def _ask_guardian() -> dict[str, str] | None:
    with contextlib.suppress(OSError):
        request = {"id": 0, "op": "environment"}
        return json_lines.ask(layout.GUARDIAN_SOCKET, request, _GUARDIAN_PATIENCE).get("result")
    return None


def _observe(own: Surroundings) -> Surroundings:
    """For a supervisor that keeps no record, as version 0.1 does not.

    Its children get the owner's variables, the guardian's umask and limits, and the limit on open
    files that is in the owner's arguments.
    """
    owner, guardian = presence.holder(".", "owner"), presence.holder(".", "guardian")
    if not (pids := [pid for pid in (owner, guardian) if pid and pid != os.getpid()]):
        return own
    try:
        variables = _ask_guardian() or surroundings.variables_of(pids[0])
        umask, limits = surroundings.umask_of(pids[-1]), surroundings.limits_of(pids[-1])
        with open(f"/proc/{pids[0]}/cmdline", "rb") as file:
            ordered = re.search(rb'"open_files": (\d+)', file.read())
    except (OSError, ValueError):  # It has just died.
        return own
    open_files = int(ordered[1]) if ordered else own.limits["nofile"][0]
    return _with_open_files(Surroundings(variables, umask, limits), open_files)


def take_up(it: Surroundings) -> None:
    """For the holder of the owner's lock."""
    if any(not name or "=" in name or "\0" in name + value for name, value in it.variables.items()):
        raise Refused("bad_request", "surroundings: that can't be a variable of a process")
    if "nofile" not in it.limits or not 0 <= it.umask <= 0o777:
        raise Refused("bad_request", "surroundings: give a umask, and the limit `nofile`")
    if any(surroundings.is_above(soft, hard) for soft, hard in it.limits.values()):
        raise Refused("bad_request", "surroundings: a soft limit is above its hard limit")
    surroundings.hand_down(it)
    try:
        if (record := _record_of(it, ".")) != _recorded("."):
            files.write_json(layout.SURROUNDINGS, msgspec.to_builtins(record))
    except OSError:
        # A full disk must not keep an owner away. No record is better than a wrong one.
        with contextlib.suppress(OSError):
            os.unlink(layout.SURROUNDINGS)


# In `up`.


class Notice:
    """What `up` has to say of its shell. Make it before the supervisor is asked for anything."""

    def __init__(self, data_dir: str, update: bool) -> None:
        self.given = surroundings.own() if update else None
        """For the request."""
        self._data_dir = data_dir
        self._before = _recorded(data_dir) if any(_survivors(data_dir)) else None

    def lines(self) -> Iterator[str]:
        if (after := _recorded(self._data_dir)) is None:
            return
        changed = _differences(self._before or after, after)
        if self.given:
            if changed:
                yield (
                    f"updated for every process, from its next start: {changed}. "
                    "`durafold restart NAME` applies that now"
                )
            yield from self._out_of_reach(after)
            return
        if changed:
            yield (
                f"the supervisor had been killed, and what it handed down is lost: {changed}. "
                "From their next start, processes get what this shell has"
            )
        if differing := _differences(after, _record_of(surroundings.own(), self._data_dir)):
            yield (
                f"this shell differs from the one that started the supervisor: {differing}. "
                "Processes keep what they had. To give them this shell's: "
                "`durafold up -d --update-env`"
            )

    def _out_of_reach(self, record: _Record) -> Iterator[str]:
        if os.geteuid() == 0 or not (guardian := presence.holder(self._data_dir, "guardian")):
            return
        with contextlib.suppress(OSError):
            for name, (_, ceiling) in surroundings.limits_of(guardian).items():
                if name in record.limits and surroundings.is_above(record.limits[name][1], ceiling):
                    yield f"the hard limit {name} stays {ceiling} until `down` and `up`"


def _matters(name: str) -> bool:
    return name not in environment.SECRETS and not _OF_THE_SESSION.fullmatch(name)


def _differences(old: _Record, new: _Record) -> str:
    """Names and numbers, and no variable's value."""
    names = {name for name, _ in old.digests.items() ^ new.digests.items() if _matters(name)}
    found = [_listed(sorted(names, key=lambda it: (it != "PATH", it)))] if names else []
    if old.umask != new.umask:
        found.append(f"umask {new.umask:03o} instead of {old.umask:03o}")
    for name, limit in sorted(new.limits.items()):
        if (before := old.limits.get(name, limit)) != limit:
            found.append(f"limit {name} {_shown(limit)} instead of {_shown(before)}")
    return "; ".join(found)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _shown(limit: tuple[int, int]) -> str:
    return ":".join("unlimited" if it < 0 else str(it) for it in limit)
