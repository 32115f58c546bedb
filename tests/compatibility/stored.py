"""The schema of all that the built-in machines and the engine store."""

import re

from durafold import Timer
from durafold.core.notices import NOTICES
from durafold.log.entry import Entry
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.process.specs import Spec
from tests.compatibility.structs import fields_of

ENGINE = "engine"

_VERSIONED = re.compile(r"(\S+ (?:event \S+|state)) v(\d+)")


def event_types(machines=MACHINES):
    """As (machine, stored name). Any machine may have the engine's own."""
    own = {(it.name, event.__stored_name__) for it in machines for event in it.events}
    return own | {(ENGINE, name) for name in NOTICES}


def of_machines(machines):
    facts = {}
    for it in machines:
        facts |= fields_of(f"{it.name} state v{it.state.__stored_version__}", it.state)
        facts |= _of_events(it.name, it.events)
        for effect in it.effects:
            if effect is not Timer:
                facts |= fields_of(f"{it.name} effect {effect.__stored_name__}", effect)
    return facts


def _of_events(machine, events):
    facts = {}
    for it in events:
        facts |= fields_of(f"{machine} event {it.__stored_name__} v{it.__stored_version__}", it)
    return facts


def derive():
    files = fields_of("log entry", Entry) | fields_of("launch spec", Spec)
    return of_machines(MACHINES) | _of_events(ENGINE, NOTICES.values()) | files


def upcast(name, present):
    """Whether it is of an older version. A machine can't be defined without upcasters for those."""
    if not (found := _VERSIONED.match(name)):
        return False
    return any(f"{found[1]} v{int(found[2]) + ahead}" in present for ahead in range(1, 100))
