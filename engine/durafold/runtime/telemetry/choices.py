"""Which events begin a trace, and by which values instances are counted."""

import types
import weakref
from collections.abc import Iterable
from enum import Enum, Flag
from typing import Literal, TypeVar, get_args, get_origin

from durafold.core.errors import LimitExceeded, UsageError
from durafold.core.indexing import Field, _options
from durafold.core.machine import AnyMachine, Machine
from durafold.core.queries import Query, Range, position_of, query_of
from durafold.core.values import Event

E = TypeVar("E", bound=type[Event])

MOST_VALUES = 32
"""Of one field. Each is a time series, and a query at each collection."""

BEGINNERS: weakref.WeakSet[type[Event]] = weakref.WeakSet()
_chosen: weakref.WeakKeyDictionary[AnyMachine, dict[str, list[object]]]
_chosen = weakref.WeakKeyDictionary()


def begins_trace(event: E) -> E:
    """Marks an event that starts a new round of work: the effects that follow get new traces."""
    if not (isinstance(event, type) and issubclass(event, Event)):
        raise UsageError("@begins_trace goes on an Event class")
    BEGINNERS.add(event)
    return event


def count_by(machine: AnyMachine, field: str, values: Iterable[object]) -> None:
    """Have the metric `durafold.instances` count just these values of an indexed field.

    It takes up to 32. With none, the field is left out.
    """
    if not isinstance(machine, Machine):
        raise UsageError(f"count_by takes a durafold.Machine, not {machine!r}")
    position_of(machine, field)
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise UsageError('count_by takes a list of values, such as ["open", "closed"]')
    if len(values := list(values)) > MOST_VALUES:
        raise LimitExceeded(f"a field is counted by at most {MOST_VALUES} values")
    for value in values:
        if isinstance(value, (Range, set, frozenset, list)):
            raise UsageError("count_by takes single values: to count a range, index a property")
        _counting(machine, field, value)
    _chosen[machine] = {**_chosen.get(machine, {}), field: values}


def counts_of(machine: AnyMachine) -> list[tuple[str, str, Query]]:
    """Each field and value that is counted. No value comes from a state, so none is personal."""
    chosen = _chosen.get(machine, {})
    return [
        (field.name, _label(value), _counting(machine, field.name, value))
        for field in machine._indexed
        for value in chosen.get(field.name, _declared(field))
    ]


def _counting(machine: AnyMachine, field: str, value: object) -> Query:
    return query_of(machine, {field: value}, None, 0, None, True)


def _declared(field: Field) -> list[object]:
    """All the values that its type allows, if those are few."""
    values: list[object] = []
    for option in _options(field.type):
        if get_origin(option) is Literal:
            values += get_args(option)
        elif option is bool:
            values += [False, True]
        elif option is types.NoneType:
            values.append(None)
        elif issubclass(option, Enum) and not issubclass(option, Flag):
            values += option
        else:
            return []
    return values if len(values) <= MOST_VALUES else []


def _label(value: object) -> str:
    value = value.value if isinstance(value, Enum) else value
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
