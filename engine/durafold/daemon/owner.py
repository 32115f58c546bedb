"""The owner: takes charge, and serves until it is done."""

import os
from typing import Any

import msgspec
import trio

from durafold import Engine, Refused, open_engine, replace
from durafold.daemon import control
from durafold.daemon.launching import Orders, owner_argv
from durafold.daemon.operations import Operations
from durafold.daemon.plan import Settings
from durafold.daemon.requests import DownRequest, Request, UpRequest
from durafold.daemon.wiring import Wiring
from durafold.machines.builtin import MACHINES
from durafold.machines.owner.model import KEY, Claim, Retire, owner
from durafold.system import daemons, identity, layout
from durafold.system.link import GuardianLink


async def run(orders: Orders, first: dict[str, Any] | None) -> None:
    """`first` is the request that this owner was started for, with its cause."""
    data_dir, settings = os.getcwd(), orders.settings
    async with trio.open_nursery() as nursery:
        link = GuardianLink(nursery, owner_argv(orders))
        wiring = Wiring(nursery, link, orders)
        async with open_engine(
            data_dir, MACHINES, handlers=wiring.handlers, history_limit=settings.history_limit
        ) as engine:
            wiring.begin(engine)
            await _Tenure(engine, link, wiring, orders, data_dir).run(first)
        nursery.cancel_scope.cancel()


class _Tenure:
    def __init__(
        self,
        engine: Engine,
        link: GuardianLink,
        wiring: Wiring,
        orders: Orders,
        data_dir: str,
    ) -> None:
        self._engine = engine
        self._link = link
        self._wiring = wiring
        self._orders = orders
        self._data_dir = data_dir
        self._operations = Operations(engine, wiring, self._retire)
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
        await self._wiring.finish(self._engine)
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
