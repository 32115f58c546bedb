"""Real child processes, as the owner reaches them: through the guardian, and through /proc."""

import contextlib
import os
import signal
from typing import Any, NamedTuple

import trio

from durafold import AttemptFailed
from durafold.system import identity, layout, presence, specs, tree
from durafold.system.identity import Identity, Stat
from durafold.system.link import GuardianLink, LinkLost

_FIRST_POLL = 0.005
_SLOWEST_POLL = 0.1


class Slot(NamedTuple):
    """One generation of one process."""

    name: str
    generation: int
    id: str


class Seen(NamedTuple):
    """Who found a child running."""

    epoch: int
    guardian: int


class Started(NamedTuple):
    child: Identity
    at: float
    by: Seen


class NotStarted(NamedTuple):
    error: str | None
    """Safe for the event log. None if no spawn was tried."""


class Exited(NamedTuple):
    code: int | None
    signal: str | None
    at: float | None
    leftovers: int
    other_realm: bool


class Children:
    """Each method may be repeated, or cancelled, at any point."""

    def __init__(self, link: GuardianLink, open_files: int) -> None:
        self._link = link
        self._open_files = open_files
        self._realm = identity.realm()
        self._fifos: dict[str, list[int]] = {}
        self._members: dict[str, list[Stat]] = {}
        self._counting = trio.Lock()
        self._censuses = 0
        self._census: tree.Census | None = None

    async def spawn(self, slot: Slot, digest: str) -> Started | NotStarted:
        await self._link.connection()
        try:
            spec = specs.load(digest)
            if spec is None:
                return await self._fail(slot, "its launch spec is gone: run `durafold up`")
            layout.make_folders(layout.child_folder(slot.id))
            for fifo in _fifos(slot):
                with contextlib.suppress(FileExistsError):
                    os.mkfifo(fifo, 0o600)
            self._hold_fifos(slot)
        except OSError as error:
            return await self._fail(slot, f"it can't be spawned: {error.strerror}")
        receipt = await self._link.call(
            "spawn",
            **_address(slot),
            argv=spec.argv,
            cwd=spec.cwd,
            env={**os.environ, "PWD": spec.cwd, **spec.env},
            open_files=self._open_files,
        )
        return _outcome(receipt)

    async def _fail(self, slot: Slot, error: str) -> Started | NotStarted:
        """A failure, unless an earlier attempt succeeded."""
        found = await self.find(slot)
        return NotStarted(error) if found == NotStarted(None) else found

    async def find(self, slot: Slot) -> Started | NotStarted:
        return _outcome(await self._link.call("find", generation=slot.id))

    async def watch(self, slot: Slot, child: Identity, last: Seen) -> Seen | Exited:
        """Returns when the child exits, or when others than `last` find it running."""
        with contextlib.suppress(OSError):
            self._hold_fifos(slot)
        receipt = None
        while receipt is None:
            guardian = await self._link.connection()
            with contextlib.suppress(LinkLost):
                receipt = await guardian.call("attach", **_address(slot), child=child)
                if receipt is None:
                    if (now := Seen(self._link.epoch, guardian.pid)) != last:
                        return now
                    receipt = await guardian.call("wait", generation=slot.id)
        leftovers = len(await self._tree(slot, child))
        other_realm = child.realm != self._realm
        return Exited(receipt["code"], receipt["signal"], receipt["at"], leftovers, other_realm)

    async def signal(self, slot: Slot, child: Identity, name: str) -> int:
        """Returns how many processes got the signal."""
        await self._link.connection()  # Or the exit that follows might go unseen.
        members = await self._tree(slot, child)
        number = signal.Signals[name]
        refused = tree.send(members, number)
        if number == signal.SIGKILL:
            _insist(refused)
        return len(members) - len(refused)

    async def clear(self, slot: Slot, child: Identity | None, kill: bool) -> int:
        """Returns, once the whole tree is gone, how many bytes of its output could not be kept."""
        await self._link.connection()
        pause = _FIRST_POLL
        while child and (members := await self._tree(slot, child)):
            if kill:
                _insist(tree.send(members, signal.SIGKILL))
            await trio.sleep(pause)
            pause = min(2 * pause, _SLOWEST_POLL)
        released = await self._link.call("release", generation=slot.id)
        self._members.pop(slot.id, None)
        for descriptor in self._fifos.pop(slot.id, ()):
            os.close(descriptor)
        return int(released["lost_bytes"])

    def _hold_fifos(self, slot: Slot) -> None:
        """A pipe's bytes last only while someone has it open, and the guardian may die."""
        held = self._fifos.setdefault(slot.id, [])
        for fifo in _fifos(slot)[len(held) :]:
            held.append(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))

    async def _tree(self, slot: Slot, child: Identity) -> list[Stat]:
        if child.realm != self._realm:
            return []
        census = await self._fresh_census()
        self._members[slot.id] = census.tree(child, self._members.get(slot.id, ()))
        return self._members[slot.id]

    async def _fresh_census(self) -> tree.Census:
        """One taken after this call began, and shared by all who were waiting by then."""
        before = self._censuses
        async with self._counting:
            if self._census is None or self._censuses == before:
                await trio.sleep(0.001)
                self._census = tree.Census(spare=[os.getpid(), presence.holder(".", "guardian")])
                self._censuses += 1
            return self._census


def _fifos(slot: Slot) -> list[str]:
    return [f"{layout.child_folder(slot.id)}/{stream}" for stream in layout.STREAMS]


def _address(slot: Slot) -> dict[str, str]:
    return {"generation": slot.id, "output": layout.output_folder(slot.name, slot.generation)}


def _outcome(receipt: dict[str, Any] | None) -> Started | NotStarted:
    if receipt is None or "failed" in receipt:
        return NotStarted(receipt["failed"] if receipt else None)
    by = Seen(receipt["epoch"], receipt["guardian"])
    return Started(Identity(*receipt["child"]), receipt["at"], by)


def _insist(refused: list[int]) -> None:
    if refused:
        raise AttemptFailed(
            f"not permitted to kill pid {refused[0]}, which belongs to another user"
        )
