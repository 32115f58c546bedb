"""Reads states from a log without opening an engine. It writes nothing, and needs no trio."""

from collections.abc import Iterable
from typing import Any, TypeVar

from durafold.core.machine import Machine, machines_in
from durafold.core.messages import PendingEffect
from durafold.core.values import State
from durafold.log.fold import Fold
from durafold.log.location import Location
from durafold.log.reading import read_log

__all__ = ["Snapshot", "read"]

S = TypeVar("S", bound=State)


class Snapshot:
    """Every instance of some machines at one point of a log, all in memory."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold

    def state(self, machine: Machine[S, Any, Any], key: str) -> S:
        return self._fold.state(machine, key)

    def states(self, machine: Machine[S, Any, Any]) -> dict[str, S]:
        return self._fold.states(machine)

    def pending_effects(self) -> list[PendingEffect]:
        return self._fold.pending_effects()


def read(location: Location, machines: Iterable[object], *, strict: bool = False) -> Snapshot:
    """The machines after the last durable event. With `strict`, an event that this code can't read
    raises here, where it would otherwise strand its instance."""
    return Snapshot(read_log(location, machines_in(machines), strands=not strict))
