"""Which process a stop or a status job means. It never answers for one that was not meant."""

import os
from collections.abc import Mapping

import trio

from durafold import Engine, Refused
from durafold.supervisor.job import actions
from durafold.supervisor.job.files import require_folder
from durafold.supervisor.job.job import Job
from durafold.supervisor.job.scopes import Place, Scopes
from durafold.supervisor.process import specs
from durafold.supervisor.process.model import phase, process
from durafold.supervisor.process.rules.family import is_job
from durafold.supervisor.process.state import Process

_MOST_NAMED = 5
"""Of the processes that a refusal lists."""


class Targets:
    def __init__(self, engine: Engine, scopes: Scopes) -> None:
        self._engine = engine
        self._scopes = scopes
        self._homes: dict[str, str] = {}
        """By process, its scope. A name is made from the scope, so this never changes."""

    async def process_of(self, job: Job, place: Place) -> str:
        name = actions.process_name(place)
        state = self._engine.state(process, name)
        if _active(state):  # Whatever has become of its action file.
            return name
        try:
            await require_folder(job, place)
            action = await trio.to_thread.run_sync(actions.read, place)
        except Refused:
            if state.spec is None:
                raise
            return name
        if not action.controls:
            return self._started_from(place)
        if action.start_key is None:
            return self._of_the_scope(place) or name
        start = self._scopes.place(job.scope, action.start_key, "start_key")
        if self._engine.state(process, actions.process_name(start)).spec is None:
            actions.require_start(start, await trio.to_thread.run_sync(actions.read, start))
        return self._started_from(start)

    def _started_from(self, place: Place) -> str:
        name = actions.process_name(place)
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
        return active[0] if active else max(states, key=lambda it: _ended(states[it]), default=None)

    def _in_scope(self, place: Place) -> Mapping[str, Process]:
        """Nothing is awaited here, so no spec is swept between the two looks."""
        states = {
            key: it for key, it in self._engine.states(process).items() if is_job(key) and it.spec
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
