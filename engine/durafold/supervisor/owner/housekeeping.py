"""The owner's care of the data folder: it removes the specs and the copies of the runtime that
nothing needs, and keeps the room that `stop` and `down` need on a full disk."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import trio

from durafold import DiskFull, Engine, Machine, Record
from durafold.supervisor import layout, presence
from durafold.supervisor.guardian import reserve
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.instance.model import instance
from durafold.supervisor.instance.state import digests_of
from durafold.supervisor.owner import launching
from durafold.supervisor.owner.model import KEY, Authority, is_fenced, owner
from durafold.supervisor.owner.runtimes import copies
from durafold.supervisor.process import roster, specs
from durafold.supervisor.process.model import process
from durafold.supervisor.proxy import model as proxies
from durafold.supervisor.release import operations as releases
from durafold.supervisor.release.model import release
from durafold.supervisor.waiting import next_event
from durafold.toolkit import Headroom

_SPEC_USERS: dict[Machine[Any, Any, Any], Callable[[Any], set[str | None]]] = {
    process: roster.digests_of,
    release: releases.digests_of,
    instance: digests_of,
}
_SWEEP_PAUSE = 1.0
"""A sweep looks at every process and instance, so a busy second shares one."""
_PRUNE_PAUSE = 2.0

_STOPS = ("stop", "down", "scale", "signal", "instance.park")
_STARTS = ("up", "scale", "adopt", "deploy", "rollback")
_MIB = 1 << 20
_BYTES_PER_PROCESS = 12 << 10
"""The events of a stop take 4 KiB, and 6 with hooks and descendants. The room is renewed only when
a quarter of it is gone."""
_RESERVE_PAUSE = 1.0


async def sweep_specs(engine: Engine) -> NoReturn:
    """A spec that has left the config is needed until its run has ended, and no longer."""
    machines = {machine.name: machine for machine in _SPEC_USERS}

    def changes_the_use(record: Record) -> bool:
        machine = machines[record.machine]
        digests = _SPEC_USERS[machine](engine.state(machine, record.key))
        return digests != in_use.get((record.machine, record.key), set())

    while True:
        seq, in_use = engine.seq, _specs_in_use(engine)
        if specs.keep_only(set().union(*in_use.values())):
            await next_event(engine, seq, _SPEC_USERS, changes_the_use)
        await trio.sleep(_SWEEP_PAUSE)


def drop_unused_specs(engine: Engine) -> None:
    """At once, for a request that is not to be answered while an old secret is on disk."""
    specs.keep_only(set().union(*_specs_in_use(engine).values()))


def _specs_in_use(engine: Engine) -> dict[tuple[str, str], set[str | None]]:
    return {
        (machine.name, key): digests
        for machine, digests_in in _SPEC_USERS.items()
        for key, state in engine.states(machine).items()
        if (digests := digests_in(state))
    }


async def prune_runtimes(engine: Engine, link: GuardianLink, authority: Authority) -> NoReturn:
    """Any command may make a copy, and any process may hold one. Only the disk tells of either."""
    # Until then, the guardian may have orders to bring back an owner of another runtime.
    await link.connection()
    if not presence.holder(".", "candidate"):
        launching.forget_earlier(authority)
    while True:
        for path in copies.others():
            await engine.wait(owner, KEY, lambda state: not is_fenced(state))
            if not may_restart_a_proxy(engine, path):
                await trio.to_thread.run_sync(copies.prune, path)
        await trio.sleep(_PRUNE_PAUSE)


def may_restart_a_proxy(engine: Engine, copy: str) -> bool:
    """One that has just been killed holds no lock on its copy of the runtime."""
    keys = engine.state(proxies.proxy, proxies.KEY).keys
    digests = (engine.state(process, key).spec for key in keys)
    argvs = (spec.argv for digest in digests if digest and (spec := specs.load(digest)))
    return any(word.startswith(f"{copy}/") for argv in argvs for word in argv)


class LogHeadroom(Headroom):
    def has_room(self, size: int) -> bool:
        return reserve.has_room(layout.RUN, size)

    def is_disk_full(self) -> bool:
        """What the reserve has just let go of does not count: it may be gone in a moment."""
        return reserve.is_spent() or _is_full()


class Reserve:
    """The room is in two places: in the reserve, and past the end of the log's last file.

    What the reserve lets go of can be taken by any program, such as the one that filled the disk.
    What is allocated to the log can't, but it serves no other file, and no later one of the log.

    The log gets 1 MiB, and 1 more for every 85 processes. The reserve gets four times that, for the
    receipts of hooks and for a new owner. While the disk is full the log stays in its last file,
    however long that grows. A hook that can't be spawned counts as failed, and the stop goes on to
    its signal.
    """

    def __init__(self, engine: Engine, headroom: Headroom) -> None:
        self._engine = engine
        self._headroom = headroom
        self._counted = (-1, 0)
        """A `seq`, and the number of processes at it."""
        self._stops = 0

    @contextlib.contextmanager
    def serving(self, command: object) -> Iterator[None]:
        """Wraps the handling of a request, whose tag is `command`."""
        if command == "restart" and _is_full():
            raise DiskFull(
                "the disk is full, so it could be stopped but not started again. Nothing was done: "
                "free some space and try again"
            )
        if is_stop := command in _STOPS:
            self._make_room()
        self._stops += is_stop
        try:
            yield
        finally:
            self._stops -= is_stop
        if command in _STARTS:  # Before the answer, since the disk may be full a moment later.
            self._headroom.size = self._need()
            self._headroom.allocate()

    async def keep(self) -> None:
        try:
            while True:
                need = self._headroom.size = self._need()
                if self._is_needed() and not reserve.has_room(layout.RUN, 4 * need):
                    self._make_room()
                else:
                    self._headroom.allocate()
                    reserve.fill(4 * need)
                await trio.sleep(_RESERVE_PAUSE)
        finally:
            self._headroom.size = 0
            if self._engine.state(owner, KEY).phase == "down":
                reserve.release()

    def _is_needed(self) -> bool:
        state = self._engine.state(owner, KEY)
        return self._stops > 0 or state.phase != "up" or not state.linked

    def _need(self) -> int:
        """For stopping every process, in whole MiB."""
        if (seq := self._engine.seq) != self._counted[0]:
            self._counted = seq, len(self._engine.states(process))
        return _MIB * (1 + self._counted[1] * _BYTES_PER_PROCESS // _MIB)

    def _make_room(self) -> None:
        reserve.make_room()
        self._headroom.allocate(self._need() // 2)


def _is_full() -> bool:
    return os.path.isdir(layout.RUN) and not reserve.has_room(layout.RUN)
