"""Action files, and which process a job means by one.

A start file says what a job's process is, and a control file stands for one.

What a stop or a status job means by its target:

- A start file that has been started: that process, even if the file has been deleted since.
- One that was never started, or whose process was erased: nothing. The state is `stopped` if no
  process of the scope runs, and otherwise the job is refused with `no_process`.
- A control file with a `start_key`: what that start file would mean.
- One without: the scope's process that runs, or else the one that ended last. If several run, the
  job is refused with `ambiguous_target`. For a server root, only the processes that were started in
  its present folder count.
"""

import errno
import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import trio

from durafold import Engine, Refused
from durafold.os import text
from durafold.os import workspace as disk
from durafold.supervisor.config.values import Mistake
from durafold.supervisor.job import choices
from durafold.supervisor.job.choices import Launch
from durafold.supervisor.job.config import JobsConfig
from durafold.supervisor.job.files import require_folder
from durafold.supervisor.job.job import Job, Scope
from durafold.supervisor.job.scopes import Place, Scopes, explaining
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules.family import JOB_PREFIX, is_job
from durafold.supervisor.process.specs import Spec
from durafold.supervisor.process.state import Process

VERSION = 1
MOST_BYTES = 64 << 10
_MOST_NAMED = 5
"""Of the processes that a refusal lists."""


class _Versioned(msgspec.Struct):
    version: int


class Action(_Versioned, forbid_unknown_fields=True):
    action: Literal["start", "stop", "status"] = "start"
    mode: str | None = None
    """A control plane's own label."""
    executable_key: str | None = None
    arguments: list[str] = []
    environment: dict[str, str] = {}
    stop_timeout: float | str | None = None
    tier: str | None = None
    user: str | int | None = None
    stdout_key: str | None = None
    stderr_key: str | None = None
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


def load(config: JobsConfig, scopes: Scopes, scope: Scope, place: Place) -> Launch:
    action = read(place)
    program = scopes.place(scope, require_start(place, action), "executable_key")
    if not program.target:
        raise _bad(place, "its executable_key is the scope's folder, not a file in it")
    with explaining(f"the executable {program.key}"):
        if disk.look(program.root, program.path) is None:
            raise OSError(errno.ENOENT, program.key)
    spec = Spec(
        argv=[os.path.join(program.root, program.path), *action.arguments],
        cwd=os.path.normpath(os.path.join(place.root, place.scope)),
        env=action.environment,
        region=config.region,
        purge=config.purge,
        root=place.root,
    )
    try:
        return choices.apply(config, spec, _chosen(action), place.key)
    except Mistake as mistake:
        raise _bad(place, str(mistake)) from None


def _chosen(action: Action) -> dict[str, Any]:
    return {key: it for key in choices.KEYS if (it := getattr(action, key)) is not None}


def _parse(place: Place, data: bytes) -> Action:
    if len(data) > MOST_BYTES:
        raise _bad(place, f"it has more than {MOST_BYTES:,} bytes")
    if (version := _decode(place, data, _Versioned).version) != VERSION:
        raise _bad(place, f'it has version {version}, and only "version": {VERSION} is known')
    action: Action = _decode(place, data, Action)
    program = action.executable_key is not None or action.arguments or action.environment
    if action.controls and (program or _chosen(action)):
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


class Targets:
    """Which process a stop or a status job means. It never answers for one that was not meant."""

    def __init__(self, engine: Engine, scopes: Scopes) -> None:
        self._engine = engine
        self._scopes = scopes
        self._homes: dict[str, str] = {}
        """By process, its scope. A name is made from the scope, so this never changes."""

    async def process_of(self, job: Job, place: Place) -> str:
        name = process_name(place)
        state = self._engine.state(process, name)
        if _active(state):  # Whatever has become of its action file.
            return name
        try:
            await require_folder(job, place)
            action = await trio.to_thread.run_sync(read, place)
        except Refused:
            if state.spec is None:
                raise
            return name
        if not action.controls:
            return self._started_from(place)
        if action.start_key is None:
            return self._of_the_scope(place) or name
        start = self._scopes.place(job.scope, action.start_key, "start_key")
        if self._engine.state(process, process_name(start)).spec is None:
            require_start(start, await trio.to_thread.run_sync(read, start))
        return self._started_from(start)

    def _started_from(self, place: Place) -> str:
        name = process_name(place)
        if self._engine.state(process, name).spec is None:
            others = [key for key, state in self._in_scope(place).items() if _active(state)]
            if others:
                raise Refused(
                    "no_process",
                    f"no process was ever started from {place.key}, and its scope runs "
                    f"{_listed(others)}: give the action file that started that, or a control file",
                )
        return name

    def _of_the_scope(self, place: Place) -> str | None:
        """The one that runs, or else the one that ended last."""
        states = self._in_scope(place)
        active = [name for name, state in states.items() if _active(state)]
        if len(active) > 1:
            raise Refused(
                "ambiguous_target",
                f"{place.key} does not say which of {_listed(active)} it means: "
                "give it a start_key, the path of the action file that started the process",
            )
        return (
            active[0]
            if active
            else max(states, key=lambda name: _ended(states[name]), default=None)
        )

    def _in_scope(self, place: Place) -> Mapping[str, Process]:
        """Nothing is awaited here, so no spec is swept between the two looks."""
        states = {
            key: state
            for key, state in self._engine.states(process).items()
            if is_job(key) and state.spec
        }
        self._homes = {name: home for name, home in self._homes.items() if name in states}
        for name, state in states.items():
            spec = None if name in self._homes or not state.spec else specs.load(state.spec)
            if spec is not None and spec.root is not None:
                self._homes[name] = _home(spec.root, os.path.relpath(spec.cwd, spec.root))
        home = _home(place.root, place.scope or ".")
        return {name: state for name, state in states.items() if self._homes.get(name) == home}


def _home(root: str, folder: str) -> str:
    """A workspace is the same under any root. A server root is known by its folder."""
    return os.path.realpath(root) if folder == "." else folder


def _active(state: Process) -> bool:
    return phase(state) in ("starting", "running", "stopping")


def _ended(state: Process) -> float:
    return state.last_exit.at if state.last_exit else 0.0


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(sorted(names)[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
