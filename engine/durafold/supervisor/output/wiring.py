"""The output machine in the owner: its settings, and the sends that open and retire sessions."""

import contextlib
import functools
import json
import os
from typing import TYPE_CHECKING

import msgspec
import trio

from durafold import Engine, Handler, Reader, Send
from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.output import handlers as effects
from durafold.supervisor.output import model, segments
from durafold.supervisor.output.config import Destination, OutputPlan
from durafold.supervisor.output.model import output
from durafold.supervisor.output.sinks import Function

if TYPE_CHECKING:
    from durafold.supervisor.output.http_delivery import Receiver

_FINISH_PATIENCE = 5.0


class _Stored(msgspec.Struct, frozen=True):
    route: model.Route
    plan: OutputPlan


class Outputs:
    def __init__(self, nursery: trio.Nursery, pace: effects.Pace | None = None) -> None:
        self._nursery = nursery
        self._pace = pace or effects.Pace()
        self._function: Function | None = None
        self._receiver: Receiver | None = None
        self._stored: _Stored | None
        try:
            self._stored = msgspec.convert(files.read_json(segments.SETTINGS), _Stored)
        except msgspec.ValidationError:
            self._stored = None

    def handlers(self) -> list[Handler]:
        return effects.handlers(self, effects.Changes(self._nursery), self._pace)

    def opening(self, key: str, generation: int, started_at: float | None = None) -> list[Send]:
        """What gives a generation its log session, unless it has had one."""
        plan = self._plan()
        streams = plan.processes.get(segments.configured_name(key), plan.usual)
        command = model.Open(generation, started_at, streams.stdout_key, streams.stderr_key)
        route = [Send(output, key, model.Reroute(self._stored.route))] if self._stored else []
        return [*route, Send(output, key, command)]

    def note_unattended(self, key: str, generation: int) -> list[Send]:
        """For a generation that ended while nobody held its pipes."""
        folder = layout.output_folder(key, generation)
        with contextlib.suppress(OSError):  # For `logs`, which does not read the log.
            files.write_file(f"{folder}/{segments.UNATTENDED}", b"")
        return [*self.opening(key, generation), Send(output, key, model.NoteUnattended(generation))]

    def retiring(self, key: str, generation: int, lost_bytes: int) -> list[Send]:
        """Even a generation that never started gets a session: it may have said why."""
        retire = Send(output, key, model.Retire(generation, lost_bytes))
        return [*self.opening(key, generation), retire]

    def store(self, plan: OutputPlan) -> model.Route:
        """Puts the settings in force. Returns the route that `reroute` is to tell the log of."""
        moved = plan.destination != self._plan().destination
        route = _new_route(plan.destination) if moved or not self._stored else self._stored.route
        if (stored := _Stored(route, plan)) != self._stored:
            data = json.dumps(msgspec.to_builtins(stored)).encode()
            files.write_file(segments.SETTINGS, data, durable=True)
            self._stored = stored
        if self._function:
            self._function.forget_if_edited()
        if moved:
            if self._receiver:
                self._nursery.start_soon(self._close_unused, self._receiver)
            self._function = self._receiver = None
        return route

    async def _close_unused(self, receiver: "Receiver") -> None:
        await trio.sleep(_FINISH_PATIENCE)  # By then the attempts that used it have been cancelled.
        await receiver.aclose()

    async def finish(self, engine: Engine) -> None:
        """Gives the last lines a moment to reach a sink that works. The rest wait for `up`."""

        def is_done_or_failing(key: str, state: model.Output) -> bool:
            return all(effect.failures for effect in engine.pending_effects(output, key))

        with trio.move_on_after(_FINISH_PATIENCE):
            for key in [key for key, state in engine.states(output).items() if state.sessions]:
                await engine.wait(output, key, functools.partial(is_done_or_failing, key))

    def _plan(self) -> OutputPlan:
        return self._stored.plan if self._stored else OutputPlan()

    def route(self) -> model.Route | None:
        return self._stored.route if self._stored else None

    def function(self) -> Function:
        if self._function is None:
            to = self._plan().destination
            self._function = Function(to.sink or "", to.folder, to.timeout)
        return self._function

    def receiver(self) -> "Receiver":
        if self._receiver is None:
            from durafold.supervisor.output.http_delivery import Receiver  # It imports httpx.

            to = self._plan().destination
            self._receiver = Receiver(to.url or "", to.token, to.timeout)
        return self._receiver


def reroute(reader: Engine | Reader, route: model.Route) -> list[Send]:
    """What moves the open log sessions to that route."""
    busy = (key for key, state in reader.states(output).items() if state.sessions)
    return [Send(output, key, model.Reroute(route)) for key in busy]


def _new_route(destination: Destination) -> model.Route:
    if destination.sink is None and destination.url is None:
        return model.Route()
    return model.Route("python" if destination.sink else "http", os.urandom(6).hex())
