"""Stop hooks and command probes: short commands that are run beside a child, as the child is.

The guardian spawns them as it does any child, under an id made from their generation's. So a kill
of the owner neither repeats a hook nor leaves one behind.

While an env file is broken, they get the variables that the child was started with. They can't run
then if the child has cleared those, or written a process title over them.
"""

import contextlib
import math
import os
import stat
import time
from typing import Any, NamedTuple

import trio

from durafold.os import files
from durafold.os.processes import identity
from durafold.os.processes.identity import Identity
from durafold.supervisor import layout
from durafold.supervisor.guardian.link import GuardianLink
from durafold.supervisor.process import specs
from durafold.supervisor.process.children import Children, Slot
from durafold.supervisor.process.launch import Launcher, Unlaunchable

_NAMES = ("ready", "live", "quiet", "drain", "stop", "activate")
_UNDOES = {"activate": "quiet", "quiet": "activate"}
"""These take turns. Each first ends and forgets the other, which can then be run again."""
_UNKNOWN = "exit status unknown"


class Beside(NamedTuple):
    """The generation that an errand is about."""

    slot: Slot
    child: Identity
    spec: str


class Errands:
    """`command` is the digest of an errand's own spec. A failure is safe for the log."""

    def __init__(self, link: GuardianLink, children: Children, launcher: Launcher) -> None:
        self._link = link
        self._children = children
        self._launcher = launcher
        self._realm = identity.realm()

    async def hook(
        self, beside: Beside, name: str, command: str, timeout: float | None
    ) -> str | None:
        """Runs it once, however often this is called. Its output joins the child's."""
        if name in _UNDOES:
            await self._dismiss(beside.slot, _UNDOES[name])
        streams = layout.child_folder(beside.slot.id)
        piped = all(_is_fifo(f"{streams}/{stream}") for stream in layout.STREAMS)
        try:
            return await self._run(beside, name, command, timeout, streams if piped else None)
        except Unlaunchable as problem:
            return str(problem)

    async def probe(self, beside: Beside, name: str, command: str, timeout: float) -> str | None:
        """Raises `Unlaunchable` for what is no fault of the child's, such as a full disk."""
        await self._dismiss(beside.slot, name)  # One that an earlier owner left.
        failure = await self._run(beside, name, command, timeout, None)
        await self._link.call("release", generation=_errand(beside.slot, name).id)
        if failure == _UNKNOWN:
            raise Unlaunchable("its result was lost with the guardian")
        return failure

    async def dismiss(self, slot: Slot) -> None:
        """Kills and forgets all errands of the generation."""
        for name in _NAMES:
            await self._dismiss(slot, name)

    async def _dismiss(self, slot: Slot, name: str) -> None:
        errand = _errand(slot, name)
        if os.path.isdir(layout.child_folder(errand.id)):
            receipt = await self._link.call("find", generation=errand.id)
            child = Identity(*receipt["child"]) if receipt and "child" in receipt else None
            await self._children.clear(errand, child, kill=True)

    async def _run(
        self, beside: Beside, name: str, command: str, timeout: float | None, streams: str | None
    ) -> str | None:
        errand = _errand(beside.slot, name)
        receipt = await self._link.call("find", generation=errand.id)
        if receipt is None:
            # Its pid is handed to the errand, and may by now be a stranger's.
            if not identity.is_running(beside.child, self._realm):
                raise Unlaunchable("the process had ended")
            orders = self._orders(beside, command)
            try:
                files.make_folders(layout.child_folder(errand.id))
            except OSError as error:
                raise Unlaunchable(f"it can't be spawned: {error.strerror}") from None
            receipt = await self._link.call(
                "spawn", generation=errand.id, output=None, streams=streams, **orders
            )
        if receipt.get("untried"):
            raise Unlaunchable(receipt["failed"])
        if "failed" in receipt:
            return str(receipt["failed"])
        child = Identity(*receipt["child"])
        attach = {"generation": errand.id, "output": None, "child": child}
        left = math.inf if timeout is None else min(timeout, receipt["at"] + timeout - time.time())
        if (exited := await self._link.call("attach", **attach)) is None:
            with trio.move_on_after(max(left, 0)):
                exited = await self._link.call("wait", generation=errand.id)
        await self._children.await_empty(errand, child, kill=True)
        if exited is None:
            return f"no result within {timeout:g} s"
        if exited["signal"]:
            return f"killed by {exited['signal']}"
        if exited["code"] is None:
            return _UNKNOWN
        return f"exit code {exited['code']}" if exited["code"] else None

    def _orders(self, beside: Beside, command: str) -> dict[str, Any]:
        slot, childs, own = beside.slot, specs.load(beside.spec), specs.load(command)
        if childs is None or own is None:
            raise Unlaunchable("its launch spec is gone: run `durafold up`")
        orders = self._launcher.orders(childs, slot.place._replace(pid=beside.child.pid), own.argv)
        return {**orders, "cgroup": self._children.groups.path(slot.name, slot.id)}


def _errand(slot: Slot, name: str) -> Slot:
    return slot._replace(id=f"{slot.id}.{name}")


def _is_fifo(path: str) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISFIFO(os.lstat(path).st_mode)
    return False
