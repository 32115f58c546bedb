"""Goes back to the event at which a replay failed, shows it, and opens the debugger there."""

import os
import sys
import traceback
from types import TracebackType
from typing import Any, Self

import click
import msgspec
from msgspec import Struct

from durafold import Error, UnreadableEvent
from durafold.core.invariants import broken_invariant
from durafold.core.machine import AnyMachine
from durafold.log.entry import Entry
from durafold.log.fold import EvolveFailed, decode_event
from durafold.log.projections.projection import ProjectionFailed
from durafold.log.revisions import Lineage
from durafold.log.store import Source
from durafold_projections.history.changes import as_data, change_text
from durafold_projections.history.replay import History, InvariantBroken, Step, built_in, event_data
from durafold_projections.history.selecting import select
from durafold_projections.history.text import EventLines, event_object, field_lines
from durafold_projections.terminal import plain, to_json, wants_colour

_ENGINE = ("durafold.log.", "durafold.core.")
_MOST_FRAMES = 10

pdb_option = click.option(
    "--pdb", "debug", is_flag=True, help="Open the debugger where the replay fails."
)


class Scene(Struct, frozen=True):
    """An event, and its instance just before it."""

    entry: Entry
    machine: AnyMachine
    before: Any
    version: int
    step: Step | None = None
    """None if `evolve` gave no state."""


class PostMortem:
    """Around a replay. The error goes on, to be the command's last line and its exit status."""

    def __init__(self, source: Source, apps: list[AnyMachine], as_json: bool, debug: bool) -> None:
        self._source, self._apps, self._as_json, self._debug = source, apps, as_json, debug

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(
            error, (EvolveFailed, InvariantBroken, UnreadableEvent, ProjectionFailed)
        ):
            return
        entry = self._entry_of(error)
        machine = None if isinstance(error, ProjectionFailed) else self._machine_of(entry)
        scene, verdict = None, error
        if entry and machine:
            if isinstance(error, InvariantBroken):
                scene, verdict = first_to_break(self._source, self._apps, machine, entry)
            else:
                scene = scene_of(self._source, self._apps, machine, entry)
            entry = scene.entry
        raised = _users_traceback(error)
        can_rerun = scene is not None and not isinstance(error, UnreadableEvent)
        self._report(verdict, entry, scene, raised)
        if self._debug:
            _open_debugger(raised, scene if can_rerun else None, self._source.lineage)
        elif (raised or can_rerun) and not self._as_json:
            print("Add --pdb to open the debugger there.")
        sys.stdout.flush()
        if verdict is not error:
            raise verdict from None

    def _machine_of(self, entry: Entry | None) -> AnyMachine | None:
        if entry is None:
            return None
        given = next((it for it in self._apps if it.name == entry.machine), None)
        return given or built_in(entry.machine)

    def _entry_of(self, error: Error) -> Entry | None:
        if isinstance(error, ProjectionFailed):
            return error._entry
        if not isinstance(error, UnreadableEvent):
            entry: Entry | None = getattr(error, "entry", None)
            return entry
        try:
            return next(select(self._source, after=error.seq - 1, until=error.seq))[0]
        except (Error, StopIteration):  # It is in the base, or its very envelope is unreadable.
            return None

    def _report(
        self, error: Error, entry: Entry | None, scene: Scene | None, raised: TracebackType | None
    ) -> None:
        data = None
        if entry is not None:
            readable = scene is not None and not isinstance(error, UnreadableEvent)
            data = event_data(
                scene.machine if scene and readable else None, entry, self._source.lineage
            )
        frames = traceback.extract_tb(raised)[-_MOST_FRAMES:] if raised else []
        if self._as_json:
            report: dict[str, Any] = {
                "code": error.code,
                "message": str(error),
                "event": entry and event_object(entry, data),
                "before": scene and as_data(scene.before),
                "changes": scene.step.changes if scene and scene.step else None,
                "raised_at": [f"{it.filename}:{it.lineno}" for it in frames],
            }
            print(to_json({"error": report}))
            return
        lines = EventLines(wants_colour())
        if entry is not None:
            lines.measure([entry])
            print(f"the event:\n{lines.line(entry, data)}")
        if scene is not None:
            print(f"the state before it (version {scene.version}):")
            print("\n".join(field_lines(scene.before)) or "  (it has no fields)")
        if scene is not None and scene.step is not None:
            print("what it changed:")
            for change in scene.step.changes:
                print("  " + change_text(change, lines.paint))
        if frames:
            print("raised at:")
        for it in frames:
            print(plain(f"  {_near(it.filename)}:{it.lineno} in {it.name}: {it.line}"))


def _near(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _users_traceback(error: BaseException) -> TracebackType | None:
    """Of the exception that began it, from the first frame that is not the engine's."""
    cause = error.__cause__
    while cause is not None:
        trace = cause.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_ENGINE):
            trace = trace.tb_next
        if trace is not None and not isinstance(cause, msgspec.MsgspecError):
            return trace
        cause = cause.__cause__
    return None


def _open_debugger(raised: TracebackType | None, scene: Scene | None, lineage: Lineage) -> None:
    """Where it raised. If nothing did, at the start of the call of `evolve` that went wrong."""
    import pdb

    if raised is not None:
        pdb.post_mortem(raised)
    elif scene is not None:
        entry = scene.entry
        event = decode_event(scene.machine, entry.seq, entry.type, entry.v, entry.data, lineage)
        pdb.runcall(scene.machine.evolve, scene.before, event)


def scene_of(source: Source, apps: list[AnyMachine], machine: AnyMachine, entry: Entry) -> Scene:
    """The instance is replayed anew, since `evolve` may have changed a list before it raised."""
    history = _up_to(source, apps, machine, entry, entry.seq - 1)
    instance = history.instance(entry.machine, entry.key)
    before = history.fold.state(machine, entry.key)
    return Scene(entry, machine, before, instance.version if instance else 0)


def first_to_break(
    source: Source, apps: list[AnyMachine], machine: AnyMachine, entry: Entry
) -> tuple[Scene, InvariantBroken]:
    """Of the events that were committed with `entry`, the one after which it stayed broken."""
    history = _up_to(source, apps, machine, entry, (entry.commit or entry.seq) - 1)
    culprit, invariant = None, ""
    for step in history.steps(entry.seq):
        broken = broken_invariant(machine, step.after)
        if broken is None:
            culprit = None
        elif culprit is None:
            culprit, invariant = step, broken
    if culprit is None:  # The invariant is not a function of the state alone.
        raise InvariantBroken(entry.machine, entry.key, "an impure invariant", entry, entry.seq)
    entry = culprit.entry
    scene = Scene(entry, machine, culprit.before, culprit.version - 1, culprit)
    return scene, InvariantBroken(entry.machine, entry.key, invariant, entry, entry.seq)


def _up_to(
    source: Source, apps: list[AnyMachine], machine: AnyMachine, entry: Entry, seq: int
) -> History:
    history = History(source, list(dict.fromkeys([*apps, machine])), entry.machine, entry.key)
    history.advance(max(seq, history.first - 1))
    return history
