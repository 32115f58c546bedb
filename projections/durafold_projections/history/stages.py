"""The few words that say where an instance stands, for diagrams, the timeline and `why`."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import inspect as info

from durafold.core.errors import UsageError
from durafold.core.machine import AnyMachine
from durafold.kits.box import registry
from durafold.kits.cleanup import model as cleanup
from durafold.kits.session import model as session
from durafold.supervisor.instance import model as instance
from durafold.supervisor.job import model as workspace
from durafold.supervisor.output import model as output
from durafold.supervisor.owner import model as owner
from durafold.supervisor.process import model as process
from durafold.supervisor.proxy import model as proxy
from durafold.supervisor.release import model as release
from durafold.testing.canonical import field_names

Stage = Callable[[Any], str]

PENDING = "pending"
"""In place of a field: the names of the pending effects."""

_USUAL_NAMES = ("phase", "stage", "status", "state")


def _of_scope(state: cleanup.Scope) -> str:
    if any(lease.error for lease in state.leases):
        return "failing"
    return "releasing" if state.leftovers else "held" if state.leases else "clear"


def _of_output(state: Any) -> str:
    if not state.sessions:
        return "idle"
    return "draining" if state.sessions[-1].retired else "live"


def _of_releases(state: Any) -> str:
    return f"deploying {state.rollout.release}" if state.rollout else state.active or "idle"


def _of_owner(state: owner.Owner) -> str:
    return "fenced" if state.prepared else "handing over" if state.heir else state.phase


def _of_proxy(state: proxy.Proxy) -> str:
    if state.current is None:
        return "closing" if state.listening else "closed"
    if state.error or not state.serving:
        return "failing" if state.error else "starting"
    return "draining" if state.leaving else "serving"


def _of_session(state: session.SessionState) -> str:
    return state.run.phase if state.run else "idle"


def _of_file(state: workspace.File) -> str:
    return "writing" if state.draft else "written" if state.version else "unwritten"


def _of_box_id(state: registry.Entry) -> str:
    if state.gone_for or state.operation:
        return "gone" if state.gone_for else "deleting"
    return "registered" if state.owner else "unknown"


_BUILT_IN: dict[AnyMachine, Stage] = {
    process.process: process.phase,
    release.release: _of_releases,
    proxy.proxy: _of_proxy,
    instance.instance: instance.phase,
    owner.owner: _of_owner,
    cleanup.cleanup: _of_scope,
    output.output: _of_output,
    session.session: _of_session,
    workspace.workspace: _of_file,
    registry.registry: _of_box_id,
}


def stage_of(machine: AnyMachine, by: Sequence[str] = (), part: str | None = None) -> Stage:
    """By the fields given; otherwise by those that look most like a phase. A part is a release."""
    if part is not None:
        return lambda state: found.phase if (found := state.get(part)) else "absent"
    if by:
        return _by_fields(machine, by)
    if machine in _BUILT_IN:
        return _BUILT_IN[machine]
    initial = machine.state()
    for name in _USUAL_NAMES:
        if isinstance(getattr(initial, name, None), (str, enum.Enum)):
            return _by_fields(machine, [name])
    fields = {it.name: _members(it.type) for it in info.type_info(machine.state).fields}  # type: ignore[attr-defined]
    for kinds in ({info.LiteralType, info.EnumType}, {info.BoolType, info.NoneType}):
        if names := [name for name, members in fields.items() if members & kinds]:
            return _by_fields(machine, names, presence=info.NoneType in kinds)
    return _by_fields(machine, [PENDING])


@functools.cache
def lenient_stage(machine: AnyMachine) -> Stage:
    """Also for a state between two events of one decision, which `pending` need not expect."""
    stage = stage_of(machine)

    def lenient(state: Any) -> str:
        try:
            return stage(state)
        except Exception:
            return "?"

    return lenient


def _members(node: info.Type) -> set[type]:
    if isinstance(node, info.Metadata):
        return _members(node.type)
    if isinstance(node, info.UnionType):
        return {kind for member in node.types for kind in _members(member)}
    return {type(node)}


def _by_fields(machine: AnyMachine, paths: Sequence[str], presence: bool = False) -> Stage:
    """With `presence`, a field is named if it is set, whatever its value."""
    initial = machine.state()
    for path in paths:
        if path != PENDING and not hasattr(initial, path.partition(".")[0]):
            choices = ", ".join((*initial.__struct_fields__, PENDING))
            raise UsageError(f"{machine.name} has no field {path!r}: choose from {choices}")

    def word(state: Any, path: str) -> str:
        if path == PENDING and not hasattr(state, path):
            effects = machine.pending(machine._copy(state)) if machine.pending else ()
            return ", ".join(dict.fromkeys(effect.__stored_name__ for effect in effects))
        value = state
        for name in path.split("."):
            value = getattr(value, name, None)
        if value is None or value is False:
            return ""
        if isinstance(value, enum.Enum):
            return value.name
        if presence or value is True or field_names(value) is not None:
            return name
        if isinstance(value, (tuple, list, set, frozenset, dict)):
            return name if value else ""
        return value if isinstance(value, str) else f"{name} {value}"

    return lambda state: ", ".join(filter(None, [word(state, it) for it in paths])) or "idle"
