"""Action files: a start file says what a job's process is, and a control file stands for one."""

import errno
import hashlib
import os
import re
from typing import Any, Literal

import msgspec

from durafold import Refused
from durafold.os import text
from durafold.os import workspace as disk
from durafold.supervisor.job.job import Scope
from durafold.supervisor.job.scopes import Place, Scopes, explaining
from durafold.supervisor.process.rules.family import JOB_PREFIX
from durafold.supervisor.process.specs import Spec

VERSION = 1
MOST_BYTES = 64 << 10


class _Versioned(msgspec.Struct):
    version: int


class Action(_Versioned, forbid_unknown_fields=True):
    action: Literal["start", "stop", "status"] = "start"
    mode: str | None = None
    """A control plane's own label."""
    executable_key: str | None = None
    arguments: list[str] = []
    environment: dict[str, str] = {}
    start_key: str | None = None

    @property
    def controls(self) -> bool:
        return self.action != "start"


def process_name(place: Place) -> str:
    """Readable, short enough for a folder, and different for each scope and target."""
    words = re.sub(r"[^A-Za-z0-9_]+", "-", os.path.splitext(place.key)[0])[-48:].strip("-")
    return f"{JOB_PREFIX}{words}-{hashlib.blake2b(place.key.encode(), digest_size=6).hexdigest()}"


def read(place: Place) -> Action:
    if not place.target:
        raise Refused("not_a_file", f"{place.key} is the scope's folder, not an action file")
    with explaining(place.key):
        return _parse(place, disk.read(place.root, place.path, MOST_BYTES).data)


def require_start(place: Place, action: Action) -> str:
    """Its `executable_key`."""
    if action.executable_key is None:
        raise Refused("bad_action", f"{place.key} is a {action.action} file, and starts nothing")
    return action.executable_key


def load(scopes: Scopes, scope: Scope, place: Place) -> Spec:
    action = read(place)
    program = scopes.place(scope, require_start(place, action), "executable_key")
    if not program.target:
        raise _bad(place, "its executable_key is the scope's folder, not a file in it")
    with explaining(f"the executable {program.key}"):
        if disk.look(program.root, program.path) is None:
            raise OSError(errno.ENOENT, program.key)
    return Spec(
        argv=[os.path.join(program.root, program.path), *action.arguments],
        cwd=os.path.normpath(os.path.join(place.root, place.scope)),
        env=action.environment,
        root=place.root,
    )


def _parse(place: Place, data: bytes) -> Action:
    if len(data) > MOST_BYTES:
        raise _bad(place, f"it has more than {MOST_BYTES:,} bytes")
    if (version := _decode(place, data, _Versioned).version) != VERSION:
        raise _bad(place, f'it has version {version}, and only "version": {VERSION} is known')
    action: Action = _decode(place, data, Action)
    program = action.executable_key is not None or action.arguments or action.environment
    if action.controls and program:
        raise _bad(place, f"a {action.action} file runs no program, so it may not describe one")
    if not action.controls and action.executable_key is None:
        raise _bad(place, 'it needs an executable_key, or an "action" of "stop" or "status"')
    if not action.controls and action.start_key is not None:
        raise _bad(place, 'a start_key is only for an "action" of "stop" or "status"')
    if any(not name or "=" in name for name in action.environment):
        raise _bad(place, "the name of a variable is empty, or has '=' in it")
    if "\0" in "".join([*action.arguments, *action.environment, *action.environment.values()]):
        raise _bad(place, "it has a NUL character, which no program can be given")
    return action


def _decode(place: Place, data: bytes, shape: type[_Versioned]) -> Any:
    try:
        return msgspec.json.decode(text.decode(data), type=shape)
    except msgspec.DecodeError as error:  # Its text names fields and types, never a value.
        raise _bad(place, str(error)[:300]) from None
    except (UnicodeError, RecursionError):
        raise _bad(place, "it is not UTF-8, or is nested too deeply") from None


def _bad(place: Place, problem: str) -> Refused:
    return Refused("bad_action", f"{place.key} is no sound action file: {problem}")
