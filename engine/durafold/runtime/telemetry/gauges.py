"""The metrics that are read from the open engines when the application's SDK collects."""

import contextlib
import functools

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from durafold.core.errors import Error
from durafold.runtime.commit.ledger import Ledger
from durafold.runtime.reads import Reads
from durafold.runtime.telemetry import census
from durafold.runtime.telemetry.census import Census

_GAUGES = {
    census.PENDING: ("{effect}", "The effects that are pending"),
    census.OLDEST: ("s", "For how long the oldest pending effect has been due"),
    census.INSTANCES: ("{instance}", "The instances that have a value of an indexed field"),
}

_open: dict[Ledger, Census] = {}


def register(meter: Meter) -> None:
    for name, (unit, description) in _GAUGES.items():
        meter.create_observable_gauge(name, [functools.partial(_observe, name)], unit, description)


def watch(ledger: Ledger, reads: Reads) -> None:
    _open[ledger] = Census(ledger, reads)


def unwatch(ledger: Ledger) -> None:
    _open.pop(ledger, None)


def _observe(name: str, options: CallbackOptions) -> list[Observation]:
    """An engine that can't read its log reports nothing, which is truer than its last figures."""
    found: list[Observation] = []
    for its in _open.copy().values():
        with contextlib.suppress(Error):
            found += [Observation(*it) for it in its.read(name)]
    return found
