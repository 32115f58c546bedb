"""Words for the proxy machine."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from durafold import Command
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy.model import ALL, BeginMaintenance, EndMaintenance, Proxy
from durafold.words.base import Case, Phrase, Subject, Words, hold_up

_MOST_NAMED = 5


def _named(names: Sequence[str]) -> str:
    if ALL in names:
        return "all requests"
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


class ProxyWords(Words):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "ProxyGenerationBegun": "{generation[key]} was to serve {generation[address]}",
        "ListenerBound": "{address} was listened on",
        "ListenFailed": "it could not listen: {error}",
        "ProxyTookOver": "{key} accepted connections",
        "ProxyDrained": "{key} had no connection left",
        "ProxyClosed": "it was no longer wanted",
        "ListenerClosed": "its socket was closed",
        "MaintenanceBegun": lambda it: f"maintenance was turned on for {_named(it['names'])}",
        "MaintenanceEnded": lambda it: f"maintenance was turned off for {_named(it['names'])}",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "HoldListener": "a change of the socket at {generation[address]}",
        "GiveUpListener": "the socket at {address} to be closed",
        "FollowRoutes": "a change of routes",
        "Attend": "word from {key}",
        "AwaitServing": "{key} to accept connections",
        "Drain": "the last connection of {generation[key]} to close",
    }

    def stage(self, state: Proxy) -> str:
        if state.current is None:
            return "closing" if state.listening else "closed"
        if state.error or not state.serving:
            return "failing" if state.error else "starting"
        if state.maintenance:
            return "in maintenance"
        return "draining" if state.leaving else "serving"

    def title(self, subject: Subject) -> str:
        return "the proxy"

    def summary(self, case: Case) -> str:
        state: Proxy = case.state
        closed = ""
        if state.maintenance:
            names = _named(sorted(state.maintenance))
            closed = f", in maintenance for {names} until `durafold maintenance off`"
        if state.current and state.error:
            return f"can't listen on {state.current.address}: {state.error}"
        if state.current and state.serving:
            port = f", port {state.port}" if state.current.address.endswith(":0") else ""
            return f"is serving on {state.current.address}{port}{closed}{hold_up(case)}"
        return f"is {case.stage}{closed}{hold_up(case)}"

    def examples(self, state: Proxy) -> Iterator[Command]:
        yield BeginMaintenance((ALL,), 60, None)
        yield EndMaintenance()

    def related(self, case: Case) -> Iterator[Subject]:
        if case.stage == "starting" and case.state.current.key in case.log.states(process):
            yield Subject(process.name, case.state.current.key)
