"""Words for the proxy machine."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from durafold.supervisor.process.model import process
from durafold.supervisor.proxy.model import Proxy
from durafold_projections.why.explanation import Subject
from durafold_projections.why.teller import Case, Phrase, Teller, hold_up


class OfProxy(Teller):
    needs_owner = True
    events: ClassVar[Mapping[str, Phrase]] = {
        "ProxyGenerationBegun": "{generation[key]} was to serve {generation[address]}",
        "ListenerBound": "{address} was listened on",
        "ListenFailed": "it could not listen: {error}",
        "ProxyTookOver": "{key} accepted connections",
        "ProxyDrained": "{key} had no connection left",
        "ProxyClosed": "it was no longer wanted",
        "ListenerClosed": "its socket was closed",
    }
    effects: ClassVar[Mapping[str, Phrase]] = {
        "HoldListener": "a change of the socket at {generation[address]}",
        "GiveUpListener": "the socket at {address} to be closed",
        "FollowRoutes": "a change of routes",
        "Attend": "word from {key}",
        "AwaitServing": "{key} to accept connections",
        "Drain": "the last connection of {generation[key]} to close",
    }

    def title(self, subject: Subject) -> str:
        return "the proxy"

    def summary(self, case: Case) -> str:
        it: Proxy = case.state
        if it.current and it.error:
            return f"can't listen on {it.current.address}: {it.error}"
        if it.current and it.serving:
            port = f", port {it.port}" if it.current.address.endswith(":0") else ""
            return f"is serving on {it.current.address}{port}{hold_up(case)}"
        return f"is {case.trail.stage}{hold_up(case)}"

    def related(self, case: Case) -> Iterator[Subject]:
        if case.trail.stage == "starting":
            yield Subject(process.name, case.state.current.key)
