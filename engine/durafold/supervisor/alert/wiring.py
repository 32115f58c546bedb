"""The alert machine in the owner: its receivers, the watch for parked effects, and the verbs."""

import contextlib
import json
import logging
import os
from functools import partial
from typing import NoReturn, cast

import msgspec
import trio

from durafold import (
    AttemptFailed,
    Engine,
    Error,
    Handler,
    HistoryCompacted,
    Reaction,
    Reader,
    Refused,
    Send,
)
from durafold.os import files
from durafold.supervisor import layout
from durafold.supervisor.alert import programs, reactions, status
from durafold.supervisor.alert import vocabulary as v
from durafold.supervisor.alert.handlers import CommandFailed, Courier
from durafold.supervisor.alert.model import alert, open_incidents
from durafold.supervisor.config.plan import Receiver
from durafold.supervisor.control.protocol import Status
from durafold.supervisor.process.launch import Launcher
from durafold.supervisor.spelling import nearest

log = logging.getLogger("durafold")

_FINISH_PATIENCE = 5.0
_PARKED_PAUSE = 0.25
"""Each look goes through all effects, so those that are parked together share one."""
_MOST_SHOWN_BYTES = 2000


class Alerts:
    def __init__(self, launcher: Launcher) -> None:
        self._receivers: dict[str, Receiver] = {}
        with contextlib.suppress(msgspec.ValidationError):
            self._receivers = msgspec.convert(files.read_json(layout.ALERTS), dict[str, Receiver])
        self._courier = Courier(launcher, lambda: self._receivers)

    def handlers(self) -> list[Handler | Reaction]:
        return [self._courier.handler(), *reactions.REACTIONS]

    def store(self, receivers: dict[str, Receiver]) -> None:
        """Before the commit of an `up`.

        The file stays when the last alert has gone, so that owners go on loading the machine:
        without its code, its events could not be compacted.
        """
        if receivers != self._receivers or not os.path.exists(layout.ALERTS):
            data = json.dumps(msgspec.to_builtins(receivers)).encode()
            files.write_file(layout.ALERTS, data, durable=True)
        self._receivers = receivers

    def declare(self, reader: Reader) -> list[Send]:
        """For that commit."""
        wanted = {name: cast(tuple[v.Kind, ...], it.on) for name, it in self._receivers.items()}
        names = sorted(wanted.keys() | reader.states(alert).keys())
        return [Send(alert, name, v.Configure(wanted.get(name, ()))) for name in names]

    async def applied(self, engine: Engine, cause: str) -> None:
        """After it. An address may just have been mended."""
        if any(it.failures for it in engine.pending_effects(alert)):
            await engine.retry(alert, cause=cause)

    def describe(self, engine: Engine) -> list[Status]:
        return status.describe(engine.states(alert), engine.pending_effects(alert))

    async def try_out(self, name: str | None) -> Status:
        if not self._receivers:
            raise Refused("unknown_alert", "the running config has no [alert.NAME]")
        if name is not None and name not in self._receivers:
            near = nearest(name, self._receivers)
            advice = f"Did you mean {near!r}?" if near else "`durafold up` applies a changed config"
            raise Refused("unknown_alert", f"there is no alert named {name[:200]!r}. {advice}")
        names = sorted(self._receivers) if name is None else [name]
        rows: list[Status] = [{"name": it, "error": None, "output": ""} for it in names]

        async def send(row: Status, receiver: Receiver) -> None:
            try:
                await self._courier.try_out(row["name"], receiver)
            except AttemptFailed as failure:
                said = failure.output if isinstance(failure, CommandFailed) else b""
                row["error"] = str(failure)
                row["output"] = said[-_MOST_SHOWN_BYTES:].decode(errors="replace")

        async with trio.open_nursery() as nursery:
            for row in rows:
                nursery.start_soon(send, row, self._receivers[row["name"]])
        return {"alerts": rows}

    async def keep_watch(self, engine: Engine) -> NoReturn:
        """Reports parked effects, which are in the log but in no state that a reaction can read."""
        await programs.end_leftovers()
        self._courier.may_begin.set()
        while True:
            seq = engine.seq
            try:
                await _await_news(engine, seq, await _report_parked(engine))
            except Error as error:  # As on a full disk.
                if not isinstance(error, HistoryCompacted):
                    log.warning("parked effects are not reported yet: %s", error)
                    await trio.sleep(_FINISH_PATIENCE)
            await trio.sleep(_PARKED_PAUSE)

    async def finish(self, engine: Engine) -> None:
        """Gives the last messages a moment to reach a receiver that works. The rest await `up`."""

        def is_done_or_failing(name: str, state: v.Alert) -> bool:
            effects = engine.pending_effects(alert, name)
            return not state.outbox or any(it.failures for it in effects)

        async def flush(name: str) -> None:
            with contextlib.suppress(Error):
                while True:  # A recovery notice is composed only once its alert has arrived.
                    state = (await engine.send(alert, name, v.Flush(), cause="down")).state
                    if is_done_or_failing(name, state):
                        return
                    await engine.wait(alert, name, partial(is_done_or_failing, name))

        with trio.move_on_after(_FINISH_PATIENCE):
            async with trio.open_nursery() as nursery:
                for name in engine.states(alert):
                    nursery.start_soon(flush, name)


async def _report_parked(engine: Engine) -> set[tuple[str, str]]:
    """Returns the instances whose next event may end an incident."""
    watched: set[tuple[str, str]] = set()
    if names := [name for name, state in engine.states(alert).items() if "parked" in state.on]:
        found = reactions.parked(engine.pending_effects())
    for name in names:
        while news := reactions.report(engine.state(alert, name), "parked", found):
            await engine.send(alert, name, news, cause="the owner's watch for parked effects")
        incidents = open_incidents(engine.state(alert, name), "parked").values()
        watched |= {(it.trouble.machine, it.trouble.key) for it in incidents}
    return watched


async def _await_news(engine: Engine, after: int, watched: set[tuple[str, str]]) -> None:
    async for record in engine.subscribe(after):
        is_news = record.type in ("durafold.EffectParked", v.AlertConfigured.__name__)
        if is_news or (record.machine, record.key) in watched:
            return
