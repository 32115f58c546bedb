"""The owner: takes charge, and serves until it is done."""

import os
from functools import partial
from typing import Any

import msgspec
import trio

from durafold import Engine, Refused, open_engine
from durafold.os.processes import identity
from durafold.supervisor import layout, presence
from durafold.supervisor.control import server as control
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.control.requests import DownRequest, Request, UpRequest
from durafold.supervisor.guardian import daemons
from durafold.supervisor.owner import (
    housekeeping,
    inheriting,
    launching,
    machines,
    memory,
    model,
    replacing,
)
from durafold.supervisor.owner.housekeeping import LogHeadroom, Reserve
from durafold.supervisor.owner.launching import Orders
from durafold.supervisor.owner.model import KEY, owner
from durafold.supervisor.owner.operations import Operations
from durafold.supervisor.owner.succession import Inheritance, succeed
from durafold.supervisor.owner.wiring import Wiring
from durafold.supervisor.process.children import identity_of
from durafold.supervisor.process.leftovers import Leftovers
from durafold.supervisor.process.model import process
from durafold.supervisor.waiting import first_of

READ_ONLY = ("ping", "status", "preflight", "meter", "job.capabilities", "instance.list")
"""The commands that are answered behind a fence."""


def prepare(orders: Orders, first: dict[str, Any] | None, is_candidate: bool) -> Inheritance | None:
    """Returns as the holder of the owner's lock; None if this process is not needed."""
    if first is not None:
        launching.record(orders)
    if first is None or not is_candidate:
        return Inheritance()
    return succeed(msgspec.convert(first["request"], UpRequest).plan)


async def run(orders: Orders, first: dict[str, Any] | None, inheritance: Inheritance) -> None:
    """`first` is the request that this owner was started for, with its cause."""
    data_dir, settings = os.getcwd(), orders.settings
    async with trio.open_nursery() as nursery:
        wiring = Wiring(nursery, orders)
        headroom = LogHeadroom()
        async with open_engine(
            data_dir,
            machines.needed(settings),
            handlers=wiring.handlers,
            history_limit=settings.history_limit,
            rollback_after=0,  # Whoever had the owner's lock before is dead.
            strict=True,  # A process that it could not read would be taken for one that is gone.
            headroom=headroom,
        ) as engine:
            wiring.begin(engine)
            await _Owner(engine, wiring, headroom, orders, data_dir).run(first, inheritance)
        nursery.cancel_scope.cancel()


class _Owner:
    def __init__(
        self, engine: Engine, wiring: Wiring, headroom: LogHeadroom, orders: Orders, data_dir: str
    ) -> None:
        self._engine = engine
        self._link = wiring.link
        self._wiring = wiring
        self._orders = orders
        self._authority = launching.authority_of(orders.settings)
        self._data_dir = data_dir
        self._operations = Operations(engine, wiring)
        self._reserve = Reserve(engine, headroom)

    async def run(self, first: dict[str, Any] | None, inheritance: Inheritance) -> None:
        if first is None:
            self._defer_to_the_log()
        server = control.ControlServer(self._orders.settings, self._perform, inheritance.listener)
        try:
            await self._take_charge(first, inheritance)
            memory.give_back()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(server.serve)
                nursery.start_soon(self._engine.failed)
                self._keep_house(nursery)
                await first_of(self._until_down, self._until_replaced, self._until_displaced)
                # A successor waits for this process to end, and can answer what is asked again.
                await server.finish_answers(0.05 if self._state.heir else 1.0)
                nursery.cancel_scope.cancel()
        finally:
            server.close()

    def _keep_house(self, nursery: trio.Nursery) -> None:
        engine, keep_for = self._engine, self._orders.settings.jobs.keep_for
        leftovers = Leftovers(engine, keep_for, partial(housekeeping.drop_unused_specs, engine))
        nursery.start_soon(leftovers.keep_forgetting)
        nursery.start_soon(housekeeping.sweep_specs, engine)
        nursery.start_soon(housekeeping.prune_runtimes, engine, self._link, self._authority)
        nursery.start_soon(self._reserve.keep)
        if self._wiring.alerts:
            nursery.start_soon(self._wiring.alerts.keep_watch, engine)

    @property
    def _state(self) -> model.Owner:
        return self._engine.state(owner, KEY)

    def _defer_to_the_log(self) -> None:
        """The survivor that brought this owner back may not have heard of a replacement."""
        argv = launching.recorded_argv(".", self._state.authority)
        mine = launching.owner_argv(self._orders)
        if self._state.authority != self._authority and argv not in (None, mine):
            raise launching.Superseded(argv or [])

    async def _take_charge(self, first: dict[str, Any] | None, inheritance: Inheritance) -> None:
        request = msgspec.convert(first["request"], Request) if first else None
        cause = first["cause"] if first else "brought back by a survivor"
        claim = model.Claim(
            os.getpid(),
            identity.realm(),
            request is None,
            layout.read_epoch(),
            self._authority,
            inheritance.replacement,
            inheritance.ousted,
            request.id if isinstance(request, UpRequest) and self._found_nothing() else None,
        )
        claimed = await self._engine.send(owner, KEY, claim, cause=cause)
        # Before any effect reaches the world, so that nothing starts only to be stopped.
        if isinstance(request, DownRequest):
            await self._operations.shut_down(request, cause)
        elif isinstance(request, UpRequest) and claimed.state.phase == "up":
            try:
                await self._operations.apply(request, cause)
            except Refused:
                if inheritance.replacement is None:
                    raise
                # There is no incumbent to go back to. `up` repeats its request, and hears why.
        self._link.begin(claimed.state.epoch)

    def _found_nothing(self) -> bool:
        """The log alone can't tell: it still says "up" after a power cut."""
        if self._state.phase == "down":
            return True
        realm = identity.realm()
        children = (state.run.child for state in self._engine.states(process).values() if state.run)
        return not presence.holder(".", "guardian") and not any(
            identity.is_running(identity_of(child), realm) for child in children if child
        )

    async def _perform(self, request: control.AnyRequest, cause: str) -> Status:
        if isinstance(request, replacing.Request):
            return await replacing.perform(self._engine, request, cause)
        if request.__struct_config__.tag not in READ_ONLY and model.is_fenced(self._state):
            raise model.fenced()
        if isinstance(request, UpRequest) and request.plan.settings != self._orders.settings:
            raise Refused("authority_changed", "that config takes another owner")
        if isinstance(request, UpRequest) and request.surroundings:
            inheriting.take_up(request.surroundings)
            await self._link.share_environment()
        with self._reserve.serving(request.__struct_config__.tag):
            return await self._operations.perform(request, cause)

    async def _until_down(self) -> None:
        await self._engine.wait(owner, KEY, lambda state: state.phase == "down")
        await self._wiring.finish(self._engine)

    async def _until_replaced(self) -> None:
        await self._engine.wait(owner, KEY, lambda state: state.heir)

    async def _until_displaced(self) -> None:
        """If the data folder was moved, the guardian starts an owner at its new place."""
        while daemons.where_am_i() == self._data_dir:
            await trio.sleep(1.0)
