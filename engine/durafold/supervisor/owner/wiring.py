"""Connects the built-in machines to the world, for as long as one owner lasts."""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import trio

from durafold import Engine, Handler, Reaction
from durafold.supervisor.containment import groups as containment
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.instance import wiring as instances
from durafold.supervisor.job import operations as jobs
from durafold.supervisor.one_off import handlers as one_offs
from durafold.supervisor.output.wiring import Outputs
from durafold.supervisor.owner import handlers as owner_handlers
from durafold.supervisor.owner import machines
from durafold.supervisor.owner.launching import Orders, owner_argv
from durafold.supervisor.owner.reactions import reactions
from durafold.supervisor.process import handlers as process_handlers
from durafold.supervisor.process.launch import Launcher
from durafold.supervisor.proxy import handlers as proxy_handlers
from durafold.supervisor.proxy import operations as proxy
from durafold.supervisor.release import handlers as release_handlers

if TYPE_CHECKING:
    from durafold.supervisor.alert.wiring import Alerts


class Wiring:
    def __init__(self, nursery: trio.Nursery, orders: Orders) -> None:
        self.link = link = GuardianLink(nursery, owner_argv(orders))
        self.settings = settings = orders.settings
        control_socket = os.path.abspath(settings.control_path)
        self.launcher = launcher = Launcher(orders.open_files, control_socket, settings.bounds)
        self._groups, closers = containment.wire(settings.containment)
        self.outputs = Outputs(nursery)
        self.traffic = proxy.wire(link)
        self.probe_errors: dict[str, str | None] = {}
        answered = partial(release_handlers.answered, self.traffic)
        lifecycle = process_handlers.wire(
            link, launcher, self._groups, self.outputs, self.probe_errors, answered
        )
        handlers: list[Handler | Reaction] = [
            *owner_handlers.handlers(link),
            *reactions(),
            *instances.wire(self.traffic),
            *lifecycle,
            *self.outputs.handlers(),
            *release_handlers.handlers(self.traffic, self.probe_errors),
            *closers,
            *proxy_handlers.handlers(self.traffic),
            *jobs.HANDLERS,
            *one_offs.HANDLERS,
        ]
        self.alerts: Alerts | None = None
        if machines.has_alerts(settings):
            from durafold.supervisor.alert import wiring as alerts

            self.alerts = alerts.Alerts(launcher)
            handlers += self.alerts.handlers()
        # The owner may be killed any number of times, and most of these wait for a child's life.
        # Each effect has a process of its own, so the failures of many are no outage.
        self.handlers = [
            replace(handler, interruptible=True, independent=True)
            if isinstance(handler, Handler)
            else handler
            for handler in handlers
        ]

    def begin(self, engine: Engine) -> None:
        """The engine is open, and this owner is about to take charge."""
        self._groups.begin(engine)
        self.traffic.begin(engine)

    async def finish(self, engine: Engine) -> None:
        """The supervisor is down."""
        await containment.finish(engine)
        await proxy.finish(engine)
        async with trio.open_nursery() as nursery:  # Each gives its receiver a moment.
            nursery.start_soon(self.outputs.finish, engine)
            if self.alerts:
                nursery.start_soon(self.alerts.finish, engine)
