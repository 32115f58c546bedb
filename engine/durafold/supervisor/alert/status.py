"""The alerts' part of `status`."""

from collections.abc import Iterable, Mapping

from durafold import PendingEffect
from durafold.supervisor.alert.model import alert, owed
from durafold.supervisor.alert.vocabulary import Alert
from durafold.supervisor.control.protocol import Status


def describe(states: Mapping[str, Alert], pending: Iterable[PendingEffect]) -> list[Status]:
    failing = {it.key: it for it in pending if it.machine == alert.name and it.failures}
    return [_row(name, it, failing.get(name)) for name, it in sorted(states.items()) if it.on]


def _row(name: str, state: Alert, failing: PendingEffect | None) -> Status:
    return {
        "name": name,
        "on": list(state.on),
        "firing": [
            {"kind": it.kind, "name": it.name, "since": it.since, "summary": it.trouble.summary}
            for it in state.incidents
            if it.stage != "over"
        ],
        "undelivered": len(state.outbox)
        + len({(it.kind, status) for it in state.incidents if (status := owed(it))}),
        "error": failing and failing.error,
        "retry_at": failing and failing.retry_at,
    }
