"""Words for the cleanup machine."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from durafold.kits.cleanup.model import Scope
from durafold_projections.text.counting import counted
from durafold_projections.why.teller import Case, Data, Phrase, Teller


def _listed(resources: Iterable[Data]) -> str:
    return ", ".join(f"{it['kind']} {it['name']}" for it in resources)


def _ended(it: Data) -> str:
    return f"lease {it['lease']} ended" + (f", keeping {_listed(it['kept'])}" if it["kept"] else "")


class OfCleanup(Teller):
    events: ClassVar[Mapping[str, Phrase]] = {
        "LeaseTaken": lambda it: f"lease {it['lease']} took {_listed(it['resources'])}",
        "LeaseExtended": lambda it: f"lease {it['lease']} also took {_listed(it['resources'])}",
        "ResourceIdentified": "{resource[kind]} {resource[name]} was acquired",
        "ResourceWithdrawn": "{resource[kind]} {resource[name]} was never acquired",
        "ReleaseBegun": lambda it: (
            f"{'its holder was gone, so ' * (it['reason'] == 'holder_gone')}"
            f"the release of lease {it['lease']} began"
        ),
        "KeepChosen": lambda it: f"it was to keep: {', '.join(it['kinds']) or 'nothing'}",
        "KindsGuarded": lambda it: (
            f"after a setback it was to ask before releasing: {', '.join(it['kinds']) or 'nothing'}"
        ),
        "ReleaseDeferred": "a caller was told that lease {lease} was not yet released",
        "ReleaseConfirmed": "the release of lease {lease} was asked for again",
        "ResourceReleased": "{resource[kind]} {resource[name]} was released",
        "ResourceWrittenOff": "{resource[kind]} {resource[name]} was given up, with its host",
        "CleanupFailed": lambda it: f"{_listed(it['leftovers'][:1])} was not released",
        "LeaseEnded": _ended,
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "ReleaseResource": "the release of {resource[kind]} {resource[name]}",
        "OutliveHolder": lambda it: f"pid {it['holder'].partition('@')[0]}, its holder, to end",
    }

    def summary(self, case: Case) -> str:
        scope: Scope = case.state
        if failing := next((it for it in scope.leases if it.error), None):
            tries = counted(failing.failures, "attempt")
            return f"is blocked: {tries} to release {failing.leftovers[0]} failed: {failing.error}"
        if waiting := next((it for it in scope.leases if it.waiting), None):
            return f"is blocked: {waiting.leftovers[0]} waits for a caller to keep it or release it"
        if scope.leftovers:
            return f"is releasing {', '.join(map(str, scope.leftovers))}"
        if held := [str(it) for lease in scope.leases for it in lease.resources]:
            return f"holds {', '.join(held)}"
        return "is clear: it holds nothing"
