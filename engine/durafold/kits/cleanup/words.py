"""Words for the cleanup machine."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from durafold import Command
from durafold.kits.cleanup.model import Hold, Resource, Scope
from durafold.words.amounts import counted
from durafold.words.base import Case, Data, Phrase, Words


def _listed(resources: Iterable[Data]) -> str:
    return ", ".join(f"{it['kind']} {it['name']}" for it in resources)


def _ended(data: Data) -> str:
    return f"lease {data['lease']} ended" + (
        f", keeping {_listed(data['kept'])}" if data["kept"] else ""
    )


class CleanupWords(Words):
    events: ClassVar[Mapping[str, Phrase]] = {
        "LeaseTaken": lambda data: f"lease {data['lease']} took {_listed(data['resources'])}",
        "LeaseExtended": lambda data: (
            f"lease {data['lease']} also took {_listed(data['resources'])}"
        ),
        "ResourceIdentified": "{resource[kind]} {resource[name]} was acquired",
        "ResourceWithdrawn": "{resource[kind]} {resource[name]} was never acquired",
        "ReleaseBegun": lambda data: (
            f"{'its holder was gone, so ' * (data['reason'] == 'holder_gone')}"
            f"the release of lease {data['lease']} began"
        ),
        "KeepChosen": lambda data: f"it was to keep: {', '.join(data['kinds']) or 'nothing'}",
        "KindsGuarded": lambda data: (
            "after a setback it was to ask before releasing: "
            f"{', '.join(data['kinds']) or 'nothing'}"
        ),
        "ReleaseDeferred": "a caller was told that lease {lease} was not yet released",
        "ReleaseConfirmed": "the release of lease {lease} was asked for again",
        "ResourceReleased": "{resource[kind]} {resource[name]} was released",
        "ResourceWrittenOff": "{resource[kind]} {resource[name]} was given up, with its host",
        "CleanupFailed": lambda data: f"{_listed(data['leftovers'][:1])} was not released",
        "LeaseEnded": _ended,
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "ReleaseResource": "the release of {resource[kind]} {resource[name]}",
        "OutliveHolder": lambda data: f"pid {data['holder'].partition('@')[0]}, its holder, to end",
    }

    def stage(self, state: Scope) -> str:
        if any(lease.error for lease in state.leases):
            return "failing"
        return "releasing" if state.leftovers else "held" if state.leases else "clear"

    def in_use(self, state: Scope) -> str | None:
        return "what it holds would be leaked: release that" if state.leases else None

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

    def examples(self, state: Scope) -> list[Command]:
        holds = (("a", "a", ""), ("a", "b", ""), ("b", "a", "1@1@realm"))
        return [Hold(lease, (Resource(kind, lease),), by) for lease, kind, by in holds]
