"""The owner: wires the machines to the world, takes charge, and serves until it is done."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
import trio

from durafold import Engine, Refused, open_engine, replace
from durafold.daemon import containment, control, jobs
from durafold.daemon.launching import Orders, owner_argv
from durafold.daemon.operations import Operations
from durafold.daemon.output import Outputs
from durafold.daemon.plan import Settings
from durafold.daemon.requests import DownRequest, Request, UpRequest
from durafold.machines.builtin import MACHINES
from durafold.machines.owner import effects as owner_effects
from durafold.machines.owner.model import KEY, Claim, Retire, owner
from durafold.machines.process import effects as process_effects
from durafold.system import daemons, identity, layout
from durafold.system.children import Children
from durafold.system.errands import Errands
from durafold.system.launch import Launcher
from durafold.system.link import GuardianLink


async def run(orders: Orders, first: dict[str, Any] | None) -> None:
    """`first` is the request that this owner was started for, with its cause."""
    data_dir, settings = os.getcwd(), orders.settings
    async with trio.open_nursery() as nursery:
        link = GuardianLink(nursery, owner_argv(orders))
        launcher = Launcher(orders.open_files, os.path.abspath(settings.control_path))
        groups, closers = containment.wire(settings.containment)
        children = Children(link, launcher, groups)
        errands = Errands(link, children, launcher)
        outputs = Outputs(nursery)
        probe_errors: dict[str, str | None] = {}
        handlers = [
            *owner_effects.handlers(link),
            *outputs.around(process_effects.handlers(children, errands, probe_errors)),
            *outputs.handlers(),
            *closers,
            *jobs.HANDLERS,
        ]
        async with open_engine(
            data_dir, MACHINES, handlers=handlers, history_limit=settings.history_limit
        ) as engine:
            groups.begin(engine)
            await _Tenure(engine, link, outputs, probe_errors, orders, data_dir).run(first)
        nursery.cancel_scope.cancel()


class _Tenure:
    def __init__(
        self,
        engine: Engine,
        link: GuardianLink,
        outputs: Outputs,
        probe_errors: Mapping[str, str | None],
        orders: Orders,
        data_dir: str,
    ) -> None:
        self._engine = engine
        self._link = link
        self._outputs = outputs
        self._orders = orders
        self._data_dir = data_dir
        self._operations = Operations(engine, orders.settings, outputs, probe_errors, self._retire)
        self._over = trio.Event()

    async def run(self, first: dict[str, Any] | None) -> None:
        server = control.ControlServer(self._orders.settings, self._operations.perform)
        try:
            await self._take_charge(first)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(server.serve)
                nursery.start_soon(self._engine.failed)
                nursery.start_soon(self._operations.sweep_specs)
                nursery.start_soon(self._end_when_down)
                nursery.start_soon(self._end_when_displaced)
                await self._over.wait()
                await server.finish_answers()
                nursery.cancel_scope.cancel()
        finally:
            server.close()

    async def _take_charge(self, first: dict[str, Any] | None) -> None:
        request = msgspec.convert(first["request"], Request) if first else None
        cause = first["cause"] if first else "brought back by a survivor"
        claim = Claim(os.getpid(), identity.realm(), request is None, layout.read_epoch())
        claimed = await self._engine.send(owner, KEY, claim, cause=cause)
        # Before any effect reaches the world, so that nothing starts only to be stopped.
        if isinstance(request, DownRequest):
            await self._operations.shut_down(cause)
        elif isinstance(request, UpRequest) and claimed.state.phase == "up":
            await self._operations.apply(request, cause)
        self._link.begin(claimed.state.epoch)

    async def _end_when_down(self) -> None:
        await self._engine.wait(owner, KEY, lambda state: state.phase == "down")
        await containment.finish(self._engine)
        await self._outputs.finish(self._engine)
        self._over.set()

    async def _end_when_displaced(self) -> None:
        """If the data folder was moved, the guardian starts an owner at its new place."""
        while daemons.where_am_i() == self._data_dir:
            await trio.sleep(1.0)
        self._over.set()

    async def _retire(self, settings: Settings) -> None:
        """Makes way for an owner with other settings. The children notice nothing."""
        if self._engine.state(owner, KEY).phase != "up":
            raise Refused("going_down", "the supervisor is going down")
        present = os.path.realpath(self._orders.settings.control_path)
        if os.path.realpath(settings.control_path) != present:
            control.bind(settings).close()  # Stay, if the successor could not start.
        await self._link.set_revive(owner_argv(replace(self._orders, settings=settings)))
        await self._engine.send(owner, KEY, Retire("the settings changed"), cause="up")
        self._over.set()
